//! Starts a turn: checks its input, settles its options, takes the session's lease, and builds it.
//!
//! The checks come first and change nothing. So a refused turn leaves no trace, and the write that
//! takes the lease can carry the turn's first steps.

use std::sync::{Arc, OnceLock, atomic::Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::model::{Client, ModelCaller};
use super::recorder::{Destination, Journaling, Recorder};
use super::{Turn, config::AgentConfig, control::EventSlot, resume::Resume, tools::ToolRunner};
use crate::context::{compaction::Compaction, learned::Learned, manager::ContextManager};
use crate::data::summary::TurnSummary;
use crate::data::{
    error::Error, error::ErrorKind, error::Result, history::History, options::QueryOptions,
    query::Query, usage::ModelCall,
};
use crate::output::OutputCheck;
use crate::persist::{
    export::recover_child, format::Settings, format::to_entries, journal::Recovered,
    lease_writer::Steps,
};
use crate::persist::{
    leased_session::LeasedSession, stored_session::Base, stored_session::LEASE_POLL,
    stored_session::StoredSession,
};
use crate::provider::{Provider, ProviderInfo, Request};
use crate::state::{
    next::Rules, step::Empty, step::Start, step::Step, step::require_turn, turn::TurnState,
};
use crate::telemetry::watch::TurnWatch;
use crate::tool::{
    context::ToolContext, hook::Hook, hook::chain::Hooks, scope::Scope, set::ToolSet,
};
use crate::util::{clock::LONGEST_WAIT, ids, sync::lock};

static UNSET: std::sync::LazyLock<Arc<QueryOptions>> = std::sync::LazyLock::new(Arc::default);
const OWNER_TAG: &str = "owner";

#[allow(clippy::large_enum_variant, reason = "its `Launch` is boxed")]
pub(crate) enum Input {
    New(Query),
    Resume(Resume),
}

/// Who runs a turn.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(feature = "detached"), allow(dead_code))]
pub(crate) enum Driver {
    Reader,
    /// A task of its own.
    Task,
    Worker,
}

/// Is told that a session's turn holds the lease, before its first event.
pub(super) type OnLease = dyn FnOnce(&LeasedSession, &TurnState) + Send + Sync;

/// A turn that has not started.
pub(crate) struct Launch {
    pub(super) agent: Arc<AgentConfig>,
    /// The agent's provider, unless a caller puts another in its place.
    pub(crate) provider: Arc<dyn Provider>,
    pub(super) session: Option<Arc<StoredSession>>,
    input: Input,
    owners: Vec<String>,
    pub(super) slot: Arc<EventSlot>,
    pub(crate) output_check: Option<OutputCheck>,
    /// A hook of this turn alone, which checks its typed output.
    pub(super) validator: Option<Arc<dyn Hook>>,
    /// The call that runs this turn as a sub-agent.
    caller: Option<ToolContext>,
    /// How many sub-agents that call has run before.
    earlier_children: usize,
    pub(super) on_lease: Option<Box<OnLease>>,
    pub(crate) driver: Driver,
    /// The key of the input, if it comes from the inbox.
    pub(crate) mail: Option<String>,
}

/// A turn that has passed every check. Making one changes nothing, so a refused turn leaves no trace.
struct Plan {
    state: TurnState,
    options: Arc<QueryOptions>,
    tools: ToolSet,
    info: ProviderInfo,
    model: String,
    /// What a session has stored.
    stored: Option<(Settings, Learned)>,
    last_turn_at: Option<SystemTime>,
    /// The steps of the state that no journal has yet.
    unsaved: Vec<Step>,
    ledger: Vec<ModelCall>,
    /// How many of those rows an earlier attempt has reported to telemetry.
    reported_rows: usize,
}

impl Launch {
    pub(crate) fn new(
        agent: Arc<AgentConfig>,
        owners: Vec<String>,
        session: Option<Arc<StoredSession>>,
        input: Input,
    ) -> Self {
        Self {
            provider: agent.provider.clone(),
            agent,
            session,
            input,
            owners,
            slot: Arc::default(),
            output_check: None,
            validator: None,
            caller: None,
            earlier_children: 0,
            on_lease: None,
            driver: Driver::Reader,
            mail: None,
        }
    }

    /// The turn of a sub-agent. If `caller` carries a suspended one, it goes on with that.
    pub(crate) fn child(agent: Arc<AgentConfig>, prompt: &str, caller: ToolContext) -> Self {
        let scope = &caller.0.scope;
        let query = Query { extensions: scope.extensions.clone(), ..prompt.into() };
        let launch = Self::new(agent, scope.owners.clone(), None, Input::New(query));
        let earlier_children = caller.0.children.fetch_add(1, Relaxed);
        Self { caller: Some(caller), earlier_children, ..launch }
    }

    /// Runs the turn from its lease to its commit.
    pub(super) async fn run(self: Box<Self>) -> Result<TurnSummary> {
        // The turn is declared last, so a drop ends its model and tool calls before it is reported.
        let mut watch = self.watch();
        let mut turn = match Box::pin(self.begin(&mut watch)).await {
            Ok(turn) => turn,
            Err(error) => return Err(watch.fail(error)),
        };
        let outcome = turn.run().await;
        Box::pin(turn.conclude(outcome, watch)).await
    }

    /// Reports the model calls that a killed process left unreported, for a pending turn that is about
    /// to end without a resume.
    pub(crate) async fn report_killed_run(self) {
        let has_listeners = !self.agent.settings.listeners.telemetry.is_empty();
        let Some(session) = self.session.as_ref().filter(|_| has_listeners) else { return };
        let unreported = session.view(|log, journal| {
            journal.require_free().map(|()| (log.next_turn_id(), journal.unreported_calls()))
        });
        // The caller's own read reports any error.
        if let Ok((turn_id, calls)) = unreported.await {
            self.report_calls(turn_id, &calls);
        }
    }

    /// Reports a killed process's model calls as those of a cancelled turn.
    fn report_calls(&self, turn_id: u64, calls: &[ModelCall]) {
        let Some(first) = calls.first() else { return };
        let options = QueryOptions { tags: first.tags.clone(), ..QueryOptions::new() };
        let scope = Scope { ledger: calls.to_vec().into(), ..self.scope(turn_id, &options) };
        drop(TurnWatch::start(self.agent.settings.listeners.clone(), scope));
    }

    /// Starts reporting the turn, so that one which is refused before it begins is reported too.
    fn watch(&self) -> TurnWatch {
        let mut tags = self.agent.settings.options.tags.clone();
        if let Input::New(query) = &self.input {
            tags.extend(query.options.tags.clone());
        }
        let scope = self.scope(0, &QueryOptions { tags, ..QueryOptions::new() });
        TurnWatch::start(self.agent.settings.listeners.clone(), scope)
    }

    async fn begin(mut self: Box<Self>, watch: &mut TurnWatch) -> Result<Box<Turn>> {
        let (plan, destination) = match (&self.session, &self.input) {
            (Some(session), Input::New(query)) => self.on_session(session, query).await?,
            (Some(session), Input::Resume(resume)) => self.resumed(session, resume).await?,
            (None, Input::New(query)) => self.stateless(query)?,
            (None, Input::Resume(_)) => Err(Error::config("only a session can resume a turn"))?,
        };
        let instructions = match &plan.stored {
            Some((settings, _)) => self.agent.session_instructions(settings).await?,
            None => self.agent.read_instructions().await?,
        };
        if let (Some(on_lease), Destination::Session(leased, _)) =
            (self.on_lease.take(), &destination)
        {
            on_lease(leased, &plan.state);
        }
        Ok(self.build(plan, instructions, destination, watch))
    }

    fn start(&self, query: &Query) -> Result<Start> {
        let sessions = &self.agent.settings.sessions;
        // With a worker about, no detached turn need be lost.
        let has_worker = self.driver != Driver::Reader && sessions.has_worker();
        Ok(Start {
            input: query.checked_input()?,
            options: query.options.clone().shared_over(&UNSET),
            output: self.output_check.as_ref().map(|check| check.format.clone()),
            resumable: sessions.resumable || has_worker,
            reviewed: !self.agent.settings.hooks.is_empty() || self.callers_hooks().is_some(),
            key: self.session.is_some().then(ids::ulid),
            note: None,
            mail: self.mail.clone(),
            notifies: has_worker,
        })
    }

    fn stateless(&self, query: &Query) -> Result<(Plan, Destination)> {
        let resumed = self.caller.as_ref().and_then(|caller| lock(&caller.0.resumes).take());
        let (state, first_step) = if let Some(child) = &resumed {
            let mut state = recover_child(&self.agent.settings.id, &child.suspensions)?;
            let decided = state.take_answers(&child.answers)?;
            (state, decided)
        } else {
            let mut start = self.start(query)?;
            let before_results = query.continues.as_ref().map(|all| all.first(all.len() - 1));
            let given = std::mem::take(&mut Arc::make_mut(&mut start.options).history);
            let start = Arc::new(start);
            let state = TurnState::new(before_results.unwrap_or(given), None, start.clone());
            (state, self.caller.is_some().then_some(Step::Start(start)))
        };
        let destination = match self.caller.clone() {
            Some(call) => Destination::Caller { call, is_resumed: resumed.is_some() },
            None => Destination::Nowhere,
        };
        Ok((Plan { unsaved: Vec::from_iter(first_step), ..self.plan(state, None)? }, destination))
    }

    async fn on_session(
        &self,
        session: &Arc<StoredSession>,
        query: &Query,
    ) -> Result<(Plan, Destination)> {
        let start = self.start(query)?;
        if !start.options.history.is_empty() || query.continues.is_some() {
            return Err(history_is_the_sessions());
        }
        let journaling =
            if start.resumable { Journaling::EachStep } else { Journaling::AroundSideEffects };
        let check = |base: &Base, ()| {
            if self.mail.as_ref().is_some_and(|key| session.may_have_taken(key)) {
                return Err(Error::new(ErrorKind::Conflict, "another turn has taken the message"));
            }
            self.report_calls(base.turn_id, &base.unreported);
            let start = Arc::new(Start { note: base.note.clone(), ..start.clone() });
            let state = TurnState::new(base.history.clone(), base.summary.clone(), start.clone());
            let mut plan = self.plan(state, Some(base))?;
            plan.unsaved = vec![Step::Start(start.clone())];
            let first_steps =
                if start.resumable { std::mem::take(&mut plan.unsaved) } else { Vec::new() };
            Ok((plan, Steps { entries: to_entries(&first_steps)?, provisional: false }))
        };
        let (plan, leased) =
            session.lease_for_new_turn(start.resumable.then(|| self.due_delay()), check).await?;
        Ok((plan, Destination::Session(leased, journaling)))
    }

    async fn resumed(
        &self,
        session: &Arc<StoredSession>,
        resume: &Resume,
    ) -> Result<(Plan, Destination)> {
        let check = |base: &Base, Recovered { mut state, ledger, reported_rows }| {
            if resume.at.is_some_and(|seen| seen != base.revision) {
                return Err(Error::new(ErrorKind::Conflict, "the turn has moved on"));
            }
            require_turn(resume.meant.as_deref(), state.start.key())?;
            let attempt = (self.driver == Driver::Worker).then_some(Step::Attempt(Empty {}));
            let attempt = attempt.inspect(|attempt| _ = state.apply(attempt.clone()));
            let record = resume.record(&state).inspect(|record| _ = state.apply(record.clone()));
            let decided = state.take_answers(&resume.answers)?;
            let still_waits = decided.is_none() && state.is_waiting();
            let journaling = match (state.start.resumable, still_waits) {
                (true, _) => Journaling::EachStep,
                (false, true) => Journaling::WhileSuspended,
                // A turn that is not resumable stops being pending once its call is decided.
                (false, false) => Journaling::AroundSideEffects,
            };
            let only_asks_again =
                still_waits && state.calls.iter().all(|call| call.answers.is_none());
            let reported = (state.start.resumable && reported_rows > 0 && !only_asks_again)
                .then_some(Step::Reported(reported_rows));
            let entries =
                to_entries(attempt.iter().chain(&record).chain(&decided).chain(&reported))?;
            let plan = Plan { ledger, reported_rows, ..self.plan(state, Some(base))? };
            let provisional = journaling == Journaling::AroundSideEffects;
            Ok(((plan, journaling), Steps { entries, provisional }))
        };
        let deadline = Instant::now() + resume.wait.min(LONGEST_WAIT);
        loop {
            match session.lease_for_pending_turn(self.due_delay(), check).await {
                Ok(((plan, journaling), leased)) => {
                    return Ok((plan, Destination::Session(leased, journaling)));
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
    fn plan(&self, state: TurnState, base: Option<&Base>) -> Result<Plan> {
        let mut options = QueryOptions::clone(&state.start.options);
        if let Some((session, base)) = self.session.as_ref().zip(base) {
            options =
                options.over(&session.options(&base.settings, &self.provider.describe(None).name));
        }
        let options = options.shared_over(&self.agent.settings.options);
        let tools = self.agent.tools.allowed_by(&options, self.agent.tools_may_grow)?;
        let info = self.provider.describe(options.model.as_deref());
        let model = settle_model(&options, &info)?;
        Ok(Plan {
            state,
            options,
            tools,
            info,
            model,
            stored: base.map(|base| (base.settings.clone(), base.learned.clone())),
            last_turn_at: base.and_then(|base| base.last_turn_at),
            unsaved: Vec::new(),
            ledger: Vec::new(),
            reported_rows: 0,
        })
    }

    fn build(
        &self,
        plan: Plan,
        instructions: Option<Arc<str>>,
        destination: Destination,
        watch: &mut TurnWatch,
    ) -> Box<Turn> {
        let Plan {
            state,
            mut options,
            tools,
            info,
            model,
            stored,
            last_turn_at,
            unsaved,
            ledger,
            reported_rows,
        } = plan;
        let (settings, slot) = (&self.agent.settings, self.slot.clone());
        let leased =
            if let Destination::Session(leased, _) = &destination { Some(leased) } else { None };
        let turn_id =
            leased.map(|leased| leased.turn_id).or(self.parent().map(|parent| parent.turn_id));
        let key = state.start.key.clone().or_else(|| self.child_key());
        let scope = Arc::new(Scope {
            hooks: Hooks::new(
                &settings.hooks,
                self.agent.judges_replies,
                self.validator.as_ref(),
                self.callers_hooks(),
                settings.hook_timeout,
            ),
            key: key.map_or_else(OnceLock::new, OnceLock::from),
            ledger: ledger.into(),
            ..self.scope(turn_id.unwrap_or(1), &options)
        });
        let _ = slot.scope.set(scope.clone());
        let reporter = watch.began(scope.clone(), &info, &model, reported_rows);

        let stored_check = || state.start.output.clone().map(OutputCheck::stored);
        let output_check = self.output_check.clone().or_else(stored_check);
        let mut request = Request::new(model, History::new());
        request.instructions = instructions;
        request.tools = tools.definitions().clone();
        request.output = output_check.as_ref().map(|check| check.format.clone());
        request.added_tools = self.agent.tools_may_grow.then(Arc::default);
        request.cache_key = Some(self.cache_key(&request));
        request.is_one_off = self.session.is_none();
        request.is_resumable = self.session.is_some() && state.start.resumable;
        let rules = Rules::new(&state, &options, tools, output_check);
        if options.tags != scope.tags {
            Arc::make_mut(&mut options).tags.clone_from(&scope.tags);
        }
        request.options = options;

        let has_truncator = request.options.context_truncator.is_some();
        let by_default = Compaction::default_for(leased.is_some(), has_truncator);
        let keeps_cut_reply = by_default.summarizes && settings.compaction.is_none();
        let cache = leased.map(|leased| leased.session.context_cache()).unwrap_or_default();
        let context = ContextManager::new(
            settings.compaction.clone().unwrap_or(by_default),
            Arc::clone(&cache),
            &stored.map(|(_, learned)| learned).unwrap_or_default(),
            lock(&scope.ledger).last().and_then(ModelCall::ended_at).or(last_turn_at),
            scope.hooks.is_some(),
        );
        let client = Client {
            provider: self.provider.clone(),
            info,
            request,
            reporter: reporter.clone(),
            slot: slot.clone(),
            cache,
        };
        Box::new(Turn {
            model: ModelCaller::new(client, context, &rules.tools, keeps_cut_reply),
            tools: ToolRunner::new(
                reporter,
                slot.clone(),
                settings.tool_timeout,
                settings.max_parallel_tools,
            ),
            recorder: Recorder::new(
                scope.clone(),
                slot.clone(),
                destination,
                unsaved,
                self.driver != Driver::Reader,
            ),
            state,
            rules,
            scope,
            slot,
            is_concluded: false,
        })
    }

    /// How long after the turn its session is due. A worker sees to the session itself, and others
    /// step in only if it dies first.
    fn due_delay(&self) -> Duration {
        if self.driver == Driver::Worker {
            self.agent.settings.sessions.lease_time()
        } else {
            Duration::ZERO
        }
    }

    fn parent(&self) -> Option<&Arc<Scope>> {
        self.caller.as_ref().map(|caller| &caller.0.scope)
    }

    /// What a sub-agent's idempotency keys begin with. Each that one call runs has its own.
    fn child_key(&self) -> Option<String> {
        let key = self.caller.as_ref()?.idempotency_key();
        Some(if self.earlier_children == 0 {
            key
        } else {
            format!("{key}.{}", self.earlier_children)
        })
    }

    fn callers_hooks(&self) -> Option<&Hooks> {
        self.parent()?.hooks.as_deref().filter(|hooks| hooks.reviews_calls)
    }

    pub(super) fn scope(&self, turn_id: u64, options: &QueryOptions) -> Scope {
        let parent = self.parent();
        let own_session = self.session.as_ref().map(|session| session.key.session_id.clone());
        let inherited_tags = parent.into_iter().flat_map(|parent| parent.tags.clone());
        let owner = self.owners.first().map(|owner| (OWNER_TAG.to_owned(), owner.clone()));
        let callers = parent.map_or(&[][..], |parent| &parent.agent_path);
        let extensions = match &self.input {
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
            owners: self.owners.clone(),
            provider: Some(self.provider.clone()),
            callers_clock: self.caller.as_ref().map(|caller| caller.0.clock.clone()),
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

pub(super) fn settle_model(options: &QueryOptions, info: &ProviderInfo) -> Result<String> {
    options.model.clone().or_else(|| info.model.clone()).ok_or_else(|| {
        let (name, cure) = (&info.name, "set `model` or AGENTKIT_MODEL");
        Error::config(format!("`{name}` has no default model here; {cure}"))
    })
}

pub(crate) fn history_is_the_sessions() -> Error {
    Error::config("a session has its own history; `history` can only be given when it is created")
}

#[cfg(test)]
mod tests {
    fn size_of_result<A, F>(_: fn(A) -> F) -> usize {
        size_of::<F>()
    }

    /// Every open stream pays for the turn's future.
    #[test]
    fn a_running_turn_stays_small() {
        let size = size_of_result(super::Launch::run);
        assert!(size <= 1024, "{size}");
    }
}
