//! The `extract` example on 100,000 documents: are any lost or doubled, and does memory grow?
//!
//! `cargo bench --workspace --all-features --bench extract`. It needs Linux.
#![allow(clippy::unwrap_used, unreachable_pub, reason = "for the module shared with the tests")]

#[path = "support/documents.rs"]
mod documents;
#[path = "support/memory.rs"]
mod memory;
#[path = "../tests/support/program.rs"]
mod program;

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    process::{Command, ExitCode, Stdio},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use self::{
    documents::{SCHEMA, audit, write_input},
    memory::peak_megabytes,
};

const SMALL: usize = 10_000;
const LARGE: usize = 100_000;
const CONCURRENCY: usize = 32;
/// An id is as long as a UUID in quotes.
const ID_BYTES: usize = 38;
/// What "about the same memory" allows.
const SLACK: f64 = 1.1;
const TIME_LIMIT: Duration = Duration::from_secs(3600);

static REQUESTS: AtomicUsize = AtomicUsize::new(0);
static REFUSED: AtomicUsize = AtomicUsize::new(0);
static ANSWERED: AtomicUsize = AtomicUsize::new(0);

struct Run {
    peak_megabytes: f64,
    seconds: f64,
    refused: usize,
    answered: usize,
}

fn main() -> Result<ExitCode> {
    let url = start_server()?;
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    fs::write(folder.join("schema.json"), SCHEMA)?;
    let build = if cfg!(debug_assertions) { "debug" } else { "release" };
    println!("extract, {build} build, {CONCURRENCY} documents in flight\n");
    println!("| Run | Lost | Doubled | Answers | 429s | Peak memory | Time |");
    println!("|---|---|---|---|---|---|---|");

    let mut intact = true;
    let mut measure = |name: &str, documents: usize, kills: &[Option<usize>]| -> Result<Run> {
        write_input(folder, documents)?;
        File::create(folder.join("out"))?;
        let mut all = Run { peak_megabytes: 0.0, seconds: 0.0, refused: 0, answered: 0 };
        for kill_after in kills {
            let run = run(folder, &url, *kill_after)?;
            all.peak_megabytes = all.peak_megabytes.max(run.peak_megabytes);
            all.seconds += run.seconds;
            all.refused += run.refused;
            all.answered += run.answered;
        }
        let (lost, doubled) = audit(folder, documents)?;
        let Run { peak_megabytes, seconds, refused, answered } = all;
        println!(
            "| {name} | {lost} | {doubled} | {answered} | {refused} | {peak_megabytes:.1} MB | \
             {seconds:.0} s |"
        );
        // A kill wastes at most the answers in flight.
        let most = documents + CONCURRENCY * kills.iter().flatten().count();
        intact &= lost == 0 && doubled == 0 && refused > 0 && answered <= most;
        Ok(all)
    };
    let small = measure("10,000 documents", SMALL, &[None])?;
    let large = measure("100,000 documents", LARGE, &[None])?;
    let killed = measure("100,000, killed halfway and run again", LARGE, &[Some(LARGE / 2), None])?;

    let allowed = small.peak_megabytes * SLACK + ((LARGE - SMALL) * ID_BYTES) as f64 / 1e6;
    let peak = large.peak_megabytes.max(killed.peak_megabytes);
    let verdict = |met| if met { "met" } else { "MISSED" };
    println!(
        "\nNone lost or doubled, and none paid twice but those in flight: {}",
        verdict(intact)
    );
    println!("Peak memory {peak:.1} MB, at most {allowed:.1} MB: {}", verdict(peak <= allowed));
    ensure!(intact, "the results are wrong");
    // `cargo xtask bench` takes 2 for a missed target, and any other failure for a fault.
    Ok(ExitCode::from(if peak <= allowed { 0 } else { 2 }))
}

/// Runs to the end, or until SIGKILL after the server's answer number `kill_after`.
fn run(folder: &Path, url: &str, kill_after: Option<usize>) -> Result<Run> {
    let mut command = Command::new(program::example("extract"));
    command.args(["--schema", "schema.json", "--output", "out", "--cap-tokens", "1000000000"]);
    command.args(["--concurrency", &CONCURRENCY.to_string()]).current_dir(folder).env_clear();
    command.env("AGENTKIT_BACKEND", "openai-chat").env("AGENTKIT_BASE_URL", url);
    command.stdin(File::open(folder.join("in"))?).stderr(Stdio::piped());

    let (started, mut child, mut peak) = (Instant::now(), command.spawn()?, None);
    while child.try_wait()?.is_none() {
        peak = peak_megabytes(child.id()).or(peak);
        let due = kill_after.is_some_and(|answers| ANSWERED.load(Relaxed) >= answers);
        if due || started.elapsed() > TIME_LIMIT {
            child.kill()?;
        }
        thread::sleep(Duration::from_millis(5));
    }
    let ended = child.wait_with_output()?;
    let expected = if kill_after.is_some() { None } else { Some(0) };
    let stderr = String::from_utf8_lossy(&ended.stderr);
    ensure!(ended.status.code() == expected, "extract ended with {}: {stderr}", ended.status);
    Ok(Run {
        peak_megabytes: peak.context("the benchmark needs Linux's /proc")?,
        seconds: started.elapsed().as_secs_f64(),
        refused: REFUSED.swap(0, Relaxed),
        answered: ANSWERED.swap(0, Relaxed),
    })
}

/// Chat Completions that keeps no record, as the tests' server would of every request.
fn start_server() -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}", listener.local_addr()?);
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            thread::spawn(move || serve(&socket));
        }
    });
    Ok(url)
}

fn serve(mut socket: &TcpStream) -> Result<()> {
    socket.set_nodelay(true)?;
    let mut reader = BufReader::new(socket);
    loop {
        let mut length = 0;
        for header in reader.by_ref().lines() {
            match header?.split_once(": ") {
                Some(("content-length", value)) => length = value.parse()?,
                None if length > 0 => break,
                _ => {}
            }
        }
        let request = io::read_to_string(reader.by_ref().take(length))?;
        let number = request.split_once("Number ").and_then(|(_, rest)| rest.split_once('.'));
        let (status, body) = answer(number.context("the client has left")?.0);
        let response = format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        socket.write_all(response.as_bytes())?;
    }
}

/// The 429s come in bursts, long enough to outlast a provider's own retries.
fn answer(number: &str) -> (&'static str, String) {
    if REQUESTS.fetch_add(1, Relaxed) % 5000 >= 4850 {
        REFUSED.fetch_add(1, Relaxed);
        let body = json!({"error": {"message": "Slow down.", "code": "rate_limit_exceeded"}});
        return ("429 Too Many Requests\r\nretry-after-ms: 20", body.to_string());
    }
    ANSWERED.fetch_add(1, Relaxed);
    let delta = json!({"role": "assistant", "content": format!(r#"{{"n":{number}}}"#)});
    let chunk = json!({
        "choices": [{"index": 0, "delta": delta, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 400, "completion_tokens": 8},
    });
    ("200 OK\r\ncontent-type: text/event-stream", format!("data: {chunk}\n\ndata: [DONE]\n\n"))
}
