//! One random session with its agents, servers and store, and the checks of the two invariants.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agentkit::{
    Agent, AgentBuilder, Compaction, ErrorKind, EventStream, FunctionTool, Outcome, OutputSchema,
    QueryOptions, Result, Resume, Session, SessionManager, StopReason, TokenTruncator, TurnSummary,
    json,
};
use agentkit_mock::{Mock, Protocol};
use fastrand::Rng;

use super::server::{Ending, Model};
use super::store::{FlakyStore, Outage};
use super::troubles::{Scene, result_of};
use crate::recovery::overflows;
use crate::rig::{Backend, no_input, soon};

/// Short, since a session stays busy for this long if the store loses the lease's release.
const LEASE: Duration = Duration::from_millis(600);

pub struct World {
    seed: u64,
    random: Rng,
    /// What has happened so far, which is printed if a check fails.
    story: Vec<String>,
    model: Arc<Mutex<Model>>,
    store: FlakyStore,
    /// The same agent on each protocol.
    agents: Vec<(Mock, Agent)>,
    session: Session,
    /// The side effect of each run of the tool `act`.
    effects: Arc<Mutex<Vec<u64>>>,
    /// How many prompts the server may still refuse for a turn that was kept before any model had
    /// judged its flagged text.
    refusals_allowed: usize,
}

/// An agent with a random context policy.
fn with_policy(agent: AgentBuilder, policy: u8) -> AgentBuilder {
    let options = QueryOptions::new().max_tokens(500);
    let truncating = options.clone().context_truncator(TokenTruncator::new());
    match policy {
        0 => agent.options(truncating),
        1 => agent.options(options).compaction(Compaction::new()),
        _ => agent.options(truncating).compaction(Compaction::new()),
    }
}

fn act(effects: Arc<Mutex<Vec<u64>>>) -> FunctionTool {
    FunctionTool::raw("act", "Has a side effect.", no_input(), move |input, context| {
        effects.lock().unwrap().push(input["effect"].as_u64().unwrap());
        async move {
            // The event lets a reader cancel the turn between the effect and its result.
            context.progress("Acted.");
            tokio::task::yield_now().await;
            Ok(result_of(&input))
        }
    })
}

impl World {
    pub async fn new(seed: u64, mut random: Rng) -> Self {
        let window = random.choice([5000, 60_000]).unwrap();
        let overflow = random.choice(overflows()).unwrap();
        let model = Arc::new(Mutex::new(Model { window, overflow, ..Model::default() }));
        let (policy, knows_window, resumable) = (random.u8(..3), random.bool(), random.bool());
        let (store, effects) = (FlakyStore::default(), Arc::default());
        let sessions = SessionManager::new(store.clone()).resumable(resumable).lease(LEASE);
        let agents = Vec::from(Protocol::ALL.map(|protocol| {
            let model = model.clone();
            let mock = Mock::answer(move |request| model.lock().unwrap().answer(request));
            let mut backend = Backend::new(protocol, mock.url());
            backend.window = knows_window.then_some(window as u64);
            backend.http = backend.http.retry_partial_replies(random.bool());
            let agent =
                Agent::builder().provider(backend.provider()).tool(act(Arc::clone(&effects)));
            (mock, with_policy(agent.session_manager(sessions.clone()), policy).build().unwrap())
        }));
        let first = seed as usize % agents.len();
        let session = agents[first].1.open_session("one", QueryOptions::new()).await.unwrap();
        let story = vec![format!(
            "{:?}, policy {policy}, window {window} (known: {knows_window}), resumable: {resumable}",
            Protocol::ALL[first]
        )];
        Self { seed, random, story, model, store, agents, session, effects, refusals_allowed: 0 }
    }

    pub fn note(&mut self, what: impl ToString) {
        self.story.push(what.to_string());
    }

    /// Runs the scene's turn, and sets it aside if it stays pending.
    pub async fn play(&mut self, scene: Scene) {
        {
            let mut model = self.model.lock().unwrap();
            (model.replies, model.summaries) = (scene.replies.into(), scene.summaries.into());
        }
        *self.store.outage.lock().unwrap() = scene.outage;
        let stream = self.session.stream(scene.prompt);
        let mut ended = match scene.cancel_after {
            Some(events) => self.cancel(stream, events).await,
            None if scene.wants_typed_output => {
                let schema = OutputSchema::new(json!({"type": "object"})).unwrap();
                soon(stream.output_json(&schema)).await.map(|output| output.turn)
            }
            None => soon(stream.finish()).await,
        };
        self.check(&ended);
        self.wait_for_the_lease().await;

        if scene.switches_provider {
            let next = self.random.usize(..self.agents.len());
            self.note(format!("on to {:?}", Protocol::ALL[next]));
            self.session = self.agents[next].1.resume_session("one").await.unwrap();
        }
        if self.is_pending().await && self.random.bool() {
            self.note("resumed");
            ended = soon(self.session.resume_turn(Resume::new()).finish()).await;
            self.check(&ended);
        }
        if self.is_pending().await {
            let is_judged = ended.is_err_and(|error| error.kind() == ErrorKind::Refused)
                && scene.outage.calls == 0;
            self.set_aside(scene.is_flagged && !is_judged).await;
        }
    }

    async fn cancel(&mut self, mut stream: EventStream, events: usize) -> Result<TurnSummary> {
        for _ in 0..events {
            soon(stream.next()).await;
        }
        stream.cancel_handle().cancel();
        soon(stream.finish()).await
    }

    /// Ends any outage, and waits until no turn holds the session.
    async fn wait_for_the_lease(&self) {
        *self.store.outage.lock().unwrap() = Outage::default();
        soon(async {
            // Storing the same instructions again changes nothing, but needs a free session.
            while let Err(busy) = self.session.refresh_instructions().await {
                assert_eq!(busy.kind(), ErrorKind::TurnInProgress, "{busy}");
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        })
        .await;
    }

    async fn is_pending(&self) -> bool {
        self.session.pending().await.unwrap().is_some()
    }

    async fn set_aside(&mut self, has_unjudged_flagged_text: bool) {
        if self.random.u8(..4) == 0 {
            self.note("discarded");
            return self.session.discard_pending().await.unwrap();
        }
        self.note("kept");
        self.session.keep_pending().await.unwrap();
        self.refusals_allowed = if has_unjudged_flagged_text { 2 } else { 0 };
    }

    /// Checks the first invariant.
    pub async fn expect_a_plain_prompt_to_complete(&mut self) {
        {
            let mut model = self.model.lock().unwrap();
            (model.replies, model.summaries) = Default::default();
        }
        for refusals_left in (0..=std::mem::take(&mut self.refusals_allowed)).rev() {
            self.note("a plain prompt");
            let ended = soon(self.session.stream("Hello.").finish()).await;
            self.check(&ended);
            let stop_reason = ended.expect("the session is stuck").stop_reason;
            if stop_reason != StopReason::REFUSAL || refusals_left == 0 {
                return assert_eq!(stop_reason, StopReason::END_TURN, "the session is stuck");
            }
        }
    }

    /// Checks the second invariant, and that every request was valid.
    fn check(&mut self, ended: &Result<TurnSummary>) {
        self.note(match ended {
            Ok(turn) => format!("  => {}", turn.stop_reason),
            Err(error) => format!("  => {error:?}"),
        });
        let effects = self.effects.lock().unwrap().clone();
        assert_eq!(
            HashSet::<&u64>::from_iter(&effects).len(),
            effects.len(),
            "an effect ran twice"
        );
        // No client can tell a damaged image from its header, so only that may be turned away.
        for violation in self.agents.iter().flat_map(|(mock, _)| mock.violations()) {
            let words = ["Could not process image", "does not represent a valid image"];
            assert!(words.iter().any(|words| violation.message.contains(words)), "{violation:?}");
        }
        let Ok(turn) = ended else { return };
        assert_eq!(turn.outcome, Outcome::Completed);
        let latest = self.model.lock().unwrap().latest.clone();
        match latest {
            Ending::Answer(text) => {
                assert_eq!((&turn.stop_reason, &turn.text), (&StopReason::END_TURN, &text))
            }
            Ending::Cut => assert_eq!(turn.stop_reason, StopReason::MAX_TOKENS),
            Ending::Refusal => assert_eq!(turn.stop_reason, StopReason::REFUSAL),
            Ending::Unfinished => panic!("a failure passed as the answer {:?}", turn.text),
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {}:\n{}", self.seed, self.story.join("\n"));
        }
    }
}
