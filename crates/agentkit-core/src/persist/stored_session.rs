//! Reads and writes one session in its store.

use std::sync::{Arc, Mutex, atomic::AtomicBool, atomic::Ordering};
use std::time::{Duration, SystemTime};

use futures::future::BoxFuture;
use serde_json::{Map, Value};
use tokio::time::Instant;

use super::cache::{KnownJournal, SessionCache};
use super::format::{Committed, Forked, Header, Lane, Rewind, Settings};
use super::journal::{Counts, Journal, Recovered, in_progress};
use super::lease::{self, Lease};
use super::lease_writer::{Opening, Steps};
use super::leased_session::LeasedSession;
use super::record::PendingTurn;
use super::{export, log::Log, log::log_end, manager::SessionManager, side, side::unless_lost};
use crate::context::{compaction::Summary, learned::Learned, manager::ContextCache};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, history::History, message::Message,
    message::StopReason, options::QueryOptions, truncator::ContextTruncator, usage::ModelCall,
};
use crate::state::step::require_turn;
use crate::storage::{Edit, Entry, Expect, Fork, Revision, SessionKey, Snapshot, Write, work::Due};
use crate::util::{ids, sync::lock};

/// How often a call that lost a race reads the session again. The winner usually holds the lease by then.
const MAX_RACES: usize = 8;
/// How often a call that waits for a lease looks whether it was given back.
pub(crate) const LEASE_POLL: Duration = Duration::from_millis(250);

type MakeHeader = dyn Fn() -> BoxFuture<'static, Result<Header>> + Send + Sync;

pub(crate) struct StoredSession {
    pub(crate) key: Arc<SessionKey>,
    pub(crate) manager: SessionManager,
    /// If set, the first use creates a missing session with this header.
    pub(crate) first_header: Option<Box<MakeHeader>>,
    /// The session's truncator. It is code, so only this handle has it.
    pub(crate) truncator: Mutex<Option<Arc<dyn ContextTruncator>>>,
    closed: AtomicBool,
    pub(super) cache: Arc<SessionCache>,
}

/// The committed state that a turn builds on.
pub(crate) struct Base {
    pub(crate) revision: Revision,
    /// The entries of the journal that the turn goes on with. A new turn has none.
    journal: Option<Counts>,
    created_at: SystemTime,
    pub(crate) turn_id: u64,
    pub(crate) history: History,
    pub(crate) summary: Option<Summary>,
    pub(crate) settings: Settings,
    pub(crate) learned: Learned,
    pub(crate) last_turn_at: Option<SystemTime>,
    pub(crate) note: Option<Arc<Message>>,
    /// What the log must gain before a failed turn's journal is dropped.
    settlement: Vec<Entry>,
    /// That journal's model calls, if its process was killed before it reported them.
    pub(crate) unreported: Vec<ModelCall>,
}

impl StoredSession {
    pub(crate) fn new(manager: &SessionManager, key: SessionKey) -> Self {
        let key = Arc::new(key);
        Self {
            cache: lock(&manager.caches).open(&key),
            key,
            manager: manager.clone(),
            first_header: None,
            truncator: Mutex::default(),
            closed: AtomicBool::new(false),
        }
    }

    pub(crate) fn context_cache(&self) -> Arc<ContextCache> {
        self.cache.context.clone()
    }

    /// The session's own options. If it was stored under another provider than the one of this
    /// name, its model is ignored and the agent's is used.
    pub(crate) fn options(&self, settings: &Settings, provider_name: &str) -> QueryOptions {
        let Settings { provider, options, .. } = settings;
        let is_ours = provider.as_ref().is_none_or(|name| name == provider_name);
        let model = options.model.clone().filter(|_| is_ours);
        QueryOptions { model, context_truncator: lock(&self.truncator).clone(), ..options.clone() }
    }

    /// Waits until the turns that have ended in this process have given their leases back.
    pub(crate) async fn settled(&self) {
        lease::settled(&self.manager, &self.key).await;
    }

    pub(crate) fn require_open(&self) -> Result<()> {
        if self.closed.load(Ordering::SeqCst) {
            let message = format!("this handle on {} is closed; resume the session", self.key);
            return Err(Error::new(ErrorKind::SessionClosed, message));
        }
        Ok(())
    }

    pub(crate) async fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
        self.settled().await;
        self.cache.clear();
    }

    /// Reads what is new, and lets `look` see the result.
    pub(crate) async fn view<T>(&self, look: impl FnOnce(&Log, Journal) -> Result<T>) -> Result<T> {
        self.require_open()?;
        self.settled().await;
        // No lock is held during the read: a stream that is left unpolled would block its handle.
        let mut since = lock(&self.cache.log).as_ref().map(|log| log.revision);
        let mut skip = lock(&self.cache.journal).as_ref().map_or(0, |known| known.anchor());
        let mut races = 0..MAX_RACES;
        loop {
            let snapshot = self.read(since, skip).await?;
            let (mut cached, mut known) = (lock(&self.cache.log), lock(&self.cache.journal));
            let now = cached.as_ref().map(|log| log.revision);
            let continues = |known: &KnownJournal| known.is_continued_by(skip, &snapshot.journal);
            if skip > 0 && !known.as_deref().is_some_and(continues) {
                (since, skip) = (now, 0);
            } else if since.is_none() || now.map(log_end) == since.map(log_end) {
                let log = Log::update(&mut cached, &self.key, &snapshot)?;
                return look(
                    log,
                    KnownJournal::update(&mut known, &self.key, skip, snapshot.journal),
                );
            } else {
                // Another call moved the cache meanwhile. If that keeps happening, a whole read settles it.
                since = races.next().and(now);
            }
        }
    }

    async fn read(&self, since: Option<Revision>, skip: usize) -> Result<Snapshot> {
        let (store, key) = (self.manager.store(), &self.key);
        let missing = match store.read_tail(key, since, skip).await {
            Err(error) if error.kind() == ErrorKind::SessionNotFound => error,
            read => return read,
        };
        self.cache.clear();
        let header = self.first_header.as_ref().ok_or(missing)?;
        match Box::pin(self.create(header().await?)).await {
            Err(error) if error.kind() != ErrorKind::Conflict => Err(error),
            _ => store.read(key, None).await,
        }
    }

    /// Whether the cached log shows this key of the inbox, or is gone and so cannot deny it.
    pub(crate) fn may_have_taken(&self, key: &str) -> bool {
        lock(&self.cache.log).as_ref().is_none_or(|log| log.keys.contains_key(key))
    }

    pub(crate) async fn load(&self) -> Result<()> {
        self.view(|_, _| Ok(())).await
    }

    pub(crate) async fn create(&self, header: Header) -> Result<()> {
        let entry = Committed::Header(Box::new(header.clone())).to_entry()?;
        let write = Write::new(Expect::Absent).log(Edit::Append(vec![entry]));
        let log = Log::begin(header, self.manager.store().write(&self.key, write).await?)?;
        *lock(&self.cache.log) = Some(log);
        Ok(())
    }

    /// Copies as many log entries as `entries` gives into a new session.
    pub(crate) async fn fork(&self, entries: impl Fn(&Log) -> Result<u64>) -> Result<Self> {
        let found = self.view(|log, journal| {
            let entries = entries(log)?;
            // A fork has no journal, but a whole one must know what a broken-off turn has done.
            let is_whole = entries == log.revision.log_len && journal.held_for()?.is_none();
            let extra = if is_whole { journal.settlement(log)? } else { Vec::new() };
            Ok((log.revision, entries, log.created_at, extra))
        });
        let (at, entries, created_at, mut extra) = found.await?;
        let metadata = side::metadata(self.manager.store(), &self.key, Some(created_at)).await?;
        let key = SessionKey::new(&self.key.agent_id, ids::ulid());
        let marker =
            Forked { parent_id: self.key.session_id.clone(), created_at: SystemTime::now() };
        extra.push(Committed::Fork(marker).to_entry()?);
        let fork =
            Fork { entries, extra, ..Fork::new(SessionKey::clone(&self.key), at, key.clone()) };
        self.manager.store().fork(fork).await?;
        let fork = Self::new(&self.manager, key);
        lock(&fork.truncator).clone_from(&lock(&self.truncator));
        fork.set_metadata(metadata).await.map(|()| fork)
    }

    pub(crate) async fn export(&self) -> Result<String> {
        let metadata = self.metadata().await?;
        export::export(&self.key, self.manager.store().read(&self.key, None).await?, metadata)
    }

    pub(crate) async fn metadata(&self) -> Result<Map<String, Value>> {
        let created_at = self.view(|log, _| Ok(log.created_at)).await?;
        side::metadata(self.manager.store(), &self.key, Some(created_at)).await
    }

    /// Having nothing to set costs no write.
    pub(crate) async fn set_metadata(&self, changes: Map<String, Value>) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let created_at = self.view(|log, _| Ok(log.created_at)).await?;
        side::set_metadata(self.manager.store(), &self.key, created_at, changes).await
    }

    /// Makes the changes to log and journal that `decide` asks for, while no turn is running.
    pub(crate) async fn change(
        &self,
        decide: impl Fn(&Log, &Journal) -> Result<(Edit, Edit)>,
    ) -> Result<()> {
        let attempt = || async {
            let write = self.view(|log, journal| {
                journal.require_free()?;
                let (to_log, to_journal) = decide(log, &journal)?;
                log.was_idle.store(false, Ordering::Relaxed);
                // Messages may have been waiting behind a turn that this ends.
                let due =
                    if to_journal == Edit::Keep { Due::Keep } else { Due::At(SystemTime::now()) };
                Ok(Write::new(Expect::At(log.revision)).log(to_log).journal(to_journal).due(due))
            });
            unless_lost(self.manager.store().write(&self.key, write.await?).await)
        };
        self.until_won(attempt).await.map(drop)
    }

    /// As [`change`](Self::change), but it waits until `deadline` for a running turn to end.
    pub(crate) async fn change_when_free(
        &self,
        deadline: Instant,
        decide: impl Fn(&Log, &Journal) -> Result<(Edit, Edit)>,
    ) -> Result<()> {
        loop {
            match self.change(&decide).await {
                Err(busy)
                    if busy.kind() == ErrorKind::TurnInProgress && Instant::now() < deadline =>
                {
                    tokio::time::sleep(LEASE_POLL).await;
                }
                changed => return changed,
            }
        }
    }

    /// Has a worker look at the session, unless a turn holds it or it changes meanwhile.
    #[cfg(feature = "detached")]
    pub(crate) async fn make_due(&self) -> Result<()> {
        let free =
            self.view(|log, journal| Ok(journal.held_for()?.is_none().then_some(log.revision)));
        let Some(revision) = free.await? else { return Ok(()) };
        let write = Write::new(Expect::At(revision)).due(Due::At(SystemTime::now()));
        unless_lost(self.manager.store().write(&self.key, write).await).map(drop)
    }

    pub(crate) async fn rewind(&self, turn_id: u64) -> Result<()> {
        let (store, key) = (self.manager.store(), &self.key);
        let latest_run = side::latest_run(store, key).await?;
        let drops_turns = AtomicBool::new(false);
        let change = self.change(|log, journal| {
            journal.require_no_turn()?;
            let history = log.history_up_to(turn_id).ok_or_else(|| {
                let last = log.next_turn_id() - 1;
                Error::invalid_request(format!(
                    "{key} has no turn {turn_id} to rewind to; its last is {last}"
                ))
            })?;
            if history.len() == log.history.len() {
                return Ok((Edit::Keep, Edit::Keep));
            }
            drops_turns.store(true, Ordering::Relaxed);
            Ok((
                Edit::Append(vec![
                    Committed::Rewind(Rewind { messages: history.len() }).to_entry()?,
                ]),
                Edit::Keep,
            ))
        });
        change.await?;
        side::remove_events(store, key, latest_run.filter(|_| drops_turns.into_inner())).await
    }

    pub(crate) async fn pending(&self) -> Result<Option<PendingTurn>> {
        self.view(|log, journal| {
            let leased_for = journal.held_for()?;
            Ok(journal
                .recover(log)?
                .map(|turn| PendingTurn::new(log.next_turn_id(), &turn, leased_for)))
        })
        .await
    }

    pub(crate) async fn keep_pending(self: &Arc<Self>, meant: Option<&str>) -> Result<()> {
        let check = |_: &Base, turn: Recovered| {
            require_turn(meant, turn.state.start.key()).map(|()| (turn, Steps::default()))
        };
        let (Recovered { mut state, ledger, .. }, leased) =
            self.lease_for_pending_turn(Duration::ZERO, check).await?;
        let pause = state.pause.take();
        state.interrupt();
        state.pause = pause;
        leased.commit(&state, ledger, StopReason::INTERRUPTED).await
    }

    /// Without `meant` it can discard a turn that is damaged or too new.
    pub(crate) async fn discard_pending(&self, meant: Option<&str>) -> Result<()> {
        self.change(|log, journal| {
            if meant.is_some()
                && let Some(turn) = journal.recover(log)?
            {
                require_turn(meant, turn.state.start.key())?;
            }
            let settlement = journal.settlement(log)?;
            let to_log = if settlement.is_empty() { Edit::Keep } else { Edit::Append(settlement) };
            Ok((to_log, Edit::Replace(Vec::new())))
        })
        .await
    }

    /// Takes the lease for a new turn, if `check` passes. That also returns the journal's first steps.
    /// With a `due_delay`, the session is due for a worker when the lease expires, or that long after its end.
    pub(crate) async fn lease_for_new_turn<T>(
        self: &Arc<Self>,
        due_delay: Option<Duration>,
        check: impl Fn(&Base, ()) -> Result<(T, Steps)>,
    ) -> Result<(T, LeasedSession)> {
        let was_idle = |log: &&Log| log.was_idle.swap(false, Ordering::Relaxed);
        let cached =
            lock(&self.cache.log).as_deref().filter(was_idle).map(|log| (Base::of(log, None), ()));
        let read = |log: &Log, journal: &Journal| {
            journal.require_no_turn()?;
            let (settlement, unreported) = (journal.settlement(log)?, journal.unreported_calls());
            Ok((Base { settlement, unreported, ..Base::of(log, None) }, ()))
        };
        self.lease(cached, due_delay, read, check).await
    }

    /// Takes the lease for the pending turn, if `check` passes. That also returns steps to add.
    pub(crate) async fn lease_for_pending_turn<T>(
        self: &Arc<Self>,
        due_delay: Duration,
        check: impl Fn(&Base, Recovered) -> Result<(T, Steps)>,
    ) -> Result<(T, LeasedSession)> {
        let suspended = lock(&self.cache.suspended).take();
        let cached = suspended.and_then(|suspended| {
            let ((revision, counts), turn) = *suspended;
            let log = lock(&self.cache.log);
            let log = log.as_ref().filter(|log| log_end(log.revision) == log_end(revision))?;
            Some((Base { revision, ..Base::of(log, Some(counts)) }, turn))
        });
        let read = |log: &Log, journal: &Journal| {
            let none = || Error::invalid_request(format!("{} has no pending turn", self.key));
            Ok((Base::of(log, Some(journal.counts())), journal.recover(log)?.ok_or_else(none)?))
        };
        self.lease(cached, Some(due_delay), read, check).await
    }

    async fn lease<P, T>(
        self: &Arc<Self>,
        cached: Option<(Base, P)>,
        due_delay: Option<Duration>,
        read: impl Fn(&Log, &Journal) -> Result<(Base, P)>,
        check: impl Fn(&Base, P) -> Result<(T, Steps)>,
    ) -> Result<(T, LeasedSession)> {
        self.require_open()?;
        // Try the cached revision first. If the session has changed, the write fails with `Conflict`
        // and we read it.
        if let Some((base, turn)) = cached
            && let Ok((checked, steps)) = check(&base, turn)
            && let Some(leased) = self.try_lease(base, steps, due_delay).await?
        {
            return Ok((checked, leased));
        }
        let attempt = || async {
            let found =
                self.view(|log, journal| journal.require_free().and_then(|()| read(log, &journal)));
            let (base, turn) = found.await?;
            let (checked, steps) = check(&base, turn)?;
            Ok(self.try_lease(base, steps, due_delay).await?.map(|leased| (checked, leased)))
        };
        self.until_won(attempt).await
    }

    /// Returns `None` if the session has moved on from `base`, as it does when it is settled.
    async fn try_lease(
        self: &Arc<Self>,
        base: Base,
        steps: Steps,
        due_delay: Option<Duration>,
    ) -> Result<Option<LeasedSession>> {
        if !base.settlement.is_empty() {
            let write = Write::new(Expect::At(base.revision)).log(Edit::Append(base.settlement));
            let settled =
                self.manager.store().write(&self.key, write.journal(Edit::Replace(Vec::new())));
            return unless_lost(settled.await).map(|_| None);
        }
        let (Base { revision, journal, turn_id, created_at, .. }, session) = (base, self.clone());
        let opening = match journal {
            Some(counts) => Opening::Continue(counts, steps),
            None => Opening::Fresh(steps.entries),
        };
        let lease =
            unless_lost(Lease::take(&self.manager, &self.key, revision, opening, due_delay).await)?;
        Ok(lease.map(|lease| LeasedSession { session, lease, turn_id, created_at, base: revision }))
    }

    /// Repeats an attempt that returns `None` because another writer came first.
    async fn until_won<T, F>(&self, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<Option<T>>>,
    {
        for _ in 0..MAX_RACES {
            if let Some(won) = attempt().await? {
                return Ok(won);
            }
        }
        Err(in_progress(&self.key))
    }
}

impl Drop for StoredSession {
    fn drop(&mut self) {
        let _evicted = lock(&self.manager.caches).close(&self.key);
    }
}

impl Base {
    fn of(log: &Log, journal: Option<Counts>) -> Self {
        Self {
            revision: log.revision,
            journal,
            created_at: log.created_at,
            turn_id: log.next_turn_id(),
            history: log.history.clone(),
            summary: log.summary.clone(),
            settings: log.settings.clone(),
            learned: log.learned.clone(),
            last_turn_at: log.last_turn_at,
            note: log.untold.note().map(Arc::new),
            settlement: Vec::new(),
            unreported: Vec::new(),
        }
    }
}
