//! The command line.

use std::{
    num::{NonZeroU16, NonZeroU32},
    path::PathBuf,
    time::Duration,
};

/// Extracts a JSON value from each document.
///
/// Reads lines of {"id":...,"text":"..."} from standard input, and writes a line for each with its
/// "value" or "error". The AGENTKIT_* variables or .env choose the model.
#[derive(clap::Parser)]
#[command(name = "extract")]
pub(crate) struct Options {
    /// The JSON Schema of the value
    #[arg(long, value_name = "FILE")]
    pub(crate) schema: PathBuf,
    /// Append to this file in place of standard output, and skip the ids that have a value there
    #[arg(long, value_name = "FILE")]
    pub(crate) output: Option<PathBuf>,
    /// Use the vendor's batch API: half the price, within 24 hours
    #[arg(long, requires = "output", conflicts_with_all = ["requests_per_minute", "tokens_per_minute"])]
    pub(crate) batch: bool,
    /// How often to ask whether a batch has ended, from 0.001 to 3600
    #[arg(long, value_name = "S", default_value = "60", requires = "batch", value_parser = seconds)]
    pub(crate) poll_seconds: Duration,
    /// Cancel the batches of earlier runs, collect what they had finished, and send nothing
    #[arg(long, requires = "batch")]
    pub(crate) cancel: bool,
    /// More for the model to know about the job
    #[arg(long, value_name = "TEXT")]
    pub(crate) instructions: Option<String>,
    /// The most documents in flight, without --batch
    #[arg(long, value_name = "N", default_value = "8")]
    pub(crate) concurrency: NonZeroU16,
    /// The most requests in any minute
    #[arg(long, value_name = "N")]
    pub(crate) requests_per_minute: Option<NonZeroU32>,
    /// The most tokens in any minute
    #[arg(long, value_name = "N")]
    pub(crate) tokens_per_minute: Option<NonZeroU32>,
    /// The most tokens of one reply, reasoning included
    #[arg(long, value_name = "N", default_value = "4096")]
    pub(crate) max_tokens: NonZeroU32,
    /// Spend at most this many tokens in this run
    #[arg(long, value_name = "N", conflicts_with = "cap_money")]
    pub(crate) cap_tokens: Option<u64>,
    /// Spend at most this much in this run, in the currency of the prices
    #[arg(long, value_name = "AMOUNT", requires_all = ["input_price", "output_price"])]
    pub(crate) cap_money: Option<f64>,
    /// The price of a million input tokens
    #[arg(long, value_name = "PRICE", requires = "cap_money")]
    pub(crate) input_price: Option<f64>,
    /// The price of a million output tokens
    #[arg(long, value_name = "PRICE", requires = "cap_money")]
    pub(crate) output_price: Option<f64>,
    /// How often a document starts again after a server or network failure; 429s do not count
    #[arg(long, value_name = "N", default_value = "3")]
    pub(crate) retries: u32,
    /// Stop sending when the server has failed this many documents in a row
    #[arg(long, value_name = "N", default_value = "20")]
    pub(crate) max_failures: NonZeroU32,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number from 0.001 to 3600")
}
