//! `extract --batch` on 100,000 documents with a kill: is any lost, doubled or paid for twice?
//!
//! `cargo bench --workspace --all-features --bench extract_batch`. It needs Linux.
#![allow(clippy::unwrap_used, unreachable_pub, reason = "for the module shared with the tests")]

#[path = "support/documents.rs"]
mod documents;
#[path = "support/memory.rs"]
mod memory;
#[path = "../tests/support/program.rs"]
mod program;

use std::{
    fs::{self, File},
    path::Path,
    process::{Command, ExitCode},
    thread,
    time::{Duration, Instant},
};

use agentkit_mock::{Mock, Protocol, Reply, Request};
use anyhow::{Context, Result, ensure};

use self::{
    documents::{SCHEMA, audit, write_input},
    memory::peak_megabytes,
};

const DOCUMENTS: usize = 100_000;
const MAX_MEGABYTES: f64 = 500.0;
const TIME_LIMIT: Duration = Duration::from_secs(1800);

/// When a run gets its SIGKILL.
#[derive(Clone, Copy)]
enum Kill {
    /// A quarter of the results are written, so a batch is half collected.
    WhileCollecting,
    /// The server has all documents, and holds the second half.
    WhileWaiting,
    Never,
}

fn main() -> Result<ExitCode> {
    let build = if cfg!(debug_assertions) { "debug" } else { "release" };
    println!("extract --batch, {build} build, {DOCUMENTS} documents, killed twice\n");
    println!(
        "| Backend | Lines at the kills | Lost | Doubled | Paid for | Batches | Peak memory | Time |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let mut is_met = true;
    for protocol in Protocol::ALL {
        let (mock, folder) = (Mock::answer(answer), tempfile::tempdir()?);
        let folder = folder.path();
        fs::write(folder.join("schema.json"), SCHEMA)?;
        write_input(folder, DOCUMENTS)?;
        let (started, mut peak, mut lines) = (Instant::now(), 0.0_f64, Vec::new());
        for kill in [Kill::WhileCollecting, Kill::WhileWaiting, Kill::Never] {
            peak = peak.max(run(folder, &mock, protocol, kill)?);
            lines.push(fs::read_to_string(folder.join("out"))?.lines().count());
        }
        let seconds = started.elapsed().as_secs();
        mock.assert_valid();
        let ((lost, doubled), sizes) = (audit(folder, DOCUMENTS)?, mock.batch_sizes());
        let (backend, paid) = (protocol.backend(), sizes.iter().sum::<usize>());
        println!(
            "| `{backend}` | {:?} | {lost} | {doubled} | {paid} | {sizes:?} | {peak:.0} MB | {seconds} s |",
            &lines[..2]
        );
        ensure!((lost, doubled, paid) == (0, 0, DOCUMENTS), "the results are wrong");
        is_met &= peak < MAX_MEGABYTES;
    }
    let verdict = if is_met { "met" } else { "MISSED" };
    println!("\nNone lost, doubled or paid for twice, in under {MAX_MEGABYTES} MB: {verdict}");
    // `cargo xtask bench` takes 2 for a missed target, and any other failure for a fault.
    Ok(ExitCode::from(if is_met { 0 } else { 2 }))
}

fn answer(request: &Request) -> Reply {
    let number = request.body.split_once("Number ").and_then(|(_, rest)| rest.split_once('.'));
    Reply::new().text(format!(r#"{{"n":{}}}"#, number.unwrap_or_default().0))
}

/// Gives the run's peak memory in megabytes.
fn run(folder: &Path, mock: &Mock, protocol: Protocol, kill: Kill) -> Result<f64> {
    let mut command = Command::new(program::example("extract"));
    command.args(["--schema", "schema.json", "--output", "out", "--cap-tokens", "1000000000"]);
    command.args(["--batch", "--poll-seconds", "0.2"]).current_dir(folder).env_clear();
    command.env("AGENTKIT_BACKEND", protocol.backend()).env("AGENTKIT_BASE_URL", mock.url());
    command.env("AGENTKIT_API_KEY", "dummy").env("AGENTKIT_MODEL", "test-model");
    command.stdin(File::open(folder.join("in"))?).stderr(File::create(folder.join("log"))?);

    mock.hold_batches(matches!(kill, Kill::WhileWaiting));
    let (started, mut child, mut peak) = (Instant::now(), command.spawn()?, None);
    let (mut output, mut lines) = (None, 0);
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        peak = peak_megabytes(child.id()).or(peak);
        let is_due = match kill {
            Kill::WhileCollecting => {
                output = output.or_else(|| File::open(folder.join("out")).ok());
                let added = output.as_ref().map(std::io::read_to_string).transpose()?;
                lines += added.unwrap_or_default().matches('\n').count();
                lines >= DOCUMENTS / 4
            }
            Kill::WhileWaiting => mock.batch_sizes().iter().sum::<usize>() >= DOCUMENTS,
            Kill::Never => false,
        };
        if is_due || started.elapsed() > TIME_LIMIT {
            child.kill()?;
        }
        thread::sleep(Duration::from_millis(5));
    };
    let log = fs::read_to_string(folder.join("log"))?;
    let expected = matches!(kill, Kill::Never).then_some(0);
    ensure!(status.code() == expected, "extract ended with {status}: {log}");
    peak.context("the benchmark needs Linux's /proc")
}
