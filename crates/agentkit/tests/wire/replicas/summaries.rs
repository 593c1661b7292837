//! Messages that arrive while a summary is written.

use std::sync::Arc;

use agentkit::provider::{ProviderInfo, ProviderStream, Request};
use agentkit::{Compaction, ErrorKind, Mail, Provider};
use agentkit_mock::{Mock, Protocol, Usage};
use futures::{FutureExt, StreamExt};
use tokio::sync::Barrier;

use super::{Site, asks_for_summary, prompts};
use crate::rig::{PATIENCE, echoes, eventually, finish, open, says, soon};

on_each_protocol!(a_message_that_is_sent_during_a_turns_summary_reaches_its_next_call);

/// Holds each call whose newest message has `words`, so that a test can act meanwhile.
#[derive(Clone)]
struct Gate {
    inner: Arc<dyn Provider>,
    words: &'static str,
    barrier: Arc<Barrier>,
}

impl Gate {
    fn new(site: &Site, words: &'static str) -> Self {
        Self { inner: site.rig.backend.provider(), words, barrier: Arc::new(Barrier::new(2)) }
    }

    /// Waits for a call to arrive. The second time, it lets that call go.
    async fn meet(&self) {
        soon(self.barrier.wait()).await;
    }
}

impl Provider for Gate {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        self.inner.describe(model)
    }

    fn generate(&self, request: Request) -> ProviderStream {
        let gate = self.clone();
        let events = async move {
            if request.messages.last().unwrap().text().contains(gate.words) {
                gate.meet().await;
                gate.meet().await;
            }
            gate.inner.generate(request)
        };
        events.flatten_stream().boxed()
    }
}

fn site(protocol: Protocol) -> Site {
    let mock = Mock::answer(|request| {
        let reply = match request.prompt().as_str() {
            _ if asks_for_summary(request) => says("Much happened."),
            prompt if prompt == "Work." || prompt.contains("Summary of") => {
                echoes(&"word ".repeat(100))
            }
            prompt => says(&format!("re: {prompt}")),
        };
        reply.usage(Usage { input: 100, ..Usage::default() })
    });
    Site::on(protocol, mock)
}

async fn a_message_that_is_sent_during_a_turns_summary_reaches_its_next_call(protocol: Protocol) {
    let site = site(protocol);
    let (gate, session) = (Gate::new(&site, "<conversation>"), site.session().await);
    let compaction = Compaction::new().max_message_tokens(2000);
    let agent = site.replica().await.provider(gate.clone()).compaction(compaction);
    agent.build().unwrap().worker().start().await.unwrap();
    session.send(Mail::new("a", "Work.")).await.unwrap();
    gate.meet().await;
    session.send(Mail::new("b", "Stop there.")).await.unwrap();
    gate.meet().await;

    assert_eq!(session.answer("b", PATIENCE).await.unwrap().text, "re: Stop there.");
    let requests = site.rig.mock.requests();
    assert!(asks_for_summary(&requests[requests.len() - 2]), "a call missed the message");
    assert_eq!(["Much happened.", "Stop there."].map(|text| site.sent(text)), [1, 1]);
    assert_eq!(session.turns().await.unwrap()[0].keys, ["a", "b"]);
}

#[tokio::test]
async fn a_message_does_not_wait_for_compact_and_the_summary_is_stored_after_its_turn() {
    let site = site(Protocol::Claude);
    let (summary, answer) = (Gate::new(&site, "<conversation>"), Gate::new(&site, "Meanwhile."));
    let session = open(site.replica().await.provider(summary.clone())).await;
    finish(session.stream("First.")).await;
    site.replica().await.provider(answer.clone()).build().unwrap().worker().start().await.unwrap();

    let (calls, ()) = tokio::join!(session.compact(), async {
        summary.meet().await;
        session.send(Mail::new("a", "Meanwhile.")).await.unwrap();
        answer.meet().await;
        summary.meet().await;
        eventually(|| site.rig.request_count() == 2).await;
        // The summary is back, and finds the session held.
        tokio::time::sleep(PATIENCE / 100).await;
        answer.meet().await;
    });
    assert_eq!(calls.unwrap().len(), 1);
    assert_eq!(session.info().await.unwrap().total_usage.usage.input_tokens, Some(300));
    finish(site.session().await.stream("Last.")).await;
    let texts = ["First.", "Much happened.", "re: Meanwhile."];
    assert_eq!(texts.map(|text| site.sent(text)), [0, 1, 1]);
    assert_eq!(prompts(&session.history().await.unwrap()), ["First.", "Meanwhile.", "Last."]);
}

#[tokio::test]
async fn a_summary_of_turns_that_were_rewound_meanwhile_is_counted_and_not_stored() {
    let site = site(Protocol::Responses);
    let gate = Gate::new(&site, "<conversation>");
    let session = open(site.replica().await.provider(gate.clone())).await;
    finish(session.stream("First.")).await;
    let (compacted, ()) = tokio::join!(session.compact(), async {
        gate.meet().await;
        let elsewhere = site.session().await;
        elsewhere.rewind(0).await.unwrap();
        finish(elsewhere.stream("Instead.")).await;
        gate.meet().await;
    });
    assert_eq!(compacted.unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(session.info().await.unwrap().total_usage.usage.input_tokens, Some(300));
    finish(session.stream("Last.")).await;
    assert_eq!(["Much happened.", "re: Instead."].map(|text| site.sent(text)), [0, 1]);
}
