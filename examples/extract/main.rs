//! Typed data from many documents, one JSON line each; see `README.md` beside this file.
//!
//! ```text
//! cargo run --example extract -- --schema examples/extract/invoice.schema.json \
//!     < examples/extract/invoices.jsonl
//! ```

mod batch;
mod extractor;
mod ids;
mod input;
mod lines;
mod options;
mod progress;
mod results;
mod schema;

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use agentkit::BatchProgress;
use anyhow::{Context, Result};
use clap::Parser;
use futures::{StreamExt, stream::FuturesUnordered};

use self::{
    extractor::Extractor,
    ids::Ids,
    input::Entry,
    options::Options,
    progress::Progress,
    results::{Record, Results},
    schema::Source,
};

const SOME_FAILED: u8 = 1;
const CANNOT_RUN: u8 = 2;
const STOPPED: u8 = 3;
/// As a shell reports SIGINT and SIGPIPE.
const INTERRUPTED: u8 = 130;
const PIPE_CLOSED: u8 = 141;
/// The batches' progress is shown at most this often.
const NEWS_INTERVAL: Duration = Duration::from_secs(1);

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
    let extractor = Extractor::new(options).await?;
    let mut ids = Ids::default();
    let mut results = match &options.output {
        Some(path) => Results::resume(path, extractor.schema(), &mut ids)
            .with_context(|| format!("cannot use {} for the output", path.display()))?,
        None => Results::stdout(),
    };
    let mut progress = Progress::new(options.output.is_none())?;
    if let Some(batch) = extractor.batch().filter(|_| options.cancel) {
        batch.cancel().await.context("cannot cancel the batches")?;
    }

    let work = extract_all(ids, &extractor, options, &mut results, &mut progress);
    // A line is written between two awaits, so Ctrl-C cannot cut one.
    let finished = tokio::select! {
        biased;
        Ok(()) = tokio::signal::ctrl_c() => false,
        done = work => done.map(|()| true)?,
    };
    results.finish(extractor.schema()).context("cannot save the results")?;
    // A rerun must ask anew for a document that failed, and not get the same answers again.
    if let Some(batch) = extractor.batch().filter(|_| finished && extractor.stopped().is_none()) {
        batch.forget_delivered().await.context("cannot update the record of the batches")?;
    }

    let (summary, failed) = progress.finish();
    say(&summary);
    if let Some(spent) = extractor.spent() {
        say(&format!("Charged to the cap: {spent}"));
    }
    Ok(match extractor.stopped() {
        _ if !finished && options.batch => {
            say(
                "Interrupted. The batches go on: the same command collects them, and --cancel stops them.",
            );
            INTERRUPTED
        }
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
    let (max_documents, max_bytes) = match extractor.batch() {
        Some(_) => (batch::MAX_DOCUMENTS, batch::MAX_TEXT_BYTES),
        None => (options.concurrency.get().into(), usize::MAX),
    };
    let extract = async |entry: Entry| {
        let bytes = entry.text_bytes();
        let record = match entry {
            Entry::Document { id, text, text_hash, failed_before, .. } => {
                let record = extractor.extract(id, text, failed_before.as_deref()).await;
                let source = Source { schema: extractor.schema().hash, text: text_hash };
                Some(Record { source: options.output.is_some().then_some(source), ..record })
            }
            Entry::Bad { id, error } => Some(Record::failure(id, error)),
            Entry::Finished => None,
        };
        (record, bytes)
    };
    let (mut entries, mut has_input) = (input::read(ids), true);
    let (mut in_flight, mut bytes_in_flight) = (FuturesUnordered::new(), 0);
    let mut news_due = tokio::time::interval(options.poll_seconds.min(NEWS_INTERVAL));
    news_due.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut shown = BatchProgress::default();
    while has_input || !in_flight.is_empty() {
        let has_room = in_flight.len() < max_documents && bytes_in_flight < max_bytes;
        tokio::select! {
            biased;
            _ = news_due.tick(), if options.batch => {
                let news = extractor.batch().and_then(|b| batch::news(b.progress(), &mut shown));
                news.inspect(|line| progress.note(line));
            }
            Some((record, bytes)) = in_flight.next() => {
                bytes_in_flight -= bytes;
                let Some(record) = record else {
                    progress.skip();
                    continue;
                };
                progress.aside(|| results.write(&record)).context("cannot write a result")?;
                progress.count(&record);
            }
            entry = entries.recv(), if has_input && has_room => match entry {
                Some(entry) => {
                    let entry = entry.context("cannot read standard input")?;
                    if matches!(entry, Entry::Document { has_changed: true, .. }) {
                        results.note_outdated_line();
                    }
                    bytes_in_flight += entry.text_bytes();
                    in_flight.push(extract(entry));
                }
                None => has_input = false,
            },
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
