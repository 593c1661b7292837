//! An example as a child process.

use std::{
    io::{self, Read, Write},
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// Only a test that has hung waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// Is killed when dropped.
pub struct Running {
    pub child: Child,
    stdout: Capture,
    stderr: Capture,
}

#[derive(Debug)]
pub struct Ended {
    /// `None` after a signal.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// A command with no variables and three pipes.
pub fn command(example: &str) -> Command {
    let mut command = Command::new(crate::program::example(example));
    command.env_clear().stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn run(command: &mut Command, input: impl Into<Vec<u8>>) -> Ended {
    let mut running = Running::start(command);
    let (mut stdin, input) = (running.child.stdin.take().unwrap(), input.into());
    // A program that fails early does not read it all.
    thread::spawn(move || stdin.write_all(&input));
    running.wait()
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let (stdout, stderr) = (Capture::of(child.stdout.take()), Capture::of(child.stderr.take()));
        Self { child, stdout, stderr }
    }

    /// Leaves standard input open.
    pub fn send(&mut self, input: &str) {
        self.child.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn until_printed(&self, text: &str) {
        eventually(text, || self.stdout.text().contains(text));
    }

    #[track_caller]
    pub fn wait(mut self) -> Ended {
        eventually("the exit", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap().code();
        let ended = Ended { status, stdout: self.stdout.all(), stderr: self.stderr.all() };
        assert!(!ended.stderr.contains("panicked"), "{}", ended.stderr);
        ended
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    pub fn with_status(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}{:.2000}", self.stderr, self.stdout);
        self
    }
}

/// All that has come through a pipe or terminal.
pub struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<io::Result<()>>>,
}

impl Capture {
    pub fn of(source: Option<impl Read + Send + 'static>) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::clone(&bytes);
        let read_all = |mut source: Box<dyn Read + Send>| {
            thread::spawn(move || {
                let mut buffer = [0; 8192];
                while let length @ 1.. = source.read(&mut buffer)? {
                    shared.lock().unwrap().extend(&buffer[..length]);
                }
                Ok(())
            })
        };
        Self { bytes, reader: source.map(|source| read_all(Box::new(source))) }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }

    fn all(&mut self) -> String {
        if let Some(reader) = self.reader.take() {
            reader.join().unwrap().unwrap();
        }
        self.text()
    }
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "never saw {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

/// `text` as editors and shells save it.
pub fn saved_forms(text: &str) -> [Vec<u8>; 7] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [
        text.into(),
        text.trim_end().into(),
        format!("\u{feff}{text}").into(),
        text.replace('\n', "\r\n").into(),
        text.replace('\n', "\r").into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ]
}
