//! A session's inbox: the messages that were accepted for it, in a side record.
//!
//! A sender appends without a condition, so it never loses a race. A message counts as read once a
//! stored turn names its key. Taking one is therefore as atomic as the turn, and removing it from the
//! inbox is only housekeeping.

use std::{collections::HashSet, sync::Arc, time::Duration, time::SystemTime};

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};

use super::{
    format::Lane, format::kinds, format::to_entries, manager::MAX_ID_BYTES, record::TurnRecord,
    record::TurnStatus, retention, side, stored_session::StoredSession,
};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, message::Message, summary::TurnSummary,
};
#[cfg(feature = "json-schema")]
use crate::output::schema::OutputSchema;
use crate::provider::OutputFormat;
use crate::storage::{Edit, Expect, Revision, SessionKey, SessionStore, Write, work::Due};
use crate::util::{clock::LONGEST_WAIT, sync::lock};

/// The most unread messages of a session, and the most withdrawn keys that it remembers.
const MAX_MESSAGES: usize = 1024;
/// How often a sender starts over because the inbox was rewritten, or the session is being deleted.
const MAX_RACES: usize = 100;
/// The pause between two looks for an answer. It doubles up to the longest.
const FIRST_POLL: Duration = Duration::from_millis(10);
const LONGEST_POLL: Duration = Duration::from_millis(500);

/// A message for a session's inbox; see [`Session::send`](crate::Session::send).
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[must_use]
pub struct Mail {
    /// The sender's name for it, such as a webhook's id. A session takes each key once.
    pub key: String,
    /// The user message.
    pub message: Message,
    /// When it is to be read.
    #[serde(with = "crate::util::clock")]
    pub at: SystemTime,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) output: Option<Arc<OutputFormat>>,
    /// Whether it is meant for the turn that was running, which then goes on to answer it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_steering: bool,
    /// Why it cannot be sent.
    #[serde(skip)]
    fault: Option<Error>,
}

impl Mail {
    /// A message to be read at once. A key is any text of 1 to 512 bytes.
    pub fn new(key: impl Into<String>, message: impl Into<Message>) -> Self {
        Self {
            key: key.into(),
            message: message.into(),
            at: SystemTime::now(),
            output: None,
            is_steering: false,
            fault: None,
        }
    }

    /// Makes it a timer, for a time up to ten years ahead.
    pub fn at(self, at: SystemTime) -> Self {
        Self { at, ..self }
    }

    /// Makes it a timer that runs for this long.
    pub fn after(self, delay: Duration) -> Self {
        self.at(SystemTime::now() + delay.min(2 * LONGEST_WAIT))
    }

    /// Asks for a [typed](crate::EventStream::output) answer, in a turn of its own.
    #[cfg(feature = "schemars")]
    pub fn output<T: schemars::JsonSchema + 'static>(self) -> Self {
        match crate::output::schema::schema_of::<T>() {
            Ok(schema) => self.output_json(&schema),
            Err(fault) => Self { fault: Some(fault), ..self },
        }
    }

    /// Asks for an answer that fits a schema given at run time, in a turn of its own.
    #[cfg(feature = "json-schema")]
    pub fn output_json(self, schema: &OutputSchema) -> Self {
        Self { output: Some(schema.format.clone()), ..self }
    }

    pub(crate) fn is_due(&self) -> bool {
        self.at <= SystemTime::now()
    }

    fn check(&self) -> Result<()> {
        self.message.check_input()?;
        let fault = if !(1..=MAX_ID_BYTES).contains(&self.key.len()) {
            format!("a message's key has {} bytes; give one of 1 to {MAX_ID_BYTES}", self.key.len())
        } else if !(SystemTime::UNIX_EPOCH..SystemTime::now() + LONGEST_WAIT).contains(&self.at) {
            "a message's time must be after 1970 and at most ten years ahead".into()
        } else {
            return self.fault.clone().map_or(Ok(()), Err);
        };
        Err(Error::invalid_request(fault))
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum InboxEntry {
    Message(Mail),
    /// The keys of messages that must not be read.
    Withdrawn(Vec<String>),
    Notified(Notified),
}

kinds!(InboxEntry, "inbox", {
    Message: "message", 1, REQUIRED;
    Withdrawn: "withdrawn", 1, REQUIRED;
    Notified: "notified", 1, REQUIRED;
});

/// How far a worker's callback has heard of the session's turns.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Notified {
    /// The last committed turn.
    turn_id: u64,
    /// The latest commit. A rewrite, or a new session of the same id, uses turns' numbers again.
    #[serde(skip_serializing_if = "Option::is_none")]
    committed_at: Option<Time>,
    /// The last suspension or failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) pause: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Time(#[serde(with = "crate::util::clock")] SystemTime);

impl Notified {
    pub(crate) fn covers(&self, turn: &TurnRecord) -> bool {
        turn.turn_id <= self.turn_id
            && self.committed_at.is_none_or(|latest| Time(turn.committed_at) <= latest)
    }

    pub(crate) fn add(&mut self, turn: &TurnRecord) {
        self.turn_id = turn.turn_id;
        self.committed_at = self.committed_at.max(Some(Time(turn.committed_at)));
    }
}

pub(crate) struct Inbox {
    key: SessionKey,
    revision: Option<Revision>,
    /// The unread messages, in the order of their times.
    pub(crate) mail: Vec<Mail>,
    /// Whether the record holds any message, read or not.
    pub(crate) stores_mail: bool,
    withdrawn: Vec<String>,
    pub(crate) notified: Notified,
}

impl Inbox {
    /// Reads the inbox, less the messages that committed turns have taken.
    pub(crate) async fn read(session: &StoredSession) -> Result<Self> {
        Self::stored(session).await?.without_answered(session).await
    }

    /// Reads the inbox, with any messages that turns have taken since it was last saved.
    pub(crate) async fn stored(session: &StoredSession) -> Result<Self> {
        let key = side::key(side::INBOX, &session.key)?;
        let record = side::read(session.manager.store(), &key, None).await?;
        let revision = record.as_ref().map(|record| record.revision);
        let mut inbox = Self {
            key,
            revision,
            mail: Vec::new(),
            stores_mail: false,
            withdrawn: Vec::new(),
            notified: Notified::default(),
        };
        for (index, entry) in (0..).zip(record.iter().flat_map(|record| &record.log)) {
            match InboxEntry::from_entry(entry, index)? {
                Some(InboxEntry::Message(mail)) => inbox.mail.push(mail),
                Some(InboxEntry::Withdrawn(keys)) => inbox.withdrawn.extend(keys),
                Some(InboxEntry::Notified(notified)) => inbox.notified = notified,
                None => {}
            }
        }
        inbox.stores_mail = !inbox.mail.is_empty();
        let mut known: HashSet<_> = inbox.withdrawn.iter().cloned().collect();
        inbox.mail.retain(|mail| known.insert(mail.key.clone()));
        inbox.mail.sort_by_key(|mail| mail.at);
        Ok(inbox)
    }

    /// The log is read after the inbox, so a message that has left the inbox is found there.
    pub(super) async fn without_answered(mut self, session: &StoredSession) -> Result<Self> {
        if !self.mail.is_empty() {
            let drop_taken = session.view(|log, _| {
                self.mail.retain(|mail| !log.keys.contains_key(&mail.key));
                Ok(())
            });
            drop_taken.await?;
        }
        Ok(self)
    }

    /// Stores a message, unless its key is known.
    pub(crate) async fn send(session: &StoredSession, mail: Mail) -> Result<()> {
        mail.check()?;
        let record = side::key(side::INBOX, &session.key)?;
        for _ in 0..MAX_RACES {
            let mut known = KnownKeys::read(session, &record).await?;
            let seen = session.view(|log, _| {
                if known.waiting.len() >= MAX_MESSAGES {
                    known.waiting.retain(|key| !log.keys.contains_key(key));
                }
                Ok((log.created_at, log.keys.contains_key(&mail.key)))
            });
            let (created_at, is_answered) = seen.await?;
            let is_done = is_answered || known.withdrawn.contains(&mail.key);
            let is_full = known.waiting.len() >= MAX_MESSAGES;
            let held_at = known.revision.filter(|_| known.waiting.contains(&mail.key));
            *lock(&session.cache.inbox) = Some(known);
            let write = match held_at {
                _ if is_done => return Ok(()),
                // A repeat writes too, since the first sender may have died before its last step.
                Some(_) => Write::new(Expect::Any),
                None if is_full => return Err(full(session)),
                None => appending(InboxEntry::Message(mail.clone()), Due::NoLaterThan(mail.at))?,
            };
            let written = session.manager.store().write(&record, write).await?;
            session.manager.detached.wake_workers();
            let is_stored = held_at.is_none_or(|held_at| held_at.epoch == written.epoch);
            match retention::keep_open(session).await {
                Ok(open_since) if open_since == Some(created_at) && is_stored => return Ok(()),
                Ok(_) => {}
                Err(error) => {
                    // The message must not outlast an erasure, or reach the next session of this id.
                    if error.kind() == ErrorKind::SessionNotFound {
                        let _ = side::delete_orphans(session.manager.store(), &session.key).await;
                    }
                    return Err(error);
                }
            }
        }
        let message = format!("{} kept changing; send the message again", session.key);
        Err(Error::new(ErrorKind::Conflict, message))
    }

    /// Waits up to `limit` for the turn that has taken `key` to be committed.
    pub(crate) async fn answer(
        session: &StoredSession,
        key: &str,
        limit: Duration,
    ) -> Result<TurnSummary> {
        let (deadline, mut pause) = (Instant::now() + limit.min(LONGEST_WAIT), FIRST_POLL);
        loop {
            let inbox = Self::read(session).await?;
            let committed = session.view(|log, _| {
                let turn = log
                    .keys
                    .get(key)
                    .and_then(|id| log.turns.iter().rfind(|turn| turn.turn_id == *id));
                turn.map(TurnRecord::answer).transpose()
            });
            if let Some(answer) = committed.await? {
                return Ok(answer);
            }
            if inbox.is_withdrawn(key) {
                return Err(Error::new(
                    ErrorKind::Cancelled,
                    format!("the message {key:?} was withdrawn or discarded"),
                ));
            }
            if !inbox.holds(key) {
                return Err(Error::invalid_request(format!(
                    "no message {key:?} was sent to {}",
                    session.key
                )));
            }
            let failed = session.pending().await?.filter(|turn| turn.status == TurnStatus::Failed);
            if let Some(error) = failed
                .filter(|turn| turn.keys.iter().any(|taken| taken == key))
                .and_then(|turn| turn.error)
            {
                return Err(error);
            }
            if Instant::now() >= deadline {
                let message =
                    format!("the message {key:?} has no answer yet; a worker must be running");
                return Err(Error::new(ErrorKind::Timeout, message));
            }
            sleep_until(deadline.min(Instant::now() + pause)).await;
            pause = (pause * 2).min(LONGEST_POLL);
        }
    }

    /// Deletes the record as it was read, unless a message in it is unread.
    pub(super) async fn delete_if_empty(self, session: &StoredSession) -> Result<bool> {
        if let Some(revision) = self.revision.filter(|_| self.mail.is_empty()) {
            session.manager.store().delete_at(&self.key, revision).await?;
        }
        Ok(self.mail.is_empty())
    }

    fn holds(&self, key: &str) -> bool {
        self.mail.iter().any(|mail| mail.key == key)
    }

    fn is_withdrawn(&self, key: &str) -> bool {
        self.withdrawn.iter().any(|withdrawn| withdrawn == key)
    }

    /// The messages whose time has come, less those that an unfinished turn has `taken`.
    pub(crate) fn due(&self, taken: &[String]) -> impl Iterator<Item = &Mail> {
        self.mail.iter().filter(|mail| mail.is_due() && !taken.contains(&mail.key))
    }

    pub(crate) async fn withdraw(&self, session: &StoredSession, keys: Vec<String>) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let write = appending(InboxEntry::Withdrawn(keys), Due::Keep)?;
        session.manager.store().write(&self.key, write).await.map(drop)
    }

    /// Stores the inbox without the messages that are done with. It fails with `Conflict` if it has
    /// changed since it was read.
    pub(crate) async fn save(mut self, session: &StoredSession, due: Due) -> Result<()> {
        if self.revision.is_none() && self.notified == Notified::default() {
            return Ok(());
        }
        self.withdrawn.drain(..self.withdrawn.len().saturating_sub(MAX_MESSAGES));
        let mut entries: Vec<_> = self.mail.into_iter().map(InboxEntry::Message).collect();
        entries
            .extend((!self.withdrawn.is_empty()).then_some(InboxEntry::Withdrawn(self.withdrawn)));
        entries.push(InboxEntry::Notified(self.notified));
        let write = Write::new(self.revision.map_or(Expect::Absent, Expect::At)).due(due);
        session
            .manager
            .store()
            .write(&self.key, write.log(Edit::Replace(to_entries(&entries)?)))
            .await
            .map(drop)
    }
}

/// Removes the messages with these keys, which a rewrite may have redacted or forgotten.
pub(super) async fn remove_answered(
    store: &(impl SessionStore + ?Sized),
    session: &SessionKey,
    keys: &HashSet<String>,
) -> Result<()> {
    let Some(key) = side::key(side::INBOX, session).ok().filter(|_| !keys.is_empty()) else {
        return Ok(());
    };
    let remove = side::update(store, &key, None, |record| {
        let mut log = record.map(|record| record.log).unwrap_or_default();
        let removed = log.extract_if(.., |entry| {
            let read = InboxEntry::from_entry(entry, 0);
            matches!(read, Ok(Some(InboxEntry::Message(mail))) if keys.contains(&mail.key))
        });
        Ok((removed.count() > 0).then_some((Edit::Replace(log), Edit::Keep)))
    });
    remove.await.map(drop)
}

fn appending(entry: InboxEntry, due: Due) -> Result<Write> {
    Ok(Write::new(Expect::Any).log(Edit::Append(vec![entry.to_entry()?])).due(due))
}

fn full(session: &StoredSession) -> Error {
    let message =
        format!("{MAX_MESSAGES} messages already wait for {}; send this one later", session.key);
    Error::new(ErrorKind::LimitExceeded, message)
}

/// What a sender needs of an inbox. It is cached, so that a message does not cost all those before it.
#[derive(Default)]
pub(super) struct KnownKeys {
    revision: Option<Revision>,
    /// The keys of the stored messages, some of which a turn may have taken.
    waiting: HashSet<String>,
    withdrawn: HashSet<String>,
}

impl KnownKeys {
    async fn read(session: &StoredSession, key: &SessionKey) -> Result<Box<Self>> {
        let cached = lock(&session.cache.inbox).take();
        let since = cached.as_ref().and_then(|known| known.revision);
        let Some(record) = side::read(session.manager.store(), key, since).await? else {
            return Ok(Box::default());
        };
        let mut known = cached.filter(|_| !record.is_complete()).unwrap_or_default();
        known.revision = Some(record.revision);
        for (index, entry) in (record.revision.log_start(since)..).zip(&record.log) {
            match InboxEntry::from_entry(entry, index)? {
                Some(InboxEntry::Message(mail)) => _ = known.waiting.insert(mail.key),
                Some(InboxEntry::Withdrawn(keys)) => {
                    keys.iter().for_each(|key| _ = known.waiting.remove(key));
                    known.withdrawn.extend(keys);
                }
                Some(InboxEntry::Notified(_)) | None => {}
            }
        }
        Ok(known)
    }
}
