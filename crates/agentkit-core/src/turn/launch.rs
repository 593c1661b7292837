//! Starts a turn: checks the input, settles the options and takes the session's lease.

use std::{sync::Arc, sync::LazyLock, time::Duration, time::SystemTime};

use tokio::{sync::oneshot, time::Instant};

use super::{
    config::AgentConfig, recorder::InJournal, recorder::Journaling, recorder::Recorder,
    resume::Resume, running::Hooked, running::Turn, slot::EventSlot, view_state::ViewState,
    watch::Reporter, watch::TurnWatch,
};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, history::History, options::QueryOptions,
    query::Extensions, query::Query,
};
use crate::hook::{Hook, chain::Hooks};
use crate::output::OutputCheck;
use crate::persist::{
    child, format::to_entries, journal::Recovered, lease_writer::Steps, live::entries::Run,
    log::Log, stored_session::StoredSession,
};
use crate::provider::Request;
use crate::state::{
    next::Rules, step::Start, step::Step, step::require_turn, turn_state::TurnState,
};
use crate::tool::{context::ToolContext, scope::Scope};
use crate::util::{clock::LONGEST_WAIT, ids, sync::lock};

/// How often a resume that waits for a lease looks whether it was given back early.
const LEASE_POLL: Duration = Duration::from_millis(250);
const OWNER_TAG: &str = "owner";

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
    /// Whom the turn is for, if its agent came from `for_owner`.
    pub(crate) owner: Option<Arc<str>>,
    pub(crate) slot: Arc<EventSlot>,
    pub(crate) output_check: Option<OutputCheck>,
    /// A hook of this turn alone, which checks its typed output.
    pub(crate) validator: Option<Arc<dyn Hook>>,
    /// The call that runs this turn as a sub-agent.
    caller: Option<ToolContext>,
    is_guarded_by_caller: bool,
    /// Tells the task of a detached turn that the lease is taken.
    pub(super) on_lease: Option<oneshot::Sender<Run>>,
}

impl Launch {
    pub(crate) fn new(
        agent: Arc<AgentConfig>,
        session: Option<Arc<StoredSession>>,
        input: Input,
    ) -> Self {
        let (slot, output_check, validator, caller, on_lease) = Default::default();
        Self {
            agent,
            session,
            input,
            owner: None,
            slot,
            output_check,
            validator,
            caller,
            is_guarded_by_caller: false,
            on_lease,
        }
    }

    /// The turn of a sub-agent. If `caller` carries a suspended one, it goes on with that.
    pub(crate) fn child(
        agent: Arc<AgentConfig>,
        prompt: &str,
        caller: ToolContext,
        is_guarded_by_caller: bool,
    ) -> Self {
        let query = Query { extensions: caller.0.scope.extensions.clone(), ..prompt.into() };
        Self {
            caller: Some(caller),
            is_guarded_by_caller,
            ..Self::new(agent, None, Input::New(query))
        }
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

    pub(super) async fn begin(mut self: Box<Self>, watch: &mut TurnWatch) -> Result<Box<Turn>> {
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
        if let Some(hooked) = &mut turn.hooked {
            hooked.request = turn.request.clone();
        }
        if let Some((on_lease, recorder)) = self.on_lease.take().zip(turn.recorder.as_ref()) {
            let _ = on_lease.send(Run {
                id: recorder.leased.lease.owner.clone(),
                turn_id: turn.scope.turn_id,
                turn_key: turn.state.start.key().to_owned(),
                started_at: SystemTime::now(),
                session_created_at: recorder.leased.session_created_at,
                messages: turn.state.messages(),
            });
        }
        turn.is_under_way = true;
        Ok(turn)
    }

    fn start(&self, query: &Query) -> Result<Start> {
        static NO_OPTIONS: LazyLock<Arc<QueryOptions>> = LazyLock::new(Arc::default);
        Ok(Start {
            input: query.checked_input()?,
            options: query.options.clone().shared_with(&NO_OPTIONS),
            output: self.output_check.as_ref().map(|check| check.format.clone()),
            resumable: self.agent.settings.sessions.resumable,
            reviewed: !self.agent.settings.hooks.is_empty() || self.callers_hooks().is_some(),
            key: self.session.is_some().then(ids::ulid),
        })
    }

    async fn stateless(&self, query: &Query) -> Result<Box<Turn>> {
        let mut start = self.start(query)?;
        let instructions = self.agent.read_instructions().await?;
        let suspended = self.caller.as_ref().and_then(|caller| lock(&caller.0.resumes).take());
        let state = if let Some((child, answers)) = suspended.as_deref() {
            let mut state = child::recover(&self.agent.settings.id, child)?;
            state.take_answers(answers)?;
            state
        } else {
            let before_results = query.continues.as_ref().map(|all| all.first(all.len() - 1));
            let given = std::mem::take(&mut Arc::make_mut(&mut start.options).history);
            let history = before_results.unwrap_or(given);
            TurnState::new(history, None, Arc::new(start))
        };
        let mut turn = self.build(state, None)?;
        turn.request.instructions = instructions;
        Ok(turn)
    }

    async fn on_session(&self, session: &Arc<StoredSession>, query: &Query) -> Result<Box<Turn>> {
        let start = Arc::new(self.start(query)?);
        if !start.options.history.is_empty() || query.continues.is_some() {
            return Err(history_is_the_sessions());
        }
        let (journaling, first_step) = match start.resumable {
            true => (Journaling::EachStep, Some(Step::Start(start.clone()))),
            false => (Journaling::OnSuspension(InJournal::Nothing), None),
        };
        let prepare = |log: &Log| {
            self.build(
                TurnState::new(log.history.clone(), log.summary.clone(), start.clone()),
                Some(log),
            )
        };
        let (mut turn, leased) = session.take_for_new_turn(first_step.as_slice(), prepare).await?;
        turn.recorder = Some(Recorder::new(leased, &turn.scope, journaling));
        Ok(turn)
    }

    async fn resumed(&self, session: &Arc<StoredSession>, resume: &Resume) -> Result<Box<Turn>> {
        let prepare = |log: &Log, Recovered { mut state, ledger, reported_rows }| {
            require_turn(resume.meant.as_deref(), state.start.key())?;
            let decided = state.take_answers(&resume.answers)?;
            let only_asks_again = decided.is_none()
                && state.is_waiting()
                && state.calls.iter().all(|call| call.answers.is_none());
            // A turn that is not resumable stops being pending once its call is decided.
            let provisional = !state.start.resumable && (decided.is_some() || !state.is_waiting());
            let (journaling, reported) = match state.start.resumable {
                true => (
                    Journaling::EachStep,
                    (reported_rows > 0 && !only_asks_again)
                        .then_some(Step::Reported(reported_rows)),
                ),
                false => (Journaling::OnSuspension(InJournal::after_write(provisional)), None),
            };
            let entries = to_entries(decided.iter().chain(&reported))?;
            let mut turn = self.build(state, Some(log))?;
            turn.reported_rows = reported_rows;
            *lock(&turn.scope.ledger) = ledger;
            Ok(((turn, journaling), Steps { entries, provisional }))
        };
        let deadline = Instant::now() + resume.wait.min(LONGEST_WAIT);
        loop {
            match session.take_for_pending_turn(prepare).await {
                Ok(((mut turn, journaling), leased)) => {
                    turn.recorder = Some(Recorder::new(leased, &turn.scope, journaling));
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

    fn parent(&self) -> Option<&Arc<Scope>> {
        self.caller.as_ref().map(|caller| &caller.0.scope)
    }

    fn callers_hooks(&self) -> Option<&Hooks> {
        Hooks::of(self.parent()?).filter(|hooks| self.is_guarded_by_caller && hooks.reviews_calls)
    }

    /// Settles the options: the turn's win over the session's, which win over the agent's.
    fn build(&self, state: TurnState, log: Option<&Log>) -> Result<Box<Turn>> {
        let (agent, start) = (&self.agent, &state.start);
        let mut options = QueryOptions::clone(&start.options);
        if let Some((session, log)) = self.session.as_ref().zip(log) {
            options = options.over(&session.options(log, &agent.provider.describe(None).name));
        }
        let options = options.over(&agent.settings.options);
        let tools = agent.tools.allowed_by(&options, agent.settings.tools_may_grow)?;
        let provider = agent.provider.describe(options.model.as_deref());
        let Some(model) = options.model.clone().or_else(|| provider.model.clone()) else {
            let name = &provider.name;
            let cure = "set `model` or AGENTKIT_MODEL";
            return Err(Error::config(format!("`{name}` has no default model here; {cure}")));
        };
        let parents_turn = self.parent().map(|parent| parent.turn_id);
        let mut scope =
            self.scope(log.map(Log::next_turn_id).or(parents_turn).unwrap_or(1), &options);
        let session = self.session.as_ref().zip(log);
        let learned = session.map(|(session, log)| log.learned.current(&session.local().learned));
        let stored_check = || start.output.clone().map(OutputCheck::stored);
        let output_check = self.output_check.clone().or_else(stored_check);

        let mut request = Request::new(model, History::new());
        request.instructions = log.and_then(|log| log.settings.instructions.clone());
        request.tools = tools.definitions().clone();
        request.output = output_check.as_ref().map(|check| check.format.clone());
        let (own_hooks, timeout) = (&agent.settings.hooks, agent.settings.hook_timeout);
        let hooks = Hooks::new(own_hooks, self.validator.as_ref(), self.callers_hooks(), timeout);
        scope.hooks = hooks.clone().map(|hooks| hooks as _);
        let hooked = hooks.map(|hooks| {
            Box::new(Hooked {
                hooks,
                request: request.clone(),
                tools: tools.clone(),
                view_edits: Vec::new(),
                hidden_messages: 0,
            })
        });
        let rules = Rules::new(&state, &options, tools, output_check);
        let options = QueryOptions { tags: scope.tags.clone(), ..options };
        request.options = options.shared_with(&agent.settings.options);
        Ok(Box::new(Turn {
            agent: agent.clone(),
            slot: self.slot.clone(),
            scope: Arc::new(scope),
            span: tracing::Span::none(),
            provider,
            request,
            rules,
            state,
            hooked,
            caller: self.caller.clone(),
            recorder: None,
            reported_rows: 0,
            is_under_way: false,
            view: ViewState::new(learned.unwrap_or_default()),
            unreported: Default::default(),
            is_streaming: false,
        }))
    }

    fn scope(&self, turn_id: u64, options: &QueryOptions) -> Scope {
        let parent = self.parent();
        let own_session = self.session.as_ref().map(|session| session.key.session_id.clone());
        let inherited_tags = parent.into_iter().flat_map(|parent| parent.tags.clone());
        let owner = self.owner.as_deref().map(|owner| (OWNER_TAG.to_owned(), owner.to_owned()));
        let callers = parent.map_or(&[][..], |parent| &parent.agent_path);
        let extensions: &Extensions = match &self.input {
            Input::New(query) => &query.extensions,
            Input::Resume(resume) => &resume.extensions,
        };
        Scope {
            agent_id: self.agent.settings.id.clone(),
            agent_path: [callers, &[self.agent.name().to_owned()]].concat(),
            session_id: own_session.or_else(|| parent?.session_id.clone()),
            turn_id,
            tags: options.tags.clone().into_iter().chain(inherited_tags).chain(owner).collect(),
            extensions: extensions.clone(),
            parent: parent.cloned(),
            ..Scope::default()
        }
    }

    /// The prompt cache key. A session has one of its own. Stateless turns share one while their
    /// requests start alike. It is a hash, since an id can be long or private.
    fn cache_key(&self, request: &Request) -> Arc<str> {
        let add = |hash, text: &str| ids::stable_hash(hash, text.as_bytes());
        let hash = match &self.session {
            Some(session) => add(add(0, &session.key.agent_id), &session.key.session_id),
            None => {
                let tools = request.tools.iter().map(|tool| tool.name.as_str());
                request
                    .instructions
                    .as_deref()
                    .into_iter()
                    .chain(tools)
                    .fold(add(0, &self.agent.settings.id), add)
            }
        };
        format!("{hash:016x}").into()
    }
}

pub(crate) fn history_is_the_sessions() -> Error {
    Error::config("a session has its own history; `history` can only be given when it is created")
}
