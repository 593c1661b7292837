//! Running cargo and other programs.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a child has to end after SIGTERM.
const STOP_LIMIT: Duration = Duration::from_secs(10);

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// The root of the repository.
pub(crate) fn root() -> PathBuf {
    // The run-time value stays right when the checkout has moved since this binary was built.
    let mut path = env::var_os("CARGO_MANIFEST_DIR")
        .map_or_else(|| PathBuf::from(env!("CARGO_MANIFEST_DIR")), PathBuf::from);
    path.pop();
    path
}

/// A cargo command in the repository's root. `arguments` is split at spaces.
pub(crate) fn cargo(arguments: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(root()).args(arguments.split_whitespace());
    // `cargo run` sets these to describe xtask. Some build scripts watch them, and would rebuild
    // at every switch between this command and plain cargo.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// What `cargo metadata` says about the members of the workspace in `directory`.
pub(crate) fn metadata(directory: &Path) -> Result<Value> {
    let mut command = cargo("metadata --format-version 1 --no-deps");
    command.current_dir(directory).stderr(Stdio::inherit());
    let output = command.output().with_context(|| cannot_start(&command))?;
    require_success(&command, output.status)?;
    serde_json::from_slice(&output.stdout).context("cannot read the output of cargo metadata")
}

/// Shows a command and runs it to a successful end.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    eprintln!("$ {}", describe(command));
    let status = command.status().with_context(|| cannot_start(command))?;
    require_success(command, status)
}

/// As [`run`], and adds the standard output that it shows to `output`, even if the command fails.
pub(crate) fn run_and_read(command: &mut Command, output: &mut String) -> Result<()> {
    eprintln!("$ {}", describe(command));
    let mut child = Running::start(command.stdout(Stdio::piped()))?;
    for line in child.0.stdout.take().into_iter().flat_map(|pipe| BufReader::new(pipe).split(b'\n'))
    {
        let line = String::from_utf8_lossy(&line?).into_owned() + "\n";
        print!("{line}");
        output.push_str(&line);
    }
    require_success(command, child.0.wait()?)
}

/// A child process that is killed when this value is dropped.
pub(crate) struct Running(Child);

impl Running {
    pub(crate) fn start(command: &mut Command) -> Result<Self> {
        command.spawn().map(Self).with_context(|| cannot_start(command))
    }

    /// The exit status, once the process has ended.
    pub(crate) fn status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.0.try_wait()?)
    }

    /// Sends SIGTERM, on systems that have it.
    pub(crate) fn terminate(&mut self) {
        #[cfg(unix)]
        if let Ok(None) = self.0.try_wait() {
            use nix::sys::signal::{Signal, kill};
            let _ = kill(nix::unistd::Pid::from_raw(self.0.id().cast_signed()), Signal::SIGTERM);
        }
    }

    /// Ends the process at once, as a crash does.
    pub(crate) fn kill(&mut self) {
        // Failure means that it has ended already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // SIGTERM comes first, so that a server can stop the processes that it started.
        self.terminate();
        let started = Instant::now();
        while cfg!(unix) && started.elapsed() < STOP_LIMIT && matches!(self.status(), Ok(None)) {
            thread::sleep(POLL_INTERVAL);
        }
        self.kill();
    }
}

/// The error that Ctrl-C becomes after [`catch_interrupts`].
#[derive(Debug)]
pub(crate) struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

/// Makes Ctrl-C, SIGTERM and SIGHUP end [`wait_for`] instead of this process, so that every
/// [`Running`] is dropped. Call it once.
pub(crate) fn catch_interrupts() -> Result<()> {
    ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed)).context("cannot catch Ctrl-C")
}

/// Calls `poll` until it yields a value or fails.
pub(crate) fn wait_for<T>(mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    loop {
        let outcome = poll().transpose();
        // Ctrl-C reaches the children too. Waiting first keeps their end from passing for a fault.
        thread::sleep(POLL_INTERVAL);
        ensure!(!INTERRUPTED.load(Ordering::Relaxed), Interrupted);
        if let Some(outcome) = outcome {
            return outcome;
        }
    }
}

pub(crate) fn require_success(command: &Command, status: ExitStatus) -> Result<()> {
    ensure!(status.success(), "`{}` failed ({status})", describe(command));
    Ok(())
}

/// The command as one would type it.
pub(crate) fn describe(command: &Command) -> String {
    let program = Path::new(command.get_program());
    let words = program.file_name().into_iter().chain(command.get_args()).map(|word| {
        let word = word.to_string_lossy();
        if word.contains([' ', '*']) { format!("{word:?}") } else { word.into_owned() }
    });
    words.collect::<Vec<_>>().join(" ")
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start {}", command.get_program().display())
}
