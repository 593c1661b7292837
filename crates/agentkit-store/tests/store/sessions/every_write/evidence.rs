//! A file in which the processes that run one turn note what they did. It outlives a SIGKILL.

use std::{
    fs,
    io::Write,
    path::PathBuf,
    process,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use agentkit_core::Value;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fact {
    /// A write of these journal and log entries is about to be sent.
    Writing(Vec<SeenEntry>),
    /// The store has taken that write.
    Written(Vec<SeenEntry>),
    /// The tool `charge` ran with this input.
    Charged(Value),
    /// The reader got an `input` event with this text.
    InputEvent(String),
    /// The reader was told that the turn is suspended.
    Suspended,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SeenEntry {
    pub kind: String,
    pub version: u32,
    pub data: Value,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Evidence(pub PathBuf);

impl Evidence {
    pub fn note(&self, fact: &Fact) {
        let mut file = fs::File::options().create(true).append(true).open(&self.0).unwrap();
        file.write_all((serde_json::to_string(fact).unwrap() + "\n").as_bytes()).unwrap();
    }

    pub fn facts(&self) -> Vec<Fact> {
        let text = fs::read_to_string(&self.0).unwrap_or_default();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Every entry that the store has taken, in order.
    pub fn written(&self) -> Vec<SeenEntry> {
        let writes = self.facts().into_iter().filter_map(|fact| match fact {
            Fact::Written(entries) => Some(entries),
            _ => None,
        });
        writes.flatten().collect()
    }
}

/// A text that no other call gives. Hooks put one into all that they make, so a hook that is asked
/// again leaves a different trace than the first time.
pub fn stamp(label: &str) -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("<<{label} {}-{}>>", process::id(), COUNT.fetch_add(1, SeqCst))
}

pub fn stamps_in(text: &str) -> Vec<String> {
    let rests = text.split("<<").skip(1);
    rests.map(|rest| format!("<<{}>>", rest.split_once(">>").unwrap().0)).collect()
}
