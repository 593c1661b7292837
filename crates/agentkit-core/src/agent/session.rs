//! The handle on a conversation that a store keeps.

#[cfg(feature = "detached")]
use std::time::Duration;
use std::{sync::Arc, time::SystemTime};

use serde_json::{Map, Value};

use super::Agent;
use crate::data::{
    error::Error, error::ErrorKind, error::Result, history::History, options::QueryOptions,
    query::Query, usage::ModelCall,
};
use crate::persist::{
    format::Committed, format::Header, format::Lane, format::Settings, log::Log,
    record::PendingTurn, record::SESSION_STATE_VERSION, record::SessionInfo, record::SessionState,
    record::SessionUsageSummary, record::TurnRecord, stored_session::StoredSession,
};
use crate::storage::{Edit, SessionKey};
use crate::turn::{
    compact::compact, resume::Resume, start::Input, start::Launch, start::history_is_the_sessions,
    stream::EventStream,
};
use crate::util::sync::lock;
#[cfg(feature = "detached")]
use crate::{
    data::message::Message, persist::live::control, persist::live::follower::Cursor,
    persist::live::follower::Follower,
};
#[cfg(feature = "detached")]
use crate::{data::summary::TurnSummary, persist::inbox::Inbox, persist::inbox::Mail};
#[cfg(all(feature = "detached", feature = "schemars"))]
use crate::{output::schema::Reader, turn::typed::Output};

/// A handle on a stored conversation. Clones are the same handle.
///
/// **A turn that succeeds commits its history and usage; one that fails or is cancelled commits
/// nothing.** The next request tells the model which of its calls with side effects ran. One turn runs at a time, across handles and processes.
///
/// # Errors
/// Every method that reads the store sees other handles' commits, and can fail with
/// `SessionClosed`, `SessionNotFound` once the session is deleted, `Store`, or `Unsupported` if a
/// later release wrote something that this one must understand.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, QueryOptions};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let provider = ScriptedProvider::new(["Hello, Ada.", "Ada."].map(ScriptedReply::text));
/// let agent = Agent::builder().provider(provider).build()?;
/// agent.open_session("chat-1", QueryOptions::new()).await?.stream("I am Ada.").finish().await?;
///
/// let session = agent.resume_session("chat-1").await?;
/// session.stream("Who am I?").finish().await?;
/// assert_eq!(session.history().await?.len(), 4);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Session {
    pub(super) agent: Agent,
    pub(super) stored: Arc<StoredSession>,
    /// The key of the turn that this handle's actions mean, if it names one.
    meant: Option<String>,
}

impl Session {
    pub(super) fn handle(agent: &Agent, key: SessionKey) -> Self {
        Self::of(agent, StoredSession::new(&agent.config.settings.sessions, key))
    }

    fn of(agent: &Agent, stored: StoredSession) -> Self {
        Self { agent: agent.clone(), stored: Arc::new(stored), meant: None }
    }

    /// A handle that creates its session when it is first used.
    pub(super) fn lazy(agent: &Agent, key: SessionKey) -> Self {
        let (mut stored, creator) =
            (StoredSession::new(&agent.config.settings.sessions, key), agent.clone());
        stored.first_header =
            Some(Box::new(move || Box::pin(new_header(creator.clone(), QueryOptions::new()))));
        Self::of(agent, stored)
    }

    pub(super) async fn create(&self, options: QueryOptions) -> Result<()> {
        lock(&self.stored.truncator).clone_from(&options.context_truncator);
        self.stored.create(new_header(self.agent.clone(), options).await?).await
    }

    pub(super) async fn load_or_create(&self, options: QueryOptions) -> Result<()> {
        self.agent.config.check_options(&options)?;
        lock(&self.stored.truncator).clone_from(&options.context_truncator);
        match self.stored.load().await {
            Err(error) if error.kind() == ErrorKind::SessionNotFound => {}
            loaded => return loaded,
        }
        match self.create(options).await {
            Err(error) if error.kind() == ErrorKind::Conflict => self.stored.load().await,
            created => created,
        }
    }

    /// The session's id.
    pub fn id(&self) -> &str {
        &self.stored.key.session_id
    }

    /// The names that were given to [`for_owner`](Agent::for_owner), the outermost first.
    pub fn owners(&self) -> &[String] {
        self.agent.owners()
    }

    /// Runs one turn after the history, and commits it before its last `MessageStop`.
    ///
    /// # Errors
    /// Through the stream, and before any model call: `TurnInProgress` if another turn is running,
    /// and `TurnPending` if one is unfinished. Later, `Conflict` if the session was taken over, and
    /// `CommitUnknown` if the store failed so that the commit's outcome cannot be told.
    pub fn stream(&self, query: impl Into<Query>) -> EventStream {
        EventStream::new(self.launch(Input::New(query.into())))
    }

    /// As [`stream`](Self::stream), for a message with a key as in [`send`](Self::send). The session
    /// takes each key once, by either way.
    ///
    /// # Errors
    /// As `stream`; `Conflict` if a committed turn has taken the key.
    #[cfg(feature = "detached")]
    pub fn stream_once(&self, key: impl Into<String>, query: impl Into<Query>) -> EventStream {
        let mut launch = self.launch(Input::New(query.into()));
        launch.mail = Some(key.into());
        EventStream::new(launch)
    }

    pub(super) fn launch(&self, input: Input) -> Launch {
        self.agent.launch(Some(self.stored.clone()), input)
    }

    /// Every committed message, a parent's included.
    pub async fn history(&self) -> Result<History> {
        self.stored.view(|log, _| Ok(log.history.clone())).await
    }

    /// The turns committed on this session, not those of its parent.
    pub async fn turns(&self) -> Result<Vec<TurnRecord>> {
        self.stored.view(|log, _| Ok(log.turns.clone())).await
    }

    /// The history and the options.
    pub async fn state(&self) -> Result<SessionState> {
        self.stored
            .view(|log, _| Ok(SessionState { options: self.options_of(log), ..log.state() }))
            .await
    }

    /// Ids, model, times and usage.
    pub async fn info(&self) -> Result<SessionInfo> {
        self.stored
            .view(|log, _| {
                Ok(SessionInfo {
                    session_id: self.id().to_owned(),
                    agent_id: self.agent.id().to_owned(),
                    parent_id: log.parent_id.clone(),
                    model: self.agent.config.model_for(&self.options_of(log)),
                    created_at: log.created_at,
                    updated_at: log.updated_at,
                    direct_usage: SessionUsageSummary::default().plus(&log.turns),
                    total_usage: log.base_usage().plus(&log.turns),
                })
            })
            .await
    }

    /// Replaces the session's options for later turns. A model that was named for it stays
    /// unless `options` name another.
    /// To change one option, start from those of [`state`](Self::state).
    ///
    /// # Errors
    /// `Config` for bad options, or ones with a history; `TurnInProgress`.
    pub async fn set_options(&self, options: QueryOptions) -> Result<()> {
        self.agent.config.check_options(&options)?;
        if !options.history.is_empty() {
            return Err(history_is_the_sessions());
        }
        self.change_settings(|log| {
            let model = options.model.clone().or(self.options_of(log).model);
            Settings {
                changed_at: SystemTime::now(),
                provider: Some(self.agent.config.provider.describe(None).name),
                options: QueryOptions { model, context_truncator: None, ..options.clone() },
                ..log.settings.clone()
            }
        })
        .await?;
        *lock(&self.stored.truncator) = options.context_truncator;
        Ok(())
    }

    /// Takes a new snapshot of the workspace's files, and of the agent's instructions if they are
    /// [pinned](crate::AgentBuilder::pin_instructions). If they differ, the next request misses the cache.
    ///
    /// # Errors
    /// `Config` if a workspace file cannot be read; `TurnInProgress`.
    pub async fn refresh_instructions(&self) -> Result<()> {
        let instructions = self.agent.config.read_instructions().await?;
        self.change_settings(|log| Settings {
            changed_at: SystemTime::now(),
            instructions: instructions.clone(),
            agent_bytes: Some(self.agent.config.own_bytes()),
            pinned: false,
            ..log.settings.clone()
        })
        .await
    }

    async fn change_settings(&self, settings: impl Fn(&Log) -> Settings) -> Result<()> {
        self.stored
            .change(|log, _| {
                let entry = Committed::Settings(Box::new(settings(log))).to_entry()?;
                Ok((Edit::Append(vec![entry]), Edit::Keep))
            })
            .await
    }

    /// A new session with a copy of the committed history, the options, the instructions and the
    /// metadata. This one's total usage becomes its base.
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
                self.stored.key,
                log.next_turn_id() - 1
            ))),
        })
        .await
    }

    async fn fork_after(&self, entries: impl Fn(&Log) -> Result<u64>) -> Result<Session> {
        Ok(Self::of(&self.agent, self.stored.fork(entries).await?))
    }

    /// Drops the turns after `turn_id` from the history, or for 0 all of them, as "edit" and
    /// "regenerate" need. The dropped turns stay in [`turns`](Self::turns), with their usage and
    /// their text, and their numbers are not used again. What their tools did is not undone, and the
    /// next request tells the model of it.
    ///
    /// # Errors
    /// `InvalidRequest` if there is no such turn, or the history was rewritten after it;
    /// `TurnInProgress`; `TurnPending`.
    pub async fn rewind(&self, turn_id: u64) -> Result<()> {
        self.stored.rewind(turn_id).await?;
        #[cfg(feature = "detached")]
        self.stored.manager.detached.forget_ended(&self.stored.key);
        Ok(())
    }

    /// Replaces the whole conversation so far, in what the model sees, with a summary that is written now
    /// by the agent's [`Compaction`](crate::Compaction). The history stays whole.
    ///
    /// It returns the model calls that this took, which are none if there was nothing new to
    /// summarise. They reach telemetry as a turn with the number 0, and count in the session's total usage.
    /// A turn that begins meanwhile does not wait. The summary is stored once that has ended.
    ///
    /// # Errors
    /// The model's; `TurnPending`; `Conflict` if the session was rewound meanwhile; `TurnInProgress`
    /// if a turn is running, or one that began meanwhile takes another ten minutes.
    pub async fn compact(&self) -> Result<Vec<ModelCall>> {
        Box::pin(compact(self.launch(Input::Resume(Resume::new())), &self.stored)).await
    }

    /// The values that [`set_metadata`](Self::set_metadata) stored.
    pub async fn metadata(&self) -> Result<Map<String, Value>> {
        self.stored.metadata().await
    }

    /// Stores a value of your own with the session, such as its title, or for `null` removes it. It
    /// can be set while a turn runs, is never sent to a model, and does not move the session in a listing.
    ///
    /// # Errors
    /// `LimitExceeded` if the session's metadata would be over 64 KiB.
    pub async fn set_metadata(&self, key: &str, value: impl Into<Value>) -> Result<()> {
        self.stored.set_metadata(Map::from_iter([(key.to_owned(), value.into())])).await
    }

    /// The whole session as JSON, its metadata and a pending turn included, for
    /// [`Agent::import_session`](crate::Agent::import_session).
    pub async fn export(&self) -> Result<String> {
        self.stored.export().await
    }

    /// The unfinished turn, if there is one.
    pub async fn pending(&self) -> Result<Option<PendingTurn>> {
        self.stored.pending().await
    }

    /// Goes on with the pending turn, from any process. Finished results are reused. A call that
    /// started and did not finish runs again only if it is read-only or idempotent; otherwise the
    /// model is told that its outcome is unknown. The stream has the events from here on.
    ///
    /// # Errors
    /// As [`stream`](Self::stream); `InvalidRequest` if no turn is pending, or if a decision or
    /// result names a question that is not open. The turn then stays as it was.
    pub fn resume_turn(&self, mut resume: Resume) -> EventStream {
        resume.meant.clone_from(&self.meant);
        EventStream::new(self.launch(Input::Resume(resume)))
    }

    /// Commits what the pending turn has finished, with the stop reason `interrupted`. Each call
    /// without a result gets an error result that says whether it had started. Nothing runs.
    ///
    /// # Errors
    /// `TurnInProgress`; `InvalidRequest` if no turn is pending; `Conflict`; `CommitUnknown`.
    pub async fn keep_pending(&self) -> Result<()> {
        self.report_killed_run().await;
        self.stored.keep_pending(self.meant.as_deref()).await
    }

    /// Forgets the pending turn, if there is one. What its tools did is not undone, and the next
    /// request tells the model of it.
    ///
    /// # Errors
    /// `TurnInProgress`.
    pub async fn discard_pending(&self) -> Result<()> {
        // The turn's messages would otherwise be unread again. One that is damaged can still go.
        #[cfg(feature = "detached")]
        if let Ok(Some(PendingTurn { keys, leased_for: None, .. })) = self.pending().await
            && !keys.is_empty()
        {
            Inbox::read(&self.stored).await?.withdraw(&self.stored, keys).await?;
        }
        self.report_killed_run().await;
        self.stored.discard_pending(self.meant.as_deref()).await
    }

    async fn report_killed_run(&self) {
        Box::pin(self.launch(Input::Resume(Resume::new())).report_killed_run()).await;
    }

    /// Stores a message in the session's inbox, and returns once it is durable. A key that the
    /// session knows does nothing, even after its answer.
    ///
    /// A running turn takes the message at its next step, and a suspended one when it goes on.
    /// Otherwise a [worker](Agent::worker) starts a turn for it.
    ///
    /// # Errors
    /// `InvalidRequest` for a bad key, time or message; `LimitExceeded` if 1,024 messages already wait;
    /// `SessionNotFound` if the session has just been deleted, so open it and send again.
    #[cfg(feature = "detached")]
    pub async fn send(&self, mail: Mail) -> Result<()> {
        Inbox::send(&self.stored, mail).await
    }

    /// The messages that no turn has taken yet, timers included, in the order of their times.
    #[cfg(feature = "detached")]
    pub async fn unread(&self) -> Result<Vec<Mail>> {
        let mut mail = Inbox::read(&self.stored).await?.mail;
        let taken = self.pending().await?.map(|turn| turn.keys).unwrap_or_default();
        mail.retain(|mail| !taken.contains(&mail.key));
        Ok(mail)
    }

    /// Withdraws a timer, and returns false if there is none or its time has come. Its key stays known.
    #[cfg(feature = "detached")]
    pub async fn withdraw(&self, key: &str) -> Result<bool> {
        let inbox = Inbox::read(&self.stored).await?;
        let timer = inbox.mail.iter().find(|mail| mail.key == key && !mail.is_due());
        inbox.withdraw(&self.stored, Vec::from_iter(timer.map(|mail| mail.key.clone()))).await?;
        Ok(timer.is_some())
    }

    /// The turn that answered the message with this key. It waits up to `limit` for one.
    ///
    /// # Errors
    /// `Timeout` if there is no answer yet; `InvalidRequest` if no such message was sent; `Cancelled`
    /// if it was withdrawn, or its turn was stopped or discarded; the turn's error if it failed for
    /// good; else as [`finish`](EventStream::finish).
    #[cfg(feature = "detached")]
    pub async fn answer(&self, key: &str, limit: Duration) -> Result<TurnSummary> {
        Inbox::answer(&self.stored, key, limit).await
    }

    /// The value of the [answer](Self::answer) to a message that asked for a [`T`](Mail::output).
    ///
    /// # Errors
    /// As [`answer`](Self::answer); `InvalidOutput` if the answer is no `T`.
    #[cfg(all(feature = "detached", feature = "schemars"))]
    pub async fn output<T>(&self, key: &str, limit: Duration) -> Result<Output<T>>
    where
        T: serde::de::DeserializeOwned + schemars::JsonSchema + 'static,
    {
        Output::read(self.answer(key, limit).await?, &Reader::of()?)
    }

    /// Follows the [detached](crate::EventStream::detach) turn from its start, or from right after
    /// the event that came with `after`. No event is missed or repeated, on any replica.
    ///
    /// It is `None` if there is nothing to follow. A turn's events are kept for a minute after its end.
    /// Each resume of a turn has events and cursors of its own.
    #[cfg(feature = "detached")]
    pub async fn follow(&self, after: Option<Cursor>) -> Result<Option<Follower>> {
        Follower::find(&self.stored, after).await
    }

    /// Adds a user message to the detached turn, as [`TurnHandle::steer`](crate::TurnHandle::steer)
    /// does, and returns once it is in the [inbox](Self::send). Followers get `Input` when the turn
    /// takes it. They get `Unsent` if the turn ends first, and no worker runs in its process.
    ///
    /// # Errors
    /// `InvalidRequest` if no detached turn is running, or it ended first; else as [`send`](Self::send).
    #[cfg(feature = "detached")]
    pub async fn steer(&self, message: impl Into<Message>) -> Result<()> {
        control::steer(&self.stored, self.meant.as_deref(), message.into()).await
    }

    /// Ends the detached turn and keeps what it has done: its prompt, its finished steps and the text
    /// so far are committed with the stop reason `cancelled`. A call that is running is dropped, and
    /// gets an error result. It returns once the session is free for the next prompt. A turn that has
    /// crashed or failed is [kept](Self::keep_pending).
    ///
    /// # Errors
    /// `InvalidRequest` if no detached turn is running; `Timeout` if it has not ended in a minute.
    #[cfg(feature = "detached")]
    pub async fn cancel_turn(&self) -> Result<()> {
        let keep = |key: String| async move { self.for_turn(key).keep_pending().await };
        control::cancel_turn(&self.stored, self.meant.as_deref(), keep).await
    }

    /// A clone that acts only on the turn with this [key](crate::PendingTurn::key). Its `resume_turn`,
    /// `keep_pending`, `discard_pending`, `steer` and `cancel_turn` fail with `Conflict` if the
    /// unfinished turn is another one, so a page that is out of date cannot harm a newer turn.
    #[must_use]
    pub fn for_turn(&self, key: impl Into<String>) -> Session {
        Self { meant: Some(key.into()), ..self.clone() }
    }

    /// Closes this handle and its clones. The session stays in the store, to be resumed.
    ///
    /// A running turn goes on. This waits for a cancelled one to give back its lease, so call it
    /// before the process exits.
    pub async fn close(&self) {
        self.stored.close().await;
    }

    fn options_of(&self, log: &Log) -> QueryOptions {
        self.stored.options(&log.settings, &self.agent.config.provider.describe(None).name)
    }
}

async fn new_header(agent: Agent, mut options: QueryOptions) -> Result<Header> {
    agent.check_owner()?;
    agent.config.check_options(&options)?;
    let history = std::mem::take(&mut options.history);
    let settings = Settings {
        instructions: agent.config.read_instructions().await?,
        changed_at: SystemTime::now(),
        agent_bytes: Some(agent.config.own_bytes()),
        pinned: false,
        provider: Some(agent.config.provider.describe(None).name),
        options: QueryOptions { context_truncator: None, ..options },
    };
    Ok(Header {
        state_version: SESSION_STATE_VERSION,
        created_at: settings.changed_at,
        parent_id: None,
        base_usage: SessionUsageSummary::default(),
        history,
        settings,
    })
}

debug_as!(Session, |session, f| f.debug_tuple("Session").field(&session.id()).finish());
