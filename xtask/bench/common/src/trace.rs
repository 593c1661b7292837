//! The session of `bill-real`: the sizes and times of a real coding session, filled with made-up text.
//!
//! A trace has a JSON line for each `prompt` and `result`, with its `bytes`, and for each `reply`,
//! with the `second` of its request, `text_bytes`, `thinking_bytes`, and `calls` of `tool` and `bytes`.

use std::{env, fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::coding;

/// Names the folder of the traces, which are not part of the project.
pub const FOLDER_VARIABLE: &str = "AGENTKIT_TRACES";
/// About the bytes of an input's JSON beside the text that fills it.
const INPUT_FRAME: usize = 40;

#[derive(Default)]
pub struct Trace {
    /// The size of each turn's prompt. What the user typed during a turn joins the next one's.
    pub prompts: Vec<usize>,
    pub steps: Vec<Step>,
    /// The calls of all steps. A call's index is its serial number.
    pub calls: Vec<Call>,
}

/// One model call. If it has no tool call, it ends its turn.
pub struct Step {
    /// When it was requested, since the session began.
    pub time: Duration,
    /// With the thinking, which is sent back as the text is.
    pub text_bytes: usize,
    pub calls: std::ops::Range<usize>,
}

#[derive(Deserialize)]
pub struct Call {
    pub tool: Tool,
    #[serde(rename = "bytes")]
    pub input_bytes: usize,
    #[serde(skip)]
    pub result_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tool {
    Read,
    Write,
    Edit,
    Bash,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Line {
    Prompt { bytes: usize },
    Reply { second: u64, text_bytes: usize, thinking_bytes: usize, calls: Vec<Call> },
    Result { bytes: usize },
    Compacted,
}

impl Trace {
    /// Reads `coding-NUMBER.jsonl`.
    pub fn load(number: usize) -> Result<Self> {
        let folder = env::var_os(FOLDER_VARIABLE).context(format!("set {FOLDER_VARIABLE}"))?;
        let path = PathBuf::from(folder).join(format!("coding-{number}.jsonl"));
        let read = || Self::parse(&fs::read_to_string(&path)?);
        read().with_context(|| format!("cannot read the trace {}", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let (mut trace, mut typed, mut unanswered) = (Self::default(), 0, 0..0);
        for line in text.lines() {
            match serde_json::from_str(line)? {
                Line::Prompt { bytes } => typed += bytes,
                Line::Reply { second, text_bytes, thinking_bytes, calls } => {
                    let previous = trace.steps.last();
                    if previous.is_none_or(|step| step.calls.is_empty()) {
                        trace.prompts.push(std::mem::take(&mut typed).max(1));
                    }
                    unanswered = trace.calls.len()..trace.calls.len() + calls.len();
                    let earliest = previous.map_or(Duration::ZERO, |step| step.time);
                    trace.steps.push(Step {
                        time: Duration::from_secs(second).max(earliest),
                        // A reply with nothing in it would be asked for again.
                        text_bytes: (text_bytes + thinking_bytes).max(calls.is_empty().into()),
                        calls: unanswered.clone(),
                    });
                    trace.calls.extend(calls);
                }
                Line::Result { bytes } => {
                    let call = unanswered.next().context("a result has no call")?;
                    trace.calls[call].result_bytes = bytes;
                }
                Line::Compacted => {}
            }
        }
        Ok(trace)
    }
}

/// About 1,000 tokens. With the tools' definitions, the traces began with 1,700 and 2,800.
pub fn instructions() -> String {
    coding::instructions().split_inclusive('\n').take(45).collect()
}

/// The file that the call with this serial number works on.
pub fn path(serial: usize) -> String {
    format!("src/file{serial}.rs")
}

/// Lines of 40 bytes, cut to this size.
pub fn filler(bytes: usize) -> String {
    "let value = lookup(key).map(parse)?; //\n".chars().cycle().take(bytes).collect()
}

impl Call {
    /// The tool's name, and an input of about the call's size.
    pub fn request(&self, serial: usize) -> (&'static str, Value) {
        let (path, free) = (path(serial), self.input_bytes.saturating_sub(INPUT_FRAME));
        match self.tool {
            Tool::Read => ("Read", json!({"path": path})),
            Tool::Write => ("Write", json!({"path": path, "content": filler(free)})),
            Tool::Edit => {
                let [old, new] = ["old", "new"].map(|word| format!("{word} {}", filler(free / 2)));
                ("Edit", json!({"path": path, "old_string": old, "new_string": new}))
            }
            Tool::Bash => {
                ("Bash", json!({"command": format!("cat {path} # {}", "x".repeat(free))}))
            }
        }
    }

    /// What the call's file must hold beforehand, so that its result has about the trace's size.
    pub fn file(&self) -> Option<String> {
        match self.tool {
            // Read adds about 4 bytes to a line, for its number.
            Tool::Read => Some(filler(self.result_bytes * 10 / 11)),
            Tool::Write => None,
            Tool::Edit => self.request(0).1["old_string"].as_str().map(str::to_owned),
            Tool::Bash => Some(filler(self.result_bytes)),
        }
    }
}
