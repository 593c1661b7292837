use std::{
    env, fs,
    io::Write,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use agentkit_mock::{Mock, Reply};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A server, and a directory in which chat runs.
pub struct Desk {
    pub mock: Mock,
    pub dir: TempDir,
    pub backend: &'static str,
}

impl Desk {
    pub fn new(replies: impl IntoIterator<Item = Reply>) -> Self {
        Self::with(Mock::script(replies))
    }

    pub fn with(mock: Mock) -> Self {
        Self { mock, dir: TempDir::new().unwrap(), backend: "openai-chat" }
    }

    pub fn put(&self, name: &str, text: &str) {
        let path = self.dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    pub fn get(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.dir.path().join(name)).ok()
    }

    pub fn variables(&self) -> [(&str, String); 8] {
        [
            // The skills of whoever runs the tests must not be found.
            ("HOME", self.dir.path().join("home").display().to_string()),
            ("AGENTKIT_BACKEND", self.backend.into()),
            ("AGENTKIT_BASE_URL", self.mock.url()),
            ("AGENTKIT_MODEL", "test-model".into()),
            ("NODE_EXTRA_CA_CERTS", "company.pem".into()),
            ("https_proxy", self.mock.url()),
            ("PATH", env::var("PATH").unwrap()),
            ("TERM", "xterm".into()),
        ]
    }

    pub fn start(&self, arguments: &str) -> Child {
        self.start_with(arguments.split_whitespace())
    }

    /// For arguments that hold spaces.
    pub fn start_with<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Child {
        self.command(arguments).stdin(Stdio::null()).spawn().unwrap()
    }

    pub fn command<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Command {
        let mut chat = Command::new(crate::program::example("chat"));
        // A machine may lack the sandbox. Its tests turn it on again.
        chat.arg("--no-sandbox");
        chat.args(arguments).current_dir(&self.dir).env_clear().envs(self.variables());
        chat.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        chat
    }

    pub fn run(&self, arguments: &str) -> Run {
        Run::of(self.start(arguments))
    }

    pub fn pipe(&self, arguments: &str, input: &[u8]) -> Run {
        let mut child = self.command(arguments.split_whitespace()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        Run::of(child)
    }

    /// Waits until [`slow_command`] runs, and gives its process id.
    pub fn command_started(&self) -> String {
        eventually("the command runs", || self.get("pid").is_some_and(|pid| pid.ends_with('\n')));
        self.get("pid").unwrap().trim().to_owned()
    }
}

#[derive(Debug)]
pub struct Run {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Run {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:?}");
        self
    }

    pub fn events(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_fails(&self, kind: &str, words: &str) {
        let last = self.events().pop().unwrap_or_else(|| panic!("{self:?}"));
        assert_eq!(
            (self.code, &last["type"], &last["kind"]),
            (Some(1), &json!("error"), &json!(kind)),
            "{self:?}"
        );
        assert_has(last["message"].as_str().unwrap(), words);
    }
}

pub fn say(text: &str) -> Reply {
    Reply::new().text(text)
}

pub fn bash(command: &str) -> Reply {
    Reply::new().call("Bash", json!({"command": command}))
}

pub fn task(prompt: &str) -> Reply {
    Reply::new().call("Task", json!({"prompt": prompt}))
}

pub fn slow_command() -> Reply {
    bash("echo $$ >> pid; exec sleep 100")
}

pub fn signal(name: &str, pid: impl ToString) {
    let kill = format!("kill -s {name} {}", pid.to_string());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

pub fn assert_ends(pid: &str) {
    eventually("the command is gone", || {
        let state = Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap().stdout;
        state.trim_ascii().first().is_none_or(|&state| state == b'Z')
    });
}

#[track_caller]
pub fn eventually(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "never true: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
