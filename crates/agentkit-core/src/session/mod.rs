//! Sessions: conversations that a store keeps.

mod export;
pub(crate) mod format;
mod journal;
mod lease;
mod log;
mod manager;
mod pending;
mod record;
mod storage;

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::SystemTime,
};

use self::format::{Committed, Forked, Lane, Settings};
pub(crate) use self::{
    export::parse_export,
    journal::{Journal, Recovered},
    lease::Lease,
    log::Log,
    storage::Held,
};
pub use self::{
    manager::SessionManager,
    pending::{PendingTurn, Resume},
    record::{
        SESSION_STATE_VERSION, SessionInfo, SessionRecord, SessionState, SessionUsageSummary,
        TurnRecord,
    },
};
use crate::{
    Agent, ContextTruncator, Error, EventStream, History, Query, QueryOptions, Result, ids,
    store::{Edit, Fork, SessionKey},
    sync::lock,
    turn::{Input, Launch},
};

const MAX_ID_BYTES: usize = 512;

/// A handle on a stored conversation. Clones are the same handle.
///
/// **A turn that succeeds commits its history and usage; one that fails or is cancelled commits
/// nothing.** One turn runs at a time, across handles and processes.
///
/// # Errors
/// Every method that reads the store sees other handles' commits, and can fail with
/// `SessionClosed`, `SessionNotFound` once the session is deleted, `Store`, or `Unsupported` if a
/// later release wrote something that this one must understand.
#[derive(Clone)]
pub struct Session(Arc<Handle>);

struct Handle {
    agent: Agent,
    key: SessionKey,
    /// Whether the first use creates the session.
    lazy: bool,
    closed: AtomicBool,
    /// What has been read so far, so that a turn reads only what is new.
    log: Mutex<Option<Box<Log>>>,
    local: Mutex<Local>,
}

/// What a handle knows that a store does not keep.
#[derive(Clone, Default)]
pub(crate) struct Local {
    pub(crate) truncator: Option<Arc<dyn ContextTruncator>>,
    /// A model, and the room for messages that its overflows have shown.
    pub(crate) learned_room: Option<(String, u64)>,
}

impl Session {
    pub(crate) fn handle(agent: &Agent, key: SessionKey, lazy: bool) -> Self {
        let (closed, log, local) = Default::default();
        Self(Arc::new(Handle { agent: agent.clone(), key, lazy, closed, log, local }))
    }

    pub(crate) fn local(&self) -> std::sync::MutexGuard<'_, Local> {
        lock(&self.0.local)
    }

    /// The session's id.
    pub fn id(&self) -> &str {
        &self.0.key.session_id
    }

    /// Runs one turn after the history, and commits it before its last `MessageStop`.
    ///
    /// # Errors
    /// Through the stream, and before any model call: `TurnInProgress` if another turn is running,
    /// and `TurnPending` if one is unfinished. Later, `Conflict` if the session was taken over, and
    /// `CommitUnknown` if the store failed so that the commit's outcome cannot be told.
    pub fn stream(&self, query: impl Into<Query>) -> EventStream {
        self.launch(Input::New(query.into()))
    }

    fn launch(&self, input: Input) -> EventStream {
        EventStream::new(Launch::new(self.0.agent.clone(), Some(self.clone()), input))
    }

    /// Every committed message, a parent's included.
    pub async fn history(&self) -> Result<History> {
        self.view(|log, _| Ok(log.history.clone())).await
    }

    /// The turns committed on this session, not those of its parent.
    pub async fn turns(&self) -> Result<Vec<TurnRecord>> {
        self.view(|log, _| Ok(log.turns.clone())).await
    }

    /// The history and the options.
    pub async fn state(&self) -> Result<SessionState> {
        self.view(|log, _| Ok(SessionState { options: self.options_of(log), ..log.state() })).await
    }

    /// Ids, model, times and usage.
    pub async fn info(&self) -> Result<SessionInfo> {
        self.view(|log, _| {
            Ok(SessionInfo {
                session_id: self.id().to_owned(),
                agent_id: self.0.key.agent_id.clone(),
                parent_id: log.parent_id.clone(),
                model: self.with_model(self.options_of(log)).model,
                created_at: log.created_at,
                updated_at: log.updated_at,
                direct_usage: SessionUsageSummary::default().plus(&log.turns),
                total_usage: log.base_usage.plus(&log.turns),
            })
        })
        .await
    }

    /// Replaces the session's options for later turns. The model stays unless `options` name one.
    /// To change one option, start from those of [`state`](Self::state).
    ///
    /// # Errors
    /// `Config` for bad options, or ones with a history; `TurnInProgress`.
    pub async fn set_options(&self, options: QueryOptions) -> Result<()> {
        self.check_options(&options)?;
        if !options.history.is_empty() {
            return Err(history_is_the_sessions());
        }
        self.change_settings(|log| {
            let model = options.model.clone().or(self.options_of(log).model);
            self.settings(
                QueryOptions { model, ..options.clone() },
                log.settings.instructions.clone(),
            )
        })
        .await?;
        self.local().truncator = options.context_truncator;
        Ok(())
    }

    /// Replaces the instructions that the session was created with by the agent's and the
    /// workspace's present ones. The next request misses the prompt cache.
    ///
    /// # Errors
    /// `Config` if a workspace file cannot be read; `TurnInProgress`.
    pub async fn refresh_instructions(&self) -> Result<()> {
        let instructions = self.0.agent.read_instructions().await?;
        self.change_settings(|log| Settings {
            changed_at: SystemTime::now(),
            instructions: instructions.clone(),
            ..log.settings.clone()
        })
        .await
    }

    async fn change_settings(&self, settings: impl Fn(&Log) -> Settings) -> Result<()> {
        self.change(|log, _| {
            let entry = Committed::Settings(Box::new(settings(log))).to_entry()?;
            Ok((Edit::Append(vec![entry]), Edit::Keep))
        })
        .await
    }

    /// A new session with a copy of the committed history, the options and the instructions.
    /// This one's total usage becomes its base.
    pub async fn fork(&self) -> Result<Session> {
        self.fork_after(|log| Ok(log.revision.log_len)).await
    }

    /// A fork of the session as it was right after this turn, or for 0 before its first.
    ///
    /// # Errors
    /// `InvalidRequest` if there is no such turn, or the history was rewritten after it.
    pub async fn fork_at(&self, turn_id: u64) -> Result<Session> {
        self.fork_after(|log| match log.turn_ends.iter().find(|(id, _)| *id == turn_id) {
            Some((_, end)) => Ok(*end),
            None => Err(Error::invalid_request(format!(
                "{} has no turn {turn_id} to fork at; its last is {}",
                self.0.key,
                log.next_turn_id() - 1
            ))),
        })
        .await
    }

    async fn fork_after(&self, entries: impl Fn(&Log) -> Result<u64>) -> Result<Session> {
        let (at, entries) = self.view(|log, _| Ok((log.revision, entries(log)?))).await?;
        let key = SessionKey::new(&self.0.key.agent_id, ids::ulid());
        let marker = Forked { parent_id: self.id().to_owned(), created_at: SystemTime::now() };
        let extra = vec![Committed::Fork(marker).to_entry()?];
        let fork = Fork { entries, extra, ..Fork::new(self.0.key.clone(), at, key.clone()) };
        self.manager().store().fork(fork).await?;
        let session = Self::handle(&self.0.agent, key, false);
        *session.local() = self.local().clone();
        Ok(session)
    }

    /// Closes this handle and its clones. The session stays in the store, to be resumed.
    ///
    /// A running turn goes on. This waits for a cancelled one to give back its lease, so call it
    /// before the process exits.
    pub async fn close(&self) {
        self.0.closed.store(true, Ordering::SeqCst);
        lease::settled(&self.0.key).await;
        *lock(&self.0.log) = None;
    }

    /// The session's own options. A model of another provider would only fail, so it gives way.
    pub(crate) fn options_of(&self, log: &Log) -> QueryOptions {
        let Settings { provider, options, .. } = &log.settings;
        let ours = self.0.agent.0.provider.describe(None).name;
        let model = options.model.clone().filter(|_| provider.as_ref().is_none_or(|p| *p == ours));
        QueryOptions { model, context_truncator: self.local().truncator.clone(), ..options.clone() }
    }

    fn with_model(&self, options: QueryOptions) -> QueryOptions {
        let agent = &self.0.agent.0;
        let model = options.model.or_else(|| agent.settings.options.model.clone());
        QueryOptions { model: model.or_else(|| agent.provider.describe(None).model), ..options }
    }

    fn settings(&self, options: QueryOptions, instructions: Option<Arc<str>>) -> Settings {
        Settings {
            changed_at: SystemTime::now(),
            instructions,
            provider: Some(self.0.agent.0.provider.describe(None).name),
            options: QueryOptions { context_truncator: None, ..self.with_model(options) },
        }
    }

    fn check_options(&self, options: &QueryOptions) -> Result<()> {
        let agent = &self.0.agent.0;
        options.check()?;
        agent.tools.allowed_by(&options.clone().over(&agent.settings.options)).map(drop)
    }

    fn manager(&self) -> &SessionManager {
        &self.0.agent.0.settings.sessions
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Session").field(&self.id()).finish()
    }
}

pub(crate) fn check_id(of: &str, id: &str) -> Result<()> {
    match id.len() {
        1..=MAX_ID_BYTES => Ok(()),
        len => Err(Error::config(format!("the {of} id has {len} bytes; give one of 1 to 512"))),
    }
}

pub(crate) fn history_is_the_sessions() -> Error {
    Error::config("a session has its own history; `history` can only be given when it is created")
}
