//! One random session with its agents, servers and store, and the checks of the invariants.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agentkit::store::{SessionKey, SessionStoreExt};
use agentkit::{
    Agent, Decision, ErrorKind, History, Mail, Message, Outcome, OutputSchema, PendingTurn,
    QueryOptions, Result, Resume, Session, SessionManager, SessionStore, StopReason, json,
};
use agentkit_mock::{Mock, Protocol};
use fastrand::Rng;

use super::agent::{DEFAULTS, Design};
use super::forgetful::Forgetful;
use super::reader::{Messages, Reader, Report};
use super::server::{Ending, Model, PLAIN_PROMPT};
use super::troubles::{Scene, result_of};
use super::{inbox, recall};
use crate::faulty_store::{Fault, FaultyStore, Outage};
use crate::recovery::overflows;
use crate::rig::{Backend, soon};

/// Short, since a session stays busy for this long if the store loses the lease's release.
const LEASE: Duration = Duration::from_millis(600);

pub struct World {
    seed: u64,
    random: Rng,
    /// What has happened so far, which is printed if a check fails.
    story: Vec<String>,
    model: Arc<Mutex<Model>>,
    store: FaultyStore,
    /// The same agent on each protocol.
    agents: Vec<(Mock, Backend, Agent)>,
    design: Design,
    session: Session,
    /// The messages that the inbox has accepted in this round, and the keys of discarded turns.
    sent: Vec<Mail>,
    discarded: Vec<String>,
    /// The texts that were redacted, each with how many requests each server had had by then.
    redacted: Vec<(String, Vec<usize>)>,
    /// How many prompts the server may still refuse for a turn that was kept before any model had
    /// judged its flagged text.
    refusals_allowed: usize,
    /// Each plain turn in the history, with the history as it was after that turn.
    past: Vec<(u64, History)>,
}

impl World {
    pub async fn new(seed: u64, mut random: Rng) -> Self {
        let policy = random.u8(..5).min(DEFAULTS);
        let window = random.choice([5000, 60_000]).unwrap();
        let overflow = random.choice(overflows()).unwrap();
        let (knows_window, resumable) = (random.bool(), random.bool() && policy != DEFAULTS);
        let (store, has_hook) = (FaultyStore::new(|_| Fault::None), random.u8(..4) > 0);
        let design = Design { policy, has_hook, effects: Arc::default(), payments: Arc::default() };
        let forgetful = (policy == DEFAULTS).then(|| Forgetful::new(design.effects.clone()));
        let model = Arc::new(Mutex::new(Model { window, overflow, forgetful, ..Model::default() }));
        let sessions = SessionManager::new(store.clone()).resumable(resumable).lease(LEASE);
        let agents = Vec::from(Protocol::ALL.map(|protocol| {
            let model = model.clone();
            let mock = Mock::answer(move |request| model.lock().unwrap().answer(request));
            let mut backend = Backend::new(protocol, mock.url());
            backend.window = knows_window.then_some(window as u64);
            backend.http = backend.http.retry_partial_replies(random.bool());
            let agent = design.agent(&backend).session_manager(sessions.clone()).build().unwrap();
            (mock, backend, agent)
        }));
        let first = seed as usize % agents.len();
        let session = agents[first].2.open_session("one", QueryOptions::new()).await.unwrap();
        let story = vec![format!(
            "{:?}, policy {policy}, window {window} (known: {knows_window}), resumable: {resumable}, \
             hook: {has_hook}",
            Protocol::ALL[first]
        )];
        Self {
            seed,
            random,
            story,
            model,
            store,
            agents,
            session,
            design,
            sent: Vec::new(),
            discarded: Vec::new(),
            redacted: Vec::new(),
            refusals_allowed: 0,
            past: vec![(0, History::new())],
        }
    }

    pub fn note(&mut self, what: impl ToString) {
        self.story.push(what.to_string());
    }

    /// Runs the scene's turn, answers or resumes it for a while, and sets it aside if it stays pending.
    pub async fn play(&mut self, scene: Scene) {
        {
            let mut model = self.model.lock().unwrap();
            (model.replies, model.summaries) = (scene.replies.into(), scene.summaries.into());
        }
        self.store.connection().outage = scene.outage;
        let (mut ended, mail) = if scene.is_mailed {
            (self.mail(scene.prompt, scene.reader.wants_typed_output).await, Messages::default())
        } else {
            scene.reader.run(&self.session, self.session.stream(scene.prompt)).await
        };
        self.check(&ended, &scene.early_ends);
        self.wait_for_the_lease().await;
        self.check_mail(&mail, ended.is_ok()).await;
        self.sent.extend(mail.sent);

        if scene.switches_provider {
            self.move_to_another_agent().await;
        }
        while let Some(pending) = self.session.pending().await.unwrap() {
            let is_waiting = pending.approval.is_some() || !pending.deferred.is_empty();
            if self.random.u8(..if is_waiting { 8 } else { 2 }) == 0 {
                let is_judged = ended.is_err_and(|error| error.kind() == ErrorKind::Refused)
                    && scene.outage.calls == 0;
                return self.set_aside(scene.is_flagged && !is_judged).await;
            }
            // A new handle reads the turn from the store, and the old one remembers it.
            if is_waiting && self.random.bool() {
                self.move_to_another_agent().await;
            }
            let answers = self.answers(pending);
            let reader = Reader { detaches: scene.reader.detaches, ..Reader::default() };
            (ended, _) = reader.run(&self.session, self.session.resume_turn(answers)).await;
            self.check(&ended, &scene.early_ends);
        }
        let is_cut_short = |turn: Report| {
            turn.outcome == Outcome::Cancelled || turn.stop_reason == StopReason::STOPPED
        };
        // A failed turn's note of side effects can quote a result that the server has not seen.
        self.refusals_allowed = match ended {
            Ok(turn) if scene.is_flagged => 2 * usize::from(is_cut_short(turn)),
            Err(error) if scene.is_flagged => usize::from(error.kind() != ErrorKind::Refused),
            _ => 0,
        };
    }

    /// The agent in a new process, on any protocol.
    fn process(&mut self, store: impl SessionStore) -> Agent {
        let (_, backend, _) = self.random.choice(&self.agents).unwrap();
        let sessions = SessionManager::new(store).lease(LEASE);
        self.design.agent(backend).session_manager(sessions).build().unwrap()
    }

    /// The session, seen past any outage.
    async fn observer(&mut self) -> Session {
        self.process(self.store.inner.clone()).resume_session(self.session.id()).await.unwrap()
    }

    /// Has a worker run the turn for `prompt`.
    async fn mail(&mut self, prompt: Message, wants_typed_output: bool) -> Result<Report> {
        let key = self.random.u32(..).to_string();
        let mut mail = Mail::new(&key, prompt);
        if wants_typed_output {
            mail = mail.output_json(&OutputSchema::new(json!({"type": "object"})).unwrap());
        }
        inbox::deliver(&self.session, &mail).await?;
        self.sent.push(mail);
        inbox::work(self.process(self.store.clone()), &self.observer().await, &[&key]).await
    }

    /// Has a worker answer what is unread, perhaps during a summary, and checks the sixth invariant.
    pub async fn answer_the_inbox(&mut self, compacts: bool) {
        let unread = self.session.unread().await.unwrap();
        if !unread.is_empty() {
            self.note(format!("a worker for {} messages; compacts: {compacts}", unread.len()));
            let keys = Vec::from_iter(unread.iter().map(|mail| mail.key.as_str()));
            let work = inbox::work(self.process(self.store.clone()), &self.session, &keys);
            let compact = async {
                if compacts {
                    self.summarize().await
                }
            };
            let ((), ended) = tokio::join!(compact, work);
            self.check(&ended, &[]);
            assert_eq!(ended.unwrap().stop_reason, StopReason::END_TURN, "the session is stuck");
        }
        inbox::expect_each_once(&self.session, &std::mem::take(&mut self.sent), &self.discarded)
            .await;
    }

    pub async fn compact(&mut self) {
        self.note("compacted");
        let history = self.session.history().await.unwrap();
        self.summarize().await;
        assert!(self.session.history().await.unwrap() == history, "the history differs");
    }

    /// The summariser may read flagged text that a policy has kept from every other request.
    async fn summarize(&self) {
        if let Err(error) = soon(self.session.compact()).await {
            assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
        }
    }

    /// Removes about half of the receipts from the stored session.
    pub async fn redact(&mut self) {
        let mut receipts = recall::receipts(&self.session.history().await.unwrap());
        receipts.retain(|_| self.random.bool());
        self.note(format!("redacted {receipts:?}"));
        let key = SessionKey::new("default", self.session.id());
        let rewrite = self.store.atomic_update(&key, |record| {
            recall::redact(record, &receipts);
            Ok(())
        });
        rewrite.await.unwrap();
        let requests = Vec::from_iter(self.agents.iter().map(|(mock, ..)| mock.requests().len()));
        self.redacted.extend(receipts.into_iter().map(|receipt| (receipt, requests.clone())));
        self.past.clear();
    }

    async fn move_to_another_agent(&mut self) {
        let next = self.random.usize(..self.agents.len());
        self.note(format!("on to {:?}", Protocol::ALL[next]));
        self.session = self.agents[next].2.resume_session(self.session.id()).await.unwrap();
    }

    /// Answers to most of a pending turn's questions.
    fn answers(&mut self, pending: PendingTurn) -> Resume {
        let (mut resume, mut given) = (Resume::new(), Vec::new());
        if let Some(approval) = pending.approval.filter(|_| self.random.u8(..4) > 0) {
            let decisions = [Decision::Allow, Decision::Allow, Decision::Deny("No.".into())];
            let decision = self.random.choice(decisions).unwrap();
            given.push(format!("{decision:?}"));
            resume = resume.decide(approval.id, decision);
        }
        for call in pending.deferred.into_iter().filter(|_| self.random.u8(..4) > 0) {
            given.push("a result".into());
            resume = resume.result(call.id, Ok(result_of(&call.payload).into()));
        }
        self.note(format!("resumed with {given:?}"));
        resume
    }

    /// Goes back to an earlier turn, and checks the fourth invariant.
    pub async fn go_back(&mut self) {
        self.past.truncate(self.random.usize(1..=self.past.len()));
        let (turn_id, history) = self.past.last().unwrap().clone();
        let way = self.random.choice(["a rewind", "a fork", "a fork and a rewind"]).unwrap();
        if way == "a rewind" {
            let timer = Mail::new(self.random.u32(..).to_string(), "It is time.");
            self.sent.push(timer.after(Duration::from_millis(20)));
            inbox::deliver(&self.session, &self.sent[0]).await.unwrap();
        }
        self.note(format!("back to turn {turn_id} by {way}"));
        self.session = match way {
            "a rewind" => self.session.clone(),
            "a fork" => self.session.fork_at(turn_id).await.unwrap(),
            _ => self.session.fork().await.unwrap(),
        };
        if way == "a fork" {
            // A fork at an earlier turn is a session of its own, in which the later ones never happened.
            self.model.lock().unwrap().forgetful.iter_mut().for_each(Forgetful::excuse_all);
        } else {
            self.session.rewind(turn_id).await.unwrap();
        }
        assert!(self.session.history().await.unwrap() == history, "the history differs");
    }

    /// Ends any outage, and waits until no turn holds the session.
    async fn wait_for_the_lease(&self) {
        self.store.connection().outage = Outage::default();
        soon(async {
            // Storing the same instructions again changes nothing, but needs a free session.
            while let Err(busy) = self.session.refresh_instructions().await {
                assert_eq!(busy.kind(), ErrorKind::TurnInProgress, "{busy}");
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        })
        .await;
    }

    async fn set_aside(&mut self, has_unjudged_flagged_text: bool) {
        if self.random.u8(..4) == 0 {
            self.note("discarded");
            self.discarded.extend(self.session.pending().await.unwrap().unwrap().keys);
            // The note of its side effects can quote the flagged text.
            self.refusals_allowed = usize::from(has_unjudged_flagged_text);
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
            model.recalls = self.random.bool();
        }
        for refusals_left in (0..=std::mem::take(&mut self.refusals_allowed)).rev() {
            self.note("a plain prompt");
            let ended = soon(self.session.stream(PLAIN_PROMPT).finish_partial()).await;
            self.check(&ended.clone().map(Report::from), &[]);
            let turn = ended.expect("the session is stuck");
            if turn.stop_reason != StopReason::REFUSAL || refusals_left == 0 {
                assert_eq!(turn.stop_reason, StopReason::END_TURN, "the session is stuck");
                recall::check(&turn.messages);
                return self.past.push((turn.turn_id, self.session.history().await.unwrap()));
            }
        }
    }

    /// Checks the third invariant. A turn that failed may have taken a message down with it.
    async fn check_mail(&self, mail: &Messages, has_succeeded: bool) {
        let mut stored = self.session.history().await.unwrap();
        let pending = self.session.pending().await.unwrap();
        stored.extend(pending.iter().flat_map(|turn| turn.messages.iter().cloned()));
        for message in &mail.accepted {
            let all = stored.iter().map(|stored| &**stored).chain(&mail.unsent);
            let copies = all.filter(|other| other.content == message.content).count();
            assert!(copies == 1 || (copies == 0 && !has_succeeded), "{copies} copies of a message");
        }
    }

    /// Checks the second and the last two invariants, and that every request was valid.
    fn check(&mut self, ended: &Result<Report>, early_ends: &[Outcome]) {
        self.note(match ended {
            Ok(turn) => format!("  => {:?}, {}", turn.outcome, turn.stop_reason),
            Err(error) => format!("  => {error:?}"),
        });
        let mut paid = HashMap::new();
        for (key, effect) in self.design.payments.lock().unwrap().iter() {
            assert_eq!(
                *paid.entry(key.clone()).or_insert(*effect),
                *effect,
                "two calls share a key"
            );
        }
        let requests = Vec::from_iter(self.agents.iter().map(|(mock, ..)| mock.requests()));
        for (text, checked) in &mut self.redacted {
            for (requests, checked) in requests.iter().zip(checked) {
                let new = &requests[std::mem::replace(checked, requests.len())..];
                assert!(
                    new.iter().all(|request| !request.body.contains(&**text)),
                    "{text} came back"
                );
            }
        }
        let effects = self.design.effects.lock().unwrap().clone();
        assert_eq!(
            HashSet::<&u64>::from_iter(&effects).len(),
            effects.len(),
            "an effect ran twice"
        );
        // No client can tell a damaged image from its header, so only that may be turned away.
        for violation in self.agents.iter().flat_map(|(mock, ..)| mock.violations()) {
            let words = ["Could not process image", "does not represent a valid image"];
            assert!(words.iter().any(|words| violation.message.contains(words)), "{violation:?}");
        }
        let Ok(turn) = ended else { return };
        match turn.outcome {
            Outcome::Completed if turn.stop_reason != StopReason::STOPPED => {}
            outcome => return assert!(early_ends.contains(&outcome), "{outcome:?} with no answer"),
        }
        let latest = self.model.lock().unwrap().latest.clone();
        match latest {
            Ending::Answer(text) => {
                assert_eq!((&turn.stop_reason, &turn.text), (&StopReason::END_TURN, &text))
            }
            // With default settings, a reply that the window cut stands if there is nothing to shrink.
            Ending::Cut
                if self.design.policy == DEFAULTS
                    && turn.stop_reason == StopReason::CONTEXT_WINDOW_EXCEEDED => {}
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
