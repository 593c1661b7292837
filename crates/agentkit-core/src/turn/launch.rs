//! Starts a turn: checks the input, settles the options and takes the session's lease.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    config::AgentConfig, recorder::Journaling, recorder::Recorder, resume::Resume, running::Turn,
    slot::EventSlot, view::ViewState, watch::Reporter, watch::TurnWatch,
};
use crate::data::{
    approval::Decision, error::Error, error::ErrorKind, error::Result, history::History,
    options::QueryOptions, query::Extensions, query::Query,
};
use crate::output::OutputCheck;
use crate::persist::{
    journal::Journal, journal::Recovered, log::Log, stored_session::StoredSession,
};
use crate::provider::Request;
use crate::state::{next::Rules, step::Decided, step::Start, step::Step, turn_state::TurnState};
use crate::tool::scope::Scope;
use crate::util::{clock::LONGEST_WAIT, ids, sync::lock};

/// How often a resume that waits for a lease looks whether it was given back early.
const LEASE_POLL: Duration = Duration::from_millis(250);

#[allow(clippy::large_enum_variant, reason = "its `Launch` is boxed")]
pub(crate) enum Input {
    New(Query),
    Resume(Resume),
}

/// A turn that has not started.
pub(crate) struct Launch {
    pub(crate) agent: Arc<AgentConfig>,
    pub(crate) session: Option<Arc<StoredSession>>,
    pub(crate) input: Input,
    pub(crate) slot: Arc<EventSlot>,
    pub(crate) output_check: Option<OutputCheck>,
    /// The turn that runs this one as a tool.
    pub(crate) parent: Option<Arc<Scope>>,
}

impl Launch {
    pub(crate) fn new(
        agent: Arc<AgentConfig>,
        session: Option<Arc<StoredSession>>,
        input: Input,
    ) -> Self {
        Self { agent, session, input, slot: Arc::default(), output_check: None, parent: None }
    }

    /// Starts reporting the turn, so that one which is refused before it begins is reported too.
    pub(super) fn watch(&self) -> TurnWatch {
        let mut tags = self.agent.settings.options.tags.clone();
        if let Input::New(query) = &self.input {
            tags.extend(query.options.tags.clone());
        }
        let scope = Arc::new(self.scope(0, &QueryOptions { tags, ..QueryOptions::new() }));
        TurnWatch::start(Reporter { agent: self.agent.clone(), scope })
    }

    pub(super) async fn begin(self: Box<Self>, watch: &mut TurnWatch) -> Result<Box<Turn>> {
        let mut turn = match (&self.session, &self.input) {
            (Some(session), Input::New(query)) => self.on_session(session, query).await?,
            (Some(session), Input::Resume(resume)) => self.resumed(session, resume).await?,
            (None, Input::New(query)) => self.stateless(query).await?,
            (None, Input::Resume(_)) => Err(Error::config("only a session can resume a turn"))?,
        };
        turn.request.cache_key = Some(self.cache_key(&turn.request));
        let _ = self.slot.scope.set(turn.scope.clone());
        watch.reported_rows = turn.reported_rows;
        turn.span = watch.began(turn.reporter(), &turn.provider, &turn.request.model);
        Ok(turn)
    }

    fn start(&self, query: &Query) -> Result<Start> {
        query.check()?;
        Ok(Start {
            input: Arc::new(query.input.clone()),
            options: query.options.clone(),
            output: self.output_check.as_ref().map(|check| check.format.clone()),
            resumable: self.agent.settings.sessions.resumable,
            reviewed: self.agent.settings.approver.is_some(),
        })
    }

    async fn stateless(&self, query: &Query) -> Result<Box<Turn>> {
        let mut start = self.start(query)?;
        let instructions = self.agent.read_instructions().await?;
        let history = std::mem::take(&mut start.options.history);
        let mut turn = self.build(&start, TurnState::new(history, None, &start.input), None)?;
        turn.request.instructions = instructions;
        Ok(turn)
    }

    async fn on_session(&self, session: &Arc<StoredSession>, query: &Query) -> Result<Box<Turn>> {
        let start = self.start(query)?;
        if !start.options.history.is_empty() {
            return Err(history_is_the_sessions());
        }
        let steps = || vec![Step::Start(Box::new(start.clone()))];
        let prepare = |log: &Log, journal: &Journal| {
            journal.require_no_turn()?;
            let state = TurnState::new(log.history.clone(), log.summary.clone(), &start.input);
            Ok((self.build(&start, state, Some(log))?, start.resumable.then(steps)))
        };
        let (mut turn, leased) = session.take(prepare).await?;
        let mode = if start.resumable { Journaling::EachStep } else { Journaling::OnSuspension };
        turn.recorder = Some(Recorder::new(leased, &turn.scope, mode, steps()));
        Ok(turn)
    }

    async fn resumed(&self, session: &Arc<StoredSession>, resume: &Resume) -> Result<Box<Turn>> {
        let prepare = |log: &Log, journal: &Journal| {
            let Recovered { start, mut state, ledger, reported_rows, mut steps } =
                session.require_pending(log, journal)?;
            let decided = decision_step(&state, resume)?;
            if let Some(step) = &decided {
                state.apply(step.clone());
                steps.push(step.clone());
            }
            let reported = (reported_rows > 0).then_some(Step::Reported(reported_rows));
            // A turn that is stored only for its approval leaves the journal once that is given,
            // so that a failure from here on leaves nothing behind.
            let (journaling, added) = match start.resumable || state.awaited().is_some() {
                true => (Journaling::EachStep, Some(decided.into_iter().chain(reported).collect())),
                false => (Journaling::OnSuspension, None),
            };
            let mut turn = self.build(&start, state, Some(log))?;
            turn.reported_rows = reported_rows;
            *lock(&turn.scope.ledger) = ledger;
            Ok(((turn, journaling, steps), added))
        };
        let deadline = Instant::now() + resume.wait.min(LONGEST_WAIT);
        loop {
            match session.take(prepare).await {
                Ok(((mut turn, journaling, steps), leased)) => {
                    turn.recorder = Some(Recorder::new(leased, &turn.scope, journaling, steps));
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

    /// Settles the options: the turn's win over the session's, which win over the agent's.
    fn build(&self, start: &Start, state: TurnState, log: Option<&Log>) -> Result<Box<Turn>> {
        let (agent, mut options) = (&self.agent, start.options.clone());
        if let Some((session, log)) = self.session.as_ref().zip(log) {
            options = options.over(&session.options(log, &agent.provider.describe(None).name));
        }
        let options = options.over(&agent.settings.options);
        let tools = agent.tools.allowed_by(&options)?;
        let provider = agent.provider.describe(options.model.as_deref());
        let Some(model) = options.model.clone().or_else(|| provider.model.clone()) else {
            let name = &provider.name;
            let cure = "set `model` or AGENTKIT_MODEL";
            return Err(Error::config(format!("`{name}` has no default model here; {cure}")));
        };
        let parents_turn = self.parent.as_ref().map(|parent| parent.turn_id);
        let scope = self.scope(log.map(Log::next_turn_id).or(parents_turn).unwrap_or(1), &options);
        let session = self.session.as_ref().zip(log);
        let learned = session.map(|(session, log)| log.learned.current(&session.local().learned));
        let stored_check = || start.output.clone().map(OutputCheck::stored);
        let output_check = self.output_check.clone().or_else(stored_check);

        let mut request = Request::new(model, History::new());
        request.instructions = log.and_then(|log| log.settings.instructions.clone());
        request.tools = tools.definitions().clone();
        request.output = output_check.as_ref().map(|check| check.format.clone());
        let rules = Rules::new(&state, &options, tools, output_check);
        request.options = Arc::new(QueryOptions { tags: scope.tags.clone(), ..options });
        Ok(Box::new(Turn {
            agent: agent.clone(),
            slot: self.slot.clone(),
            scope: Arc::new(scope),
            span: tracing::Span::none(),
            provider,
            request,
            rules,
            state,
            reviewed: start.reviewed || agent.settings.approver.is_some(),
            recorder: None,
            reported_rows: 0,
            succeeded: false,
            view: ViewState::new(learned.unwrap_or_default()),
            after_commit: Vec::new(),
        }))
    }

    fn scope(&self, turn_id: u64, options: &QueryOptions) -> Scope {
        let parent = self.parent.as_deref();
        let own_session = self.session.as_ref().map(|session| session.key.session_id.clone());
        let inherited_tags = parent.into_iter().flat_map(|parent| parent.tags.clone());
        let callers = parent.into_iter().flat_map(|parent| parent.agent_path.clone());
        let extensions: &Extensions = match &self.input {
            Input::New(query) => &query.extensions,
            Input::Resume(resume) => &resume.extensions,
        };
        Scope {
            agent_id: self.agent.settings.id.clone(),
            agent_path: callers.chain([self.agent.name().to_owned()]).collect(),
            session_id: own_session.or_else(|| parent?.session_id.clone()),
            turn_id,
            tags: options.tags.clone().into_iter().chain(inherited_tags).collect(),
            extensions: extensions.clone(),
            parent: self.parent.clone(),
            ..Scope::default()
        }
    }

    /// The prompt cache key. A session has one of its own. Stateless turns share one while their
    /// requests start alike. It is a hash, since an id can be long or private.
    fn cache_key(&self, request: &Request) -> Arc<str> {
        let add = |hash, text: &str| ids::stable_hash(hash, text.as_bytes());
        let agent = add(0, &self.agent.settings.id);
        let hash = match &self.session {
            Some(session) => add(agent, &session.key.session_id),
            None => {
                let tools = request.tools.iter().map(|tool| tool.name.as_str());
                request.instructions.as_deref().into_iter().chain(tools).fold(agent, add)
            }
        };
        format!("{hash:016x}").into()
    }
}

fn decision_step(state: &TurnState, resume: &Resume) -> Result<Option<Step>> {
    let Some((id, decision)) = &resume.decision else { return Ok(None) };
    let (call, _) = state.awaited().filter(|(_, asked)| asked.id == *id).ok_or_else(|| {
        Error::invalid_request(format!(
            "the approval {id:?} is not open; it may be decided already"
        ))
    })?;
    let step = Step::Decide(Box::new(Decided { call, decision: decision.clone() }));
    Ok((*decision != Decision::Suspend).then_some(step))
}

pub(crate) fn history_is_the_sessions() -> Error {
    Error::config("a session has its own history; `history` can only be given when it is created")
}
