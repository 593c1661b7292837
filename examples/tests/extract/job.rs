//! A server, and a folder with a schema in which `extract` runs.

use std::{fs, ops::Range, path::PathBuf, process::Command};

use agentkit_mock::{Mock, Protocol, Reply, Request, Usage};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{self, Ended, Running};

pub const SCHEMA: &str = r#"{
  "type": "object",
  "properties": {"said": {"type": "string", "description": "Café"}},
  "required": ["said"]
}
"#;

pub struct Job {
    pub mock: Mock,
    pub protocol: Protocol,
    folder: TempDir,
}

impl Job {
    pub fn new(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("schema.json"), SCHEMA).unwrap();
        Self { mock: Mock::answer(answer), protocol: Protocol::Chat, folder }
    }

    pub fn on(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn output(&self) -> String {
        fs::read_to_string(self.path("out")).unwrap_or_default()
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = process::command("extract");
        command.args(["--schema", "schema.json"]).args(arguments.split_whitespace());
        command.env("AGENTKIT_BASE_URL", self.mock.url()).env("AGENTKIT_MODEL", "test-model");
        command.env("AGENTKIT_BACKEND", self.protocol.backend()).current_dir(&self.folder);
        command
    }

    pub fn start(&self, arguments: &str) -> Running {
        Running::start(&mut self.command(arguments))
    }

    pub fn run(&self, arguments: &str, input: impl Into<Vec<u8>>) -> Ended {
        let ended = process::run(&mut self.command(arguments), input);
        self.mock.assert_valid();
        ended
    }

    /// The document of each request.
    pub fn sent(&self) -> Vec<String> {
        self.mock.requests().iter().map(|request| document(request)).collect()
    }
}

/// What is between the tags of the first user message.
pub fn document(request: &Request) -> String {
    let first = request.items().into_iter().find_map(|item| match item {
        agentkit_mock::Item::User(text) => Some(text),
        _ => None,
    });
    first.unwrap().split_once('\n').unwrap().1.rsplit_once('\n').unwrap().0.to_owned()
}

/// Gives the document back as the value, for 100 tokens in and 10 out.
pub fn echo(request: &Request) -> Reply {
    say(&json!({"said": document(request)}).to_string())
}

pub fn say(text: &str) -> Reply {
    Reply::new().text(text).usage(Usage { input: 100, output: 10, ..Usage::default() })
}

pub fn documents(ids: Range<u64>) -> String {
    ids.map(|id| format!("{}\n", json!({"id": id, "text": format!("text {id}")}))).collect()
}

pub fn parse(output: &str) -> Vec<Value> {
    assert!(output.is_empty() || output.ends_with('\n'), "{output}");
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// By id, each line's error kind or "value". A value must be its own document's.
pub fn outcomes(output: &str) -> Vec<(u64, String)> {
    let outcome = |line: &Value| {
        let id = line["id"].as_u64().unwrap();
        let kind = line["error"]["kind"].as_str().unwrap_or_else(|| {
            assert_eq!(line["value"], json!({"said": format!("text {id}")}));
            "value"
        });
        (id, kind.to_owned())
    };
    let mut outcomes: Vec<_> = parse(output).iter().map(outcome).collect();
    outcomes.sort();
    outcomes
}

pub fn all(ids: Range<u64>, outcome: &str) -> Vec<(u64, String)> {
    ids.map(|id| (id, outcome.to_owned())).collect()
}
