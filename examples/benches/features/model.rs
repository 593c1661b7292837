//! The model's part in a case.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use agentkit_mock::{Item, Mock, Reply, Request};
use anyhow::{Result, ensure};

use crate::text;

/// The last word of every answer, by which a client knows that it has all of it.
pub const END: &str = "Finis";
const ANSWER_BYTES: usize = 1500;

/// Gives the reply to a request, which comes with its number. Summaries are not counted.
pub type Script = Box<dyn Fn(usize, &Request) -> Reply + Send + Sync>;

pub struct Model(Mock);

impl Model {
    pub fn start(script: Script) -> Self {
        let count = AtomicUsize::new(0);
        Self(Mock::answer(move |request| {
            match request.prompt().contains("</conversation>\nSummarise") {
                true => Reply::new().text(text::prose(request.index, ANSWER_BYTES)),
                false => script(count.fetch_add(1, Relaxed), request),
            }
        }))
    }

    pub fn url(&self) -> String {
        self.0.url()
    }

    /// Fails if a tool did, since that would cost less than its work.
    pub fn check(&self) -> Result<()> {
        self.0.assert_valid();
        for request in self.0.requests() {
            let newest = request.messages().last().and_then(|last| last["content"].as_array());
            for block in newest.into_iter().flatten() {
                ensure!(block["is_error"] != true, "a tool failed: {block}");
            }
        }
        Ok(())
    }
}

pub fn answer(number: usize) -> Reply {
    Reply::new().thinking(text::prose(number + 1, 300)).text(ended(number, ANSWER_BYTES))
}

fn ended(number: usize, bytes: usize) -> String {
    format!("{} {END}", text::prose(number, bytes))
}

pub fn talks(_: usize) -> Script {
    Box::new(|number, _| answer(number))
}

pub fn long_answer(kilobytes: usize) -> Script {
    Box::new(move |number, _| Reply::new().text(ended(number, kilobytes * 1000)))
}

/// `count` replies with calls, and then answers.
pub fn steps(count: usize, step: impl Fn(usize) -> Reply + Send + Sync + 'static) -> Script {
    Box::new(move |number, _| if number < count { step(number) } else { answer(number) })
}

/// Whether the request ends with a tool's result, for sessions that run side by side.
pub fn has_result(request: &Request) -> bool {
    matches!(request.items().last(), Some(Item::Result { .. }))
}
