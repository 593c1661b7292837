//! The scripted coding session of the `bill` workloads: what the user asks, what the model does at
//! each step, and what the files hold.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Map, Value, json};

use crate::tool::CALLS;

/// Each turn's last step is the answer.
pub const STEPS_PER_TURN: usize = 20;
/// So many calls and their results are more blocks than Claude looks back over.
const WIDE_STEP_CALLS: usize = 12;
const FILES_PER_FOLDER: usize = 40;

pub const SKILL: &str = "release-notes";
/// The tools that the model of `bill-full` searches for and then calls.
pub const SEARCHED_TOOLS: [&str; 2] = ["tracker_query_7", "tracker_query_31"];
pub const SEARCH_TOOL: &str = "ToolSearch";

pub struct Tool {
    pub name: &'static str,
    pub description: &'static str,
    parameters: &'static [&'static str],
}

/// The script calls the first three, and a trace the last two as well. In `bill-full` and
/// `bill-real`, agentkit has its own tools of these names.
pub const TOOLS: [Tool; 5] = [
    Tool { name: "Read", description: "Read a file", parameters: &["path"] },
    Tool { name: "Grep", description: "Search in files", parameters: &["pattern", "path"] },
    Tool { name: "Write", description: "Write a file", parameters: &["path", "content"] },
    Tool {
        name: "Edit",
        description: "Edit a file",
        parameters: &["path", "old_string", "new_string"],
    },
    Tool { name: "Bash", description: "Run a command", parameters: &["command"] },
];

impl Tool {
    pub fn schema(&self) -> Value {
        let text = |name: &&str| ((*name).to_owned(), json!({"type": "string"}));
        let properties: Map<_, _> = self.parameters.iter().map(text).collect();
        json!({"type": "object", "properties": properties, "required": self.parameters})
    }

    pub fn call(&self, input: &Value) -> String {
        CALLS.fetch_add(1, Relaxed);
        let path = input["path"].as_str().unwrap_or_default();
        match self.name {
            "Read" => file_text(path),
            "Grep" => source(path, 10),
            _ => format!("Wrote {path}."),
        }
    }
}

/// A system prompt of about 4,000 tokens.
pub fn instructions() -> String {
    let rule =
        |n| format!("Rule {n}: read the code that you change, and keep each change small.\n");
    (0..180).map(rule).collect()
}

pub fn prompt(turn: usize) -> String {
    format!("Find out why the tests in {} fail, and mend them.", folder(turn))
}

/// The folder that a turn works in.
pub fn folder(turn: usize) -> String {
    format!("src/part{turn}")
}

pub fn files(turn: usize) -> impl Iterator<Item = String> {
    (0..FILES_PER_FOLDER).map(move |index| file(turn, index))
}

fn file(turn: usize, index: usize) -> String {
    format!("{}/file{index}.rs", folder(turn))
}

/// Between 1 and 5 KB, by the path.
pub fn file_text(path: &str) -> String {
    let mixed = path.bytes().fold(0, |mixed, byte| (mixed * 31 + usize::from(byte)) % 1009);
    source(path, 15 + mixed % 60)
}

fn source(path: &str, lines: usize) -> String {
    let line = |n| format!("    let value{n} = lookup(\"{path}\").map(parse)?; // {n}\n");
    (0..lines).map(line).collect()
}

/// The model's calls at a step, each with its tool's name. With none, it answers.
pub fn calls(step: usize, is_full: bool) -> Vec<(&'static str, Value)> {
    let (turn, place) = (step / STEPS_PER_TURN, step % STEPS_PER_TURN);
    let read = |index| ("Read", json!({"path": file(turn, index)}));
    let searched = SEARCHED_TOOLS[usize::from(step > 100)];
    vec![match step {
        _ if place == STEPS_PER_TURN - 1 => return Vec::new(),
        _ if place == 2 && turn % 2 == 0 => {
            return (STEPS_PER_TURN..).take(WIDE_STEP_CALLS).map(read).collect();
        }
        26 if is_full => ("Skill", json!({"name": SKILL})),
        46 | 146 if is_full => (SEARCH_TOOL, json!({"query": searched})),
        47 | 147 if is_full => (searched, json!({})),
        _ if place % 5 == 0 => ("Grep", json!({"pattern": "value3 ", "path": file(turn, place)})),
        _ if place % 5 == 3 => {
            let path = format!("{}/new{place}.rs", folder(turn));
            ("Write", json!({"content": source(&path, 20), "path": path}))
        }
        _ => read(place),
    }]
}

/// The number of calls in the first `steps` steps.
pub fn calls_before(steps: usize, is_full: bool) -> usize {
    (0..steps).map(|step| calls(step, is_full).len()).sum()
}
