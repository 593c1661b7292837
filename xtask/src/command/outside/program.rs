//! Talking to a program through its standard input and output.

use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::process::{self, Running};

/// How long a check waits for any one thing.
pub(super) const WAIT_LIMIT: Duration = Duration::from_secs(60);

/// A running program. Dropping it sends SIGTERM and waits for its end.
pub(super) struct Program {
    process: Running,
    input: PipeWriter,
    lines: Receiver<String>,
}

impl Program {
    pub(super) fn start(mut command: Command) -> Result<Self> {
        let ((stdin, input), (output, stdout)) = (io::pipe()?, io::pipe()?);
        let process = Running::start(command.stdin(stdin).stdout(stdout))?;
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(output)
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Ok(Self { process, input, lines })
    }

    pub(super) fn type_line(&mut self, line: &str) -> Result<()> {
        Ok(writeln!(self.input, "{line}")?)
    }

    /// Skips the output up to a line that has `part`, and returns the rest of that line.
    pub(super) fn expect(&self, part: &str) -> Result<String> {
        let mut skipped = Vec::new();
        loop {
            let line = self.lines.recv_timeout(WAIT_LIMIT);
            let line = line.with_context(|| format!("expected {part:?}, and got {skipped:?}"))?;
            match line.split_once(part) {
                Some((_, rest)) => return Ok(rest.to_owned()),
                None => skipped.push(line),
            }
        }
    }

    pub(super) fn terminate(&mut self) {
        self.process.terminate();
    }

    pub(super) fn kill(&mut self) {
        self.process.kill();
    }

    /// Closes the input, and waits for a successful end.
    pub(super) fn finish(mut self) -> Result<()> {
        drop(self.input);
        let status = eventually("the program's end", || self.process.status())?;
        ensure!(status.success(), "the program ended with {status}");
        Ok(())
    }
}

/// Calls `poll` until it yields a value.
pub(super) fn eventually<T>(what: &str, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let started = Instant::now();
    process::wait_for(|| {
        ensure!(started.elapsed() < WAIT_LIMIT, "waited in vain for {what}");
        poll()
    })
}

/// Runs a command to a successful end, and returns its standard output.
pub(super) fn text_of(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output()?;
    process::require_success(command, output.status)?;
    Ok(String::from_utf8(output.stdout)?)
}
