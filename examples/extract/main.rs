//! Typed data from many documents, one JSON line each; see `docs/extract.md`.
//!
//! ```text
//! cargo run --example extract -- --schema examples/extract/invoice.schema.json \
//!     < examples/extract/invoices.jsonl
//! ```

mod extractor;
mod ids;
mod input;
mod lines;
mod options;
mod progress;
mod results;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::Parser;
use futures::{StreamExt, stream};

use self::{
    extractor::Extractor,
    ids::Ids,
    input::Entry,
    options::Options,
    progress::Progress,
    results::{Record, Results},
};

const SOME_FAILED: u8 = 1;
const CANNOT_RUN: u8 = 2;
const STOPPED: u8 = 3;
/// As a shell reports SIGINT and SIGPIPE.
const INTERRUPTED: u8 = 130;
const PIPE_CLOSED: u8 = 141;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    ExitCode::from(match run(&Options::parse()).await {
        Ok(status) => status,
        Err(error) if is_closed_pipe(&error) => PIPE_CLOSED,
        Err(error) => {
            say(&format!("Error: {error:#}"));
            CANNOT_RUN
        }
    })
}

async fn run(options: &Options) -> Result<u8> {
    let extractor = Extractor::new(options)?;
    let mut ids = Ids::default();
    let mut results = match &options.output {
        Some(path) => Results::resume(path, &mut ids)
            .with_context(|| format!("cannot use {} for the output", path.display()))?,
        None => Results::stdout(),
    };
    let mut progress = Progress::new(options.output.is_none())?;

    let work = extract_all(ids, &extractor, options, &mut results, &mut progress);
    // A line is written between two awaits, so Ctrl-C cannot cut one.
    let finished = tokio::select! {
        biased;
        Ok(()) = tokio::signal::ctrl_c() => false,
        done = work => done.map(|()| true)?,
    };
    results.sync().context("cannot save the results")?;

    let (summary, failed) = progress.finish();
    say(&summary);
    if let Some(spent) = extractor.spent() {
        say(&format!("Charged to the cap: {spent}"));
    }
    Ok(match extractor.stopped() {
        _ if !finished => {
            say("Interrupted. With --output, the same command goes on from here.");
            INTERRUPTED
        }
        Some(cause) => {
            say(&format!("Stopped early: {cause}"));
            STOPPED
        }
        None if failed > 0 => SOME_FAILED,
        None => 0,
    })
}

/// Input is read only as fast as results are written, so memory does not grow with it.
async fn extract_all(
    ids: Ids,
    extractor: &Extractor,
    options: &Options,
    results: &mut Results,
    progress: &mut Progress,
) -> Result<()> {
    let mut entries = input::read(ids);
    let mut records = stream::poll_fn(|context| entries.poll_recv(context))
        .map(async |entry| {
            io::Result::Ok(match entry? {
                Entry::Document { id, text, failed_before } => {
                    Some(extractor.extract(id, &text, failed_before.as_deref()).await)
                }
                Entry::Bad { id, error } => Some(Record::failure(id, error)),
                Entry::Finished => None,
            })
        })
        .buffer_unordered(options.concurrency.get().into());
    while let Some(record) = records.next().await {
        match record.context("cannot read standard input")? {
            Some(record) => {
                progress.aside(|| results.write(&record)).context("cannot write a result")?;
                progress.count(&record);
            }
            None => progress.skip(),
        }
    }
    Ok(())
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe)
}

/// `eprintln!` panics when standard error is closed.
fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{}", agentkit_examples::printable(line));
}
