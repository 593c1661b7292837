//! The agent: a provider, instructions and tools, fixed and shareable.

pub(crate) mod builder;
pub(crate) mod session;
pub(crate) mod sub_agent;
#[cfg(feature = "detached")]
mod tend;
#[cfg(feature = "detached")]
pub(crate) mod worker;
pub(crate) mod workspace;

use std::{sync::Arc, time::Duration, time::SystemTime};

use self::{builder::AgentBuilder, session::Session};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, options::QueryOptions, query::Query,
};
use crate::persist::{
    export::parse_export, manager::check_id, record::PendingTurn, retention, side,
    stored_session::StoredSession,
};
use crate::storage::{ListedSession, SessionKey, work::Search};
use crate::turn::{config::AgentConfig, start::Input, start::Launch, stream::EventStream};
use crate::util::ids;

/// Part of a stored session's key, so it can never change.
const DEFAULT_SESSION_ID: &str = "default";

/// How many keys an operator's call reads from the store at a time.
const PAGE: usize = 256;

/// A provider, instructions and tools. It never changes, and clones are cheap and share it.
///
/// [`stream`](Self::stream) runs a turn that leaves nothing behind. A [`Session`](crate::Session)
/// keeps the conversation.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::Agent;
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let provider = ScriptedProvider::new([ScriptedReply::text("Rayleigh scattering.")]);
/// let agent = Agent::builder().provider(provider).instructions("Be brief.").build()?;
/// assert_eq!(agent.stream("Why is the sky blue?").finish().await?.text, "Rayleigh scattering.");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Agent {
    config: Arc<AgentConfig>,
    owner: Option<Arc<Owner>>,
}

/// Whom a handle from `for_owner` acts for.
struct Owner {
    /// The outermost first.
    names: Vec<String>,
    /// The agent id in the keys of the owner's sessions.
    store_id: String,
}

impl Agent {
    /// Starts building an agent. It needs a [`provider`](AgentBuilder::provider).
    pub fn builder() -> AgentBuilder {
        AgentBuilder::with_fallback(|_| {
            Err(Error::config(
                "the agent has no provider; call `.provider(...)`, or use the `agentkit` crate's \
                 `Agent`, which loads one from the environment",
            ))
        })
    }

    /// The id, which is part of each session's key in the store.
    pub fn id(&self) -> &str {
        &self.config.settings.id
    }

    /// The name in spans and ledgers, and as a tool. By default the id.
    pub fn name(&self) -> &str {
        self.config.name()
    }

    /// Runs one stateless turn: asks the model, runs its calls and sends their results back, until
    /// it gives a final reply. Errors, those of the query too, arrive through the stream.
    pub fn stream(&self, query: impl Into<Query>) -> EventStream {
        EventStream::new(self.launch(None, Input::New(query.into())))
    }

    /// This agent, as seen by one owner, such as a user or a tenant. Its sessions are kept apart from
    /// those of every other owner and of the agent itself: the same id names a different session, and
    /// no listing, fork, follower or deletion crosses over. It is as cheap as a clone.
    ///
    /// Its turns have the tag `owner`, which no option overrides, so tools, traces and a
    /// [shared budget](crate::SharedBudget::per_tag) know whose they are. An owner's agent can have
    /// owners in turn, such as a tenant's users; the tag stays the first one.
    ///
    /// If `owner` is empty, or too long to fit a key of 512 bytes with the agent's id, every use of
    /// a session fails with `Config`.
    #[must_use]
    pub fn for_owner(&self, owner: &str) -> Agent {
        let id = self.store_id();
        let owner = Owner {
            names: [self.owners(), &[owner.to_owned()]].concat(),
            // The length keeps every pair of an id and an owner apart from every other.
            store_id: format!("agentkit:owner:{}:{id}:{owner}", id.len()),
        };
        Self { config: self.config.clone(), owner: Some(Arc::new(owner)) }
    }

    /// Creates a session with a new id. It keeps `options`, and a snapshot of the workspace's files.
    ///
    /// # Errors
    /// `Config` or `InvalidRequest` for bad options or unreadable workspace files; `Store`.
    pub async fn create_session(&self, options: QueryOptions) -> Result<Session> {
        let session = Session::handle(self, self.key(&ids::ulid())?);
        // The caller's task often goes on to hold a stream, and would keep this future's space.
        Box::pin(session.create(options)).await?;
        Ok(session)
    }

    /// Resumes the session with this id, or creates it with `options` if there is none.
    /// An id is any text of 1 to 512 bytes.
    ///
    /// # Errors
    /// As [`create_session`](Self::create_session) and [`resume_session`](Self::resume_session),
    /// less `SessionNotFound`.
    pub async fn open_session(&self, id: &str, options: QueryOptions) -> Result<Session> {
        let session = Session::handle(self, self.key(id)?);
        Box::pin(session.load_or_create(options)).await?;
        Ok(session)
    }

    /// Resumes a stored session, with its history and options.
    ///
    /// # Errors
    /// `SessionNotFound`; `Store` if the store fails or the session is damaged; `Unsupported` if a
    /// later release wrote something that this one must understand and does not.
    pub async fn resume_session(&self, id: &str) -> Result<Session> {
        let session = Session::handle(self, self.key(id)?);
        Box::pin(session.stored.load()).await?;
        Ok(session)
    }

    /// The session whose id is `default`. It is loaded or created when it is first used.
    pub fn default_session(&self) -> Session {
        Session::lazy(self, SessionKey::new(self.store_id(), DEFAULT_SESSION_ID))
    }

    /// Lists up to `limit` sessions, the most recently changed first. For the next page, pass the
    /// last row as `after`.
    ///
    /// # Errors
    /// `Store`; `Unsupported` if the store cannot list.
    pub async fn list_sessions(
        &self,
        after: Option<&ListedSession>,
        limit: usize,
    ) -> Result<Vec<ListedSession>> {
        self.check_owner()?;
        self.config.settings.sessions.store().list(self.store_id(), after, limit).await
    }

    /// A session's [metadata](Session::metadata) without loading its history, for a list of titles.
    /// It does not check that the session exists, so it can be that of one which release 0.1.0 deleted.
    ///
    /// # Errors
    /// `Store`.
    pub async fn session_metadata(
        &self,
        id: &str,
    ) -> Result<serde_json::Map<String, serde_json::Value>> {
        side::metadata(self.config.settings.sessions.store(), &self.key(id)?, None).await
    }

    /// Deletes a session and its metadata, if it exists. Its forks stay whole. A turn that is running
    /// on it fails with `Conflict`, or is cancelled if it is detached.
    ///
    /// # Errors
    /// `Store`.
    pub async fn delete_session(&self, id: &str) -> Result<()> {
        self.config.settings.sessions.delete(&self.key(id)?).await
    }

    /// Stores what [`Session::export`] wrote as a session of this agent, under `id` or else under
    /// the id that it had.
    ///
    /// # Errors
    /// `InvalidRequest` if the JSON is not a whole export; `Unsupported` if it needs a later
    /// release; `Conflict` if the id is taken; `Store`.
    pub async fn import_session(&self, json: &str, id: Option<&str>) -> Result<Session> {
        let (exported_id, write, metadata) =
            parse_export(json).map_err(|error| match error.kind() {
                ErrorKind::Store => Error::invalid_request(error.message()),
                _ => error,
            })?;
        let key = self.key(id.unwrap_or(&exported_id))?;
        self.config.settings.sessions.store().write(&key, write).await?;
        let session = Session::handle(self, key);
        session.stored.set_metadata(metadata).await.map(|()| session)
    }

    /// Sets up a worker, which answers the [inbox](Session::send) of each of this agent's sessions,
    /// whoever owns it, and finishes the turns that were interrupted.
    #[cfg(feature = "detached")]
    pub fn worker(&self) -> worker::Worker {
        worker::Worker::new(Self { config: self.config.clone(), owner: None })
    }

    /// Prepares the process for shutdown; see [`SessionManager::drain`](crate::SessionManager::drain).
    #[cfg(feature = "detached")]
    pub async fn drain(&self, grace: Duration) {
        self.config.settings.sessions.drain(grace).await;
    }

    /// Up to `limit` unfinished turns of this agent and of its owners, which is also the queue of
    /// approvals. For the next page, pass the last session as `after`.
    ///
    /// # Errors
    /// `Store`; `Unsupported` if the store cannot search.
    pub async fn unfinished_turns(
        &self,
        after: Option<&Session>,
        limit: usize,
    ) -> Result<Vec<(Session, PendingTurn)>> {
        let after = after.map(|session| SessionKey::clone(&session.stored.key));
        let (mut search, mut turns) =
            (Search { with_journal: true, after, ..self.search() }, Vec::new());
        while turns.len() < limit
            && let Some(keys) = self.next_page(&mut search).await?
        {
            for key in keys.into_iter().filter(|key| key.side_record().is_none()) {
                let session = self.session_of(&key);
                match session.pending().await {
                    Ok(turn) => turns.extend(turn.map(|turn| (session, turn))),
                    Err(error) if error.kind() == ErrorKind::SessionNotFound => {}
                    Err(error) => return Err(error),
                }
                if turns.len() == limit {
                    break;
                }
            }
        }
        Ok(turns)
    }

    /// Deletes the sessions of this agent and of its owners that have not changed for `age`, with their
    /// side records, and returns how many. One with an unfinished turn or an unread message stays, as
    /// does one that gets either meanwhile.
    ///
    /// # Errors
    /// `Store`; `Unsupported` if the store cannot search, or delete on a condition.
    pub async fn delete_idle_sessions(&self, age: Duration) -> Result<usize> {
        let before = SystemTime::now()
            .checked_sub(age)
            .unwrap_or(SystemTime::UNIX_EPOCH)
            .max(SystemTime::UNIX_EPOCH);
        let (old, mut deleted) = (Search { changed_before: Some(before), ..self.search() }, 0);
        // The second pass takes the side records that a killed deletion has left.
        for takes_sessions in [true, false] {
            let mut search = old.clone();
            while let Some(keys) = self.next_page(&mut search).await? {
                for key in keys.iter().filter(|key| key.side_record().is_none() == takes_sessions) {
                    let session = self.session_of(key).stored;
                    if takes_sessions {
                        deleted += usize::from(retention::delete_if_idle(&session, before).await?);
                    } else {
                        side::delete_orphans(session.manager.store(), &session.key).await?;
                    }
                }
            }
        }
        Ok(deleted)
    }

    /// Erases an owner: deletes its sessions and those of its own owners, with their side records.
    /// Running turns end as they do for [`delete_session`](Self::delete_session).
    ///
    /// # Errors
    /// `Config` unless this agent came from [`for_owner`](Self::for_owner); `Store`; `Unsupported` if
    /// the store cannot search.
    pub async fn delete_all_sessions(&self) -> Result<()> {
        if self.owner.is_none() {
            return Err(Error::config(
                "`delete_all_sessions` erases one owner; call `for_owner` first",
            ));
        }
        let mut search = self.search();
        while let Some(keys) = self.next_page(&mut search).await? {
            for key in keys {
                self.config.settings.sessions.delete(&self.session_of(&key).stored.key).await?;
            }
        }
        Ok(())
    }

    fn search(&self) -> Search {
        Search { owner: self.owners().first().cloned(), ..Search::new(self.id(), PAGE) }
    }

    /// The next keys that belong to this handle's owner, or `None` after the last.
    async fn next_page(&self, search: &mut Search) -> Result<Option<Vec<SessionKey>>> {
        self.check_owner()?;
        let mut keys = self.config.settings.sessions.store().find(search.clone()).await?;
        let Some(last) = keys.last() else { return Ok(None) };
        search.after = Some(last.clone());
        let owners: Vec<&str> = self.owners().iter().map(String::as_str).collect();
        keys.retain(|key| key.lineage().1.starts_with(&owners));
        Ok(Some(keys))
    }

    /// A handle on the session that a record of any owner belongs to.
    fn session_of(&self, record: &SessionKey) -> Session {
        let root = Self { config: self.config.clone(), owner: None };
        let agent =
            record.lineage().1.into_iter().fold(root, |agent, owner| agent.for_owner(owner));
        Session::handle(&agent, SessionKey::new(agent.store_id(), &record.session_id))
    }

    fn key(&self, session_id: &str) -> Result<SessionKey> {
        self.check_owner()?;
        check_id("session", session_id)?;
        Ok(SessionKey::new(self.store_id(), session_id))
    }

    fn launch(&self, session: Option<Arc<StoredSession>>, input: Input) -> Launch {
        Launch::new(self.config.clone(), self.owners().to_vec(), session, input)
    }

    fn owners(&self) -> &[String] {
        self.owner.as_ref().map_or(&[], |owner| &owner.names)
    }

    /// The agent id in the keys of this agent's sessions.
    fn store_id(&self) -> &str {
        self.owner.as_ref().map_or(self.id(), |owner| &owner.store_id)
    }

    fn check_owner(&self) -> Result<()> {
        if self.owners().iter().any(String::is_empty) {
            return Err(Error::config("the owner's name is empty; give `for_owner` the user's id"));
        }
        check_id("agent and owner's", self.store_id())
    }
}

debug_as!(Agent, |agent, f| {
    f.debug_struct("Agent")
        .field("id", &agent.id())
        .field("provider", &agent.config.provider.describe(None).name)
        .field("tools", &agent.config.tools.names())
        .finish_non_exhaustive()
});
