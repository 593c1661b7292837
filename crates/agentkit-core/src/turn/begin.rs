//! Starts a turn: checks the input, settles the options and takes the session's lease.

use std::{
    hash::Hasher,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;

use super::{Progress, Recorder, Turn, TurnWatch};
use crate::{
    Agent, Decision, Error, ErrorKind, History, ModelCall, Query, QueryOptions, Result, Resume,
    Session,
    clock::LONGEST_WAIT,
    event::Link,
    ids,
    output::Expectation,
    provider::Request,
    session::{
        self, Journal, Log, Recovered,
        format::{Decided, Start, Step},
    },
    tool::{Extensions, Scope},
};

/// How often a resume that waits for a lease looks whether it was given back early.
const LEASE_POLL: Duration = Duration::from_millis(250);

#[allow(clippy::large_enum_variant, reason = "its `Launch` is boxed")]
pub(crate) enum Input {
    New(Query),
    Resume(Resume),
}

/// A turn that has not started.
pub(crate) struct Launch {
    pub(crate) agent: Agent,
    pub(crate) session: Option<Session>,
    pub(crate) input: Input,
    pub(crate) expectation: Option<Expectation>,
    /// The turn that runs this one as a tool.
    pub(crate) parent: Option<Arc<Scope>>,
}

/// What a turn starts from.
struct Basis {
    turn_id: u64,
    instructions: Option<Arc<str>>,
    /// The turn's and the session's.
    options: QueryOptions,
    expectation: Option<Expectation>,
    progress: Progress,
    ledger: Vec<ModelCall>,
    reviewed: bool,
}

pub(super) async fn begin(
    launch: Box<Launch>,
    link: Arc<Link>,
    watch: &mut TurnWatch,
) -> Result<Box<Turn>> {
    let mut turn = match (&launch.session, &launch.input) {
        (Some(session), Input::New(query)) => launch.on_session(session, query, &link).await?,
        (Some(session), Input::Resume(resume)) => launch.resumed(session, resume, &link).await?,
        (None, Input::New(query)) => launch.stateless(query, &link).await?,
        (None, Input::Resume(_)) => return Err(Error::config("only a session can resume a turn")),
    };
    let _ = link.scope.set(turn.scope.clone());
    watch.began(&mut turn);
    Ok(turn)
}

impl Launch {
    pub(crate) fn new(agent: Agent, session: Option<Session>, input: Input) -> Self {
        Self { agent, session, input, expectation: None, parent: None }
    }

    async fn stateless(&self, query: &Query, link: &Arc<Link>) -> Result<Box<Turn>> {
        query.check()?;
        let mut options = query.options.clone();
        let history = std::mem::take(&mut options.history);
        let basis = Basis {
            turn_id: self.parent.as_ref().map_or(1, |parent| parent.turn_id),
            instructions: self.agent.read_instructions().await?,
            options,
            expectation: self.expectation.clone(),
            progress: Progress::new(history, None, &Arc::new(query.input.clone())),
            ledger: Vec::new(),
            reviewed: false,
        };
        self.build(basis, link)
    }

    async fn on_session(
        &self,
        session: &Session,
        query: &Query,
        link: &Arc<Link>,
    ) -> Result<Box<Turn>> {
        query.check()?;
        if !query.options.history.is_empty() {
            return Err(session::history_is_the_sessions());
        }
        let start = Start {
            input: Arc::new(query.input.clone()),
            options: query.options.clone(),
            output: self.expectation.as_ref().map(|expectation| expectation.format.clone()),
            resumable: self.agent.0.settings.sessions.resumable,
            reviewed: self.agent.0.settings.approver.is_some(),
        };
        let steps = || vec![Step::Start(Box::new(start.clone()))];
        let prepare = |log: &Log, journal: &Journal| {
            journal.require_no_turn()?;
            let progress = Progress::new(log.history.clone(), log.summary.clone(), &start.input);
            let basis = self.basis(session, log, &start, progress);
            Ok((self.build(basis, link)?, start.resumable.then(steps)))
        };
        let (mut turn, held) = session.take(prepare).await?;
        turn.recorder = Some(Recorder::new(held, &turn, start.resumable, steps));
        Ok(turn)
    }

    async fn resumed(
        &self,
        session: &Session,
        resume: &Resume,
        link: &Arc<Link>,
    ) -> Result<Box<Turn>> {
        let prepare = |log: &Log, journal: &Journal| {
            let Recovered { start, mut progress, ledger, mut steps } =
                session.require_pending(log, journal)?;
            let decided = decision_step(&progress, resume)?;
            if let Some(step) = &decided {
                progress.apply(step.clone());
                steps.push(step.clone());
            }
            // A turn that is stored only for its approval leaves the journal once that is given,
            // so that a failure from here on leaves nothing behind.
            let stays = start.resumable || progress.awaited().is_some();
            let basis = Basis { ledger, ..self.basis(session, log, &start, progress) };
            Ok(((self.build(basis, link)?, stays, steps), stays.then(|| Vec::from_iter(decided))))
        };
        let deadline = Instant::now() + resume.wait.min(LONGEST_WAIT);
        loop {
            match session.take(prepare).await {
                Ok(((mut turn, stays, steps), held)) => {
                    turn.recorder = Some(Recorder::new(held, &turn, stays, || steps));
                    return Ok(turn);
                }
                Err(busy)
                    if busy.kind() == ErrorKind::TurnInProgress && Instant::now() < deadline =>
                {
                    let pause = busy.retry_after().unwrap_or(LEASE_POLL).min(LEASE_POLL);
                    tokio::time::sleep_until(deadline.min(Instant::now() + pause)).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn basis(&self, session: &Session, log: &Log, start: &Start, progress: Progress) -> Basis {
        let stored = || start.output.clone().map(Expectation::stored);
        Basis {
            turn_id: log.next_turn_id(),
            instructions: log.settings.instructions.clone(),
            options: start.options.clone().over(&session.options_of(log)),
            expectation: self.expectation.clone().or_else(stored),
            progress,
            ledger: Vec::new(),
            reviewed: start.reviewed,
        }
    }

    fn build(&self, basis: Basis, link: &Arc<Link>) -> Result<Box<Turn>> {
        let agent = &self.agent.0;
        let options = basis.options.over(&agent.settings.options);
        let tools = agent.tools.allowed_by(&options)?;
        let provider = agent.provider.describe(options.model.as_deref());
        let model = options.model.clone().or_else(|| provider.model.clone()).ok_or_else(|| {
            let name = &provider.name;
            Error::config(format!(
                "`{name}` has no default model here; set `model` or AGENTKIT_MODEL"
            ))
        })?;
        let scope =
            Scope { ledger: Mutex::new(basis.ledger), ..self.scope(basis.turn_id, &options) };
        let learned =
            self.session.as_ref().and_then(|session| session.local().learned_room.clone());
        let learned_room = learned.filter(|(of, _)| *of == model).map(|(_, room)| room);

        let mut request = Request::new(model, History::new());
        request.instructions = basis.instructions;
        request.tools = tools.definitions().clone();
        request.output = basis.expectation.as_ref().map(|expectation| expectation.format.clone());
        request.cache_key = Some(self.cache_key().into());
        request.options = Arc::new(QueryOptions { tags: scope.tags.clone(), ..options });
        Ok(Box::new(Turn {
            agent: self.agent.clone(),
            link: link.clone(),
            scope: Arc::new(scope),
            span: tracing::Span::none(),
            provider,
            tools,
            request,
            expectation: basis.expectation,
            progress: basis.progress,
            reviewed: basis.reviewed || agent.settings.approver.is_some(),
            recorder: None,
            learned_room,
        }))
    }

    pub(super) fn scope(&self, turn_id: u64, options: &QueryOptions) -> Scope {
        let parent = self.parent.as_deref();
        let own_session = self.session.as_ref().map(|session| session.id().to_owned());
        let inherited_tags = parent.into_iter().flat_map(|parent| parent.tags.clone());
        let callers = parent.into_iter().flat_map(|parent| parent.agent_path.clone());
        let extensions: &Extensions = match &self.input {
            Input::New(query) => &query.extensions,
            Input::Resume(resume) => &resume.extensions,
        };
        Scope {
            agent_id: self.agent.id().to_owned(),
            agent_path: callers.chain([self.agent.name().to_owned()]).collect(),
            session_id: own_session.or_else(|| parent?.session_id.clone()),
            turn_id,
            tags: options.tags.clone().into_iter().chain(inherited_tags).collect(),
            extensions: extensions.clone(),
            parent: self.parent.clone(),
            ..Scope::default()
        }
    }

    /// A hash, since an id can be long, or private.
    fn cache_key(&self) -> String {
        let Some(session) = &self.session else { return format!("{:016x}", ids::random()) };
        let mut hash = ids::StableHasher::default();
        [self.agent.id(), "\0", session.id()].iter().for_each(|part| hash.write(part.as_bytes()));
        format!("{:016x}", hash.finish())
    }
}

fn decision_step(progress: &Progress, resume: &Resume) -> Result<Option<Step>> {
    let Some((id, decision)) = &resume.decision else { return Ok(None) };
    let (call, _) = progress.awaited().filter(|(_, asked)| asked.id == *id).ok_or_else(|| {
        Error::invalid_request(format!(
            "the approval {id:?} is not open; it may be decided already"
        ))
    })?;
    let step = Step::Decide(Box::new(Decided { call, decision: decision.clone() }));
    Ok((*decision != Decision::Suspend).then_some(step))
}
