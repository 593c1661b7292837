//! The trait that a session store implements, and what passes through it.

pub(crate) mod forward;
pub(crate) mod memory;
pub(crate) mod work;

use std::{fmt, sync::Arc, sync::LazyLock, time::SystemTime};

use async_trait::async_trait;

use self::work::{Claim, Due, Search};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::util::ids;

/// The purposes for which a session can have a side record.
pub(crate) const SIDE_RECORDS: [&str; 3] = ["events", "inbox", "metadata"];

/// Keeps sessions. The `testing` feature has a conformance suite for implementations.
///
/// A future of any method may be dropped; a write must then happen whole or not at all.
///
/// ```
/// use agentkit_core::store::{Edit, Entry, Expect, MemoryStore, SessionKey, SessionStore, Write};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let (store, key) = (MemoryStore::new(), SessionKey::new("agent", "session"));
/// let append = |expect| Write::new(expect).log(Edit::Append(vec![Entry::new("note", 1, false, vec![])]));
/// let first = store.write(&key, append(Expect::Absent)).await?;
/// store.write(&key, append(Expect::At(first))).await?;
///
/// // A writer that has not seen the second write is refused, and a reader gets only what is new.
/// assert!(store.write(&key, append(Expect::At(first))).await.is_err());
/// assert_eq!(store.read(&key, Some(first)).await?.log.len(), 1);
/// # Ok(()) }
/// ```
#[async_trait]
#[allow(unused_variables)]
pub trait SessionStore: Send + Sync + 'static {
    /// Applies `write` to both lanes atomically, and returns once it is durable.
    /// [`Write::next_revision`] checks the expectation and gives the revision to keep and return.
    ///
    /// # Errors
    /// `Conflict` if the expectation fails; nothing is written. `Store` if the store fails, after
    /// which callers read again to learn whether the write happened.
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision>;

    /// Reads the log entries added after `since`, and the journal, at one moment.
    /// [`Revision::log_start`] tells where to begin.
    ///
    /// # Errors
    /// `SessionNotFound`; `Store` if the store fails or an entry is damaged.
    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot>;

    /// As [`read`](Self::read), but without the journal's first `skip` entries, which the caller has.
    /// Implement it so that a look at a long unfinished turn costs only what is new.
    ///
    /// # Errors
    /// As [`read`](Self::read).
    async fn read_tail(
        &self,
        key: &SessionKey,
        since: Option<Revision>,
        skip: usize,
    ) -> Result<Snapshot> {
        let mut snapshot = self.read(key, since).await?;
        snapshot.journal.drain(..skip.min(snapshot.journal.len()));
        Ok(snapshot)
    }

    /// Removes the session. Removing one that does not exist succeeds.
    ///
    /// # Errors
    /// `Store` if the store fails.
    async fn delete(&self, key: &SessionKey) -> Result<()>;

    /// Removes the session if it is at exactly this revision.
    ///
    /// # Errors
    /// `Conflict` if it has changed or is gone; `Unsupported` unless the store implements it; `Store`
    /// if the store fails.
    async fn delete_at(&self, key: &SessionKey, revision: Revision) -> Result<()> {
        let message = "this session store cannot delete on a condition; that needs its `delete_at`";
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// Creates `to` with a copy of the first `entries` log entries of `from`, followed by `extra`,
    /// and an empty journal. The copy outlives `from`.
    ///
    /// # Errors
    /// `Conflict` if `to` exists, or if `from` is no longer in the epoch of `at` or has too few
    /// entries; else as [`read`](Self::read) and [`write`](Self::write).
    async fn fork(&self, fork: Fork) -> Result<Revision> {
        let Snapshot { revision, mut log, .. } = self.read(&fork.from, None).await?;
        fork.check(revision)?;
        log.truncate(usize::try_from(fork.entries).unwrap_or(usize::MAX));
        log.extend(fork.extra);
        self.write(&fork.to, Write::new(Expect::Absent).log(Edit::Append(log))).await
    }

    /// Lists at most `limit` sessions of an agent that come after `after`, in descending order of
    /// the time at which their log last changed, and then of their id's bytes.
    ///
    /// # Errors
    /// `Unsupported` unless the store implements it; `Store` if the store fails.
    async fn list(
        &self,
        agent_id: &str,
        after: Option<&ListedSession>,
        limit: usize,
    ) -> Result<Vec<ListedSession>> {
        Err(Error::new(ErrorKind::Unsupported, "this session store cannot list sessions"))
    }

    /// Takes the records that have been [due](Write::due) for longest, and moves their time to
    /// `claim.until` without changing their revisions. No two callers get the same record, and neither
    /// waits for the other. Its cost must not depend on the records that are not due.
    ///
    /// # Errors
    /// `Unsupported` unless the store implements it; `Store` if the store fails.
    async fn claim_due(&self, claim: Claim) -> Result<Vec<SessionKey>> {
        let message = "this session store cannot find due work; a worker needs its `claim_due`";
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// Finds records across owners, in ascending order of their keys' bytes.
    ///
    /// # Errors
    /// `Unsupported` unless the store implements it; `Store` if the store fails.
    async fn find(&self, search: Search) -> Result<Vec<SessionKey>> {
        let message = "this session store cannot search across owners; that needs its `find`";
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

/// Names a session. Either id is any text, NUL included, of 1 to 512 bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct SessionKey {
    /// The id of the agent that owns the session.
    pub agent_id: String,
    /// The session's id, unique for that agent.
    pub session_id: String,
}

impl SessionKey {
    /// A key from its parts.
    pub fn new(agent_id: impl Into<String>, session_id: impl Into<String>) -> Self {
        Self { agent_id: agent_id.into(), session_id: session_id.into() }
    }

    /// The id that the agent was built with, whichever owner or side record the key belongs to.
    pub fn root_agent(&self) -> &str {
        self.lineage().0
    }

    /// The first name that was given to `for_owner`, or "" if there is none.
    pub fn owner(&self) -> &str {
        self.lineage().1.first().copied().unwrap_or_default()
    }

    /// The root agent and the owners, the outermost first.
    pub(crate) fn lineage(&self) -> (&str, Vec<&str>) {
        let (mut agent, mut owners) =
            (self.side_record().map_or(&*self.agent_id, |(_, of)| of), Vec::new());
        while let Some((length, rest)) =
            agent.strip_prefix("agentkit:owner:").and_then(|id| id.split_once(':'))
            && let Some((outer, owner)) =
                length.parse().ok().and_then(|at| rest.split_at_checked(at))
            && let Some(owner) = owner.strip_prefix(':')
        {
            agent = outer;
            owners.insert(0, owner);
        }
        (agent, owners)
    }

    /// The purpose of a session's side record, and the agent id in that session's key.
    pub(crate) fn side_record(&self) -> Option<(&str, &str)> {
        let (purpose, of) = self.agent_id.strip_prefix("agentkit:")?.split_once(':')?;
        SIDE_RECORDS.contains(&purpose).then_some((purpose, of))
    }

    /// The error that a store returns when it has no such session.
    pub fn not_found(&self) -> Error {
        Error::new(ErrorKind::SessionNotFound, format!("there is no {self}"))
    }
}

impl fmt::Display for SessionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "session {:?} of agent {:?}", self.session_id, self.agent_id)
    }
}

/// A state of a session. All three numbers fit an `i64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Revision {
    /// Random, and renewed by creation and by replacing the log, so that neither can fool a stale
    /// writer or reader.
    pub epoch: u64,
    /// Counts the writes.
    pub sequence: u64,
    /// The number of entries in the log.
    pub log_len: u64,
}

impl Revision {
    /// A revision from the numbers that a store kept.
    pub fn new(epoch: u64, sequence: u64, log_len: u64) -> Self {
        Self { epoch, sequence, log_len }
    }

    fn first(log_len: u64) -> Self {
        Self::new(ids::random() >> 1, 1, log_len)
    }

    /// The position of the first log entry that a reader who has seen `since` still lacks.
    pub fn log_start(&self, since: Option<Revision>) -> u64 {
        let current = |since: &Revision| since.epoch == self.epoch && since.log_len <= self.log_len;
        since.filter(current).map_or(0, |since| since.log_len)
    }
}

/// One item of a log or journal. A store returns all four parts unchanged.
#[derive(Clone)]
pub struct Entry {
    kind: String,
    version: u32,
    required: bool,
    data: Data,
}

type Deferred = LazyLock<Vec<u8>, Box<dyn FnOnce() -> Vec<u8> + Send>>;

#[derive(Clone)]
enum Data {
    Bytes(Arc<Vec<u8>>),
    Deferred(Arc<Deferred>),
}

impl Entry {
    /// An entry from its parts.
    pub fn new(kind: impl Into<String>, version: u32, required: bool, data: Vec<u8>) -> Self {
        Self { kind: kind.into(), version, required, data: Data::Bytes(Arc::new(data)) }
    }

    /// A required entry that is written out when it is first read. Until then a store in memory
    /// shares a turn's messages with the session's handle, and holds no second copy. Without this, the
    /// benchmark `loop` costs a fifth more, and a turn with 100 KB results 4 to 11 times as much.
    pub(crate) fn deferred(
        kind: &str,
        version: u32,
        write: impl FnOnce() -> Vec<u8> + Send + 'static,
    ) -> Self {
        let data = Data::Deferred(Arc::new(LazyLock::new(Box::new(write))));
        Self { kind: kind.into(), version, required: true, data }
    }

    /// What the entry describes, such as `turn`.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// The version of that kind's layout.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Whether a reader that does not know the kind and version must refuse the session.
    pub fn is_required(&self) -> bool {
        self.required
    }

    /// The content. Core writes JSON, but a store must keep any bytes.
    pub fn data(&self) -> &[u8] {
        match &self.data {
            Data::Bytes(bytes) => bytes,
            Data::Deferred(bytes) => bytes,
        }
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        (self.kind(), self.version, self.required, self.data())
            == (other.kind(), other.version, other.required, other.data())
    }
}

impl Eq for Entry {}

debug_as!(Entry, |entry, f| write!(
    f,
    "Entry({} v{}, {} bytes)",
    entry.kind,
    entry.version,
    entry.data().len()
));

/// The state in which a write may happen. The set is closed, since every store must handle all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expect {
    /// The session does not exist.
    Absent,
    /// The session is at exactly this revision.
    At(Revision),
    /// Any; a session that does not exist is created.
    Any,
}

/// A change to one lane. The set is closed, since every store must handle all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    /// Leave the lane as it is.
    Keep,
    /// Add entries at its end.
    Append(Vec<Entry>),
    /// Put these entries in place of all that it has.
    Replace(Vec<Entry>),
}

/// A conditional change to both lanes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Write {
    /// The state in which it may happen.
    pub expect: Expect,
    /// The change to the log.
    pub log: Edit,
    /// The change to the journal.
    pub journal: Edit,
    /// The change to when the record is due. A store without `claim_due` ignores it.
    pub due: Due,
}

impl Write {
    /// A write that changes neither lane, but still moves the revision.
    pub fn new(expect: Expect) -> Self {
        Self { expect, log: Edit::Keep, journal: Edit::Keep, due: Due::Keep }
    }

    /// Sets the change to the log.
    pub fn log(self, log: Edit) -> Self {
        Self { log, ..self }
    }

    /// Sets the change to the journal.
    pub fn journal(self, journal: Edit) -> Self {
        Self { journal, ..self }
    }

    /// Sets the change to when the record is due.
    pub fn due(self, due: Due) -> Self {
        Self { due, ..self }
    }

    /// The revision after this write, given the session's `current` one, or `None` if it does not
    /// exist. A store calls this inside its transaction.
    ///
    /// # Errors
    /// `Conflict` if the expectation fails.
    pub fn next_revision(&self, key: &SessionKey, current: Option<Revision>) -> Result<Revision> {
        let fault = match (self.expect, current) {
            (Expect::Absent, Some(_)) => Some("already exists"),
            (Expect::At(_), None) => Some("was deleted"),
            (Expect::At(expected), Some(current)) if expected != current => {
                Some("was changed by another writer")
            }
            _ => None,
        };
        if let Some(fault) = fault {
            return Err(Error::new(ErrorKind::Conflict, format!("{key} {fault}")));
        }
        let added = match &self.log {
            Edit::Keep => 0,
            Edit::Append(entries) | Edit::Replace(entries) => entries.len() as u64,
        };
        Ok(match current.filter(|_| !matches!(self.log, Edit::Replace(_))) {
            None => Revision::first(added),
            Some(at) => Revision::new(
                at.epoch,
                at.sequence.wrapping_add(1),
                at.log_len.saturating_add(added),
            ),
        })
    }
}

/// What [`SessionStore::fork`] copies.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fork {
    /// The parent.
    pub from: SessionKey,
    /// A revision of the parent that the caller has read.
    pub at: Revision,
    /// How many of the parent's log entries to copy.
    pub entries: u64,
    /// The new session.
    pub to: SessionKey,
    /// Entries to follow the copy.
    pub extra: Vec<Entry>,
}

impl Fork {
    /// A fork of the whole log as it was `at` that revision, with no extra entries.
    pub fn new(from: SessionKey, at: Revision, to: SessionKey) -> Self {
        Self { from, at, entries: at.log_len, to, extra: Vec::new() }
    }

    /// Checks the parent's `current` revision, and gives the new session's first one.
    ///
    /// # Errors
    /// `Conflict` if the parent's log was replaced, or has too few entries.
    pub fn check(&self, current: Revision) -> Result<Revision> {
        if current.epoch != self.at.epoch || current.log_len < self.entries {
            let message = format!("{} was rewritten while it was being forked", self.from);
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(Revision::first(self.entries.saturating_add(self.extra.len() as u64)))
    }
}

/// A session at one revision.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The revision.
    pub revision: Revision,
    /// The end of the log: its last entry is the session's last.
    pub log: Vec<Entry>,
    /// The whole journal, or its end after [`read_tail`](SessionStore::read_tail).
    pub journal: Vec<Entry>,
}

impl Snapshot {
    /// A snapshot from its parts.
    pub fn new(revision: Revision, log: Vec<Entry>, journal: Vec<Entry>) -> Self {
        Self { revision, log, journal }
    }

    /// Whether `log` is the whole log, as after a read with no revision or one of an older epoch.
    pub fn is_complete(&self) -> bool {
        self.log.len() as u64 == self.revision.log_len
    }
}

/// A row of a listing. Pass a page's last row as `after` to get the next page.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct ListedSession {
    /// The session's id.
    pub session_id: String,
    /// When its log last changed, by the store's clock.
    #[serde(with = "crate::util::clock")]
    pub updated_at: SystemTime,
}

impl ListedSession {
    /// A row from its parts.
    pub fn new(session_id: impl Into<String>, updated_at: SystemTime) -> Self {
        Self { session_id: session_id.into(), updated_at }
    }
}
