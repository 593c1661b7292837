//! A model that asks again for any side effect that its request does not show.

use std::sync::{Arc, Mutex};

use agentkit::json;
use agentkit_mock::{Reply, Request};

use super::troubles::TASK;
use crate::rig::says;

/// After a refusal a note has only names, and a careful model repeats nothing of that name.
const NAMES_ONLY: &str = "whose details are left out";
const SUMMARY: &str = "Much happened:";

pub struct Forgetful {
    effects: Arc<Mutex<Vec<u64>>>,
    /// For each effect so far, the text that shows it: its number, or the task of its sub-agent.
    shown_by: Vec<Option<String>>,
    /// The task of the latest request, if a sub-agent made it.
    task: Option<String>,
    /// Until the next summary, the view may lose its oldest messages.
    summary_has_failed: bool,
}

impl Forgetful {
    pub fn new(effects: Arc<Mutex<Vec<u64>>>) -> Self {
        Self { effects, shown_by: Vec::new(), task: None, summary_has_failed: false }
    }

    pub fn ask_again(&mut self, request: &Request) -> Option<Reply> {
        self.catch_up();
        let body = &request.body;
        let is_sub_agent = !body.contains("Helps.");
        let task = body.find(TASK).filter(|_| is_sub_agent);
        self.task = task.map(|at| body[at..].split('.').next().unwrap().to_owned());
        if is_sub_agent {
            return None;
        }
        let is_hidden =
            |text: &Option<String>| text.as_ref().is_some_and(|text| !body.contains(text));
        if body.contains(NAMES_ONLY) || self.summary_has_failed {
            self.shown_by.iter_mut().filter(|text| is_hidden(text)).for_each(|text| *text = None);
        }
        let effect = self.effects.lock().unwrap()[self.shown_by.iter().position(is_hidden)?];
        self.excuse_all();
        Some(Reply::new().call("act", json!({"effect": effect})))
    }

    /// A faithful summary, unless a failure is scripted.
    pub fn summary(&mut self, request: &Request, scripted: Option<Reply>) -> Reply {
        self.catch_up();
        self.summary_has_failed = scripted.is_some();
        if let Some(failure) = scripted {
            self.excuse_all();
            return failure;
        }
        let marks = self.shown_by.iter().flatten().map(String::as_str).chain([NAMES_ONLY]);
        says(&format!(
            "{SUMMARY} {:?}",
            Vec::from_iter(marks.filter(|mark| request.body.contains(mark)))
        ))
    }

    pub fn excuse_all(&mut self) {
        self.catch_up();
        self.shown_by.fill(None);
    }

    fn catch_up(&mut self) {
        for effect in &self.effects.lock().unwrap()[self.shown_by.len()..] {
            self.shown_by.push(Some(self.task.clone().unwrap_or_else(|| effect.to_string())));
        }
    }
}
