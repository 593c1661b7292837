//! Runs chat on a real pseudo-terminal.

use std::{
    io::{Read, Write},
    process::Child,
    sync::{Arc, mpsc},
    time::Duration,
};

use agentkit_mock::Item;
use pty_process::{
    Size,
    blocking::{Command, Pty, open},
};

use crate::fixture::Desk;

pub const CTRL_C: &str = "\x03";
pub const CTRL_D: &str = "\x04";
pub const UP: &str = "\x1b[A";
/// The line editor turns bracketed paste on when it starts to read.
pub const READING: &str = "\x1b[?2004h";

pub struct Terminal {
    pub child: Child,
    pty: Arc<Pty>,
    output: mpsc::Receiver<Vec<u8>>,
    unread: Vec<u8>,
}

impl Terminal {
    /// Starts chat and waits for its prompt.
    pub fn open(desk: &Desk, arguments: &str, no_color: &str) -> Self {
        let mut terminal = Self::start(desk, arguments, no_color);
        terminal.until(READING);
        terminal
    }

    pub fn start(desk: &Desk, arguments: &str, no_color: &str) -> Self {
        let (pty, pts) = open().unwrap();
        pty.resize(Size::new(24, 100)).unwrap();
        let chat = Command::new(crate::program::example("chat"))
            .arg("--no-sandbox")
            .args(arguments.split_whitespace())
            .current_dir(&desk.dir);
        let child =
            chat.env_clear().envs(desk.variables()).env("NO_COLOR", no_color).spawn(pts).unwrap();
        let (pty, (sender, output)) = (Arc::new(pty), mpsc::channel());
        let reader = Arc::clone(&pty);
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = (&*reader).read(&mut buffer) {
                let _ = sender.send(buffer[..length].to_vec());
            }
        });
        Self { child, pty, output, unread: Vec::new() }
    }

    /// All output up to and including `text`.
    #[track_caller]
    pub fn until(&mut self, text: &str) -> String {
        loop {
            if let Some(at) = self.unread.windows(text.len()).position(|w| w == text.as_bytes()) {
                return String::from_utf8(self.unread.drain(..at + text.len()).collect()).unwrap();
            }
            match self.output.recv_timeout(Duration::from_secs(30)) {
                Ok(bytes) => self.unread.extend(bytes),
                Err(_) => panic!("no {text:?} in {:?}", String::from_utf8_lossy(&self.unread)),
            }
        }
    }

    pub fn press(&self, keys: &str) {
        (&*self.pty).write_all(keys.as_bytes()).unwrap();
    }

    /// Types, and gives what is printed until chat reads again.
    #[track_caller]
    pub fn type_in(&mut self, keys: &str) -> String {
        self.press(keys);
        self.until(READING)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn prompts(desk: &Desk) -> Vec<String> {
    let text = |item| if let Item::User(text) = item { Some(text) } else { None };
    desk.mock.last().items().into_iter().filter_map(text).collect()
}
