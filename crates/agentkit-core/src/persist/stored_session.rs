//! Reads and writes one session in its store, and caches what it has read.

use std::{
    sync::Arc, sync::Mutex, sync::MutexGuard, sync::atomic::AtomicBool, sync::atomic::Ordering,
    time::SystemTime,
};

use futures::future::BoxFuture;

use super::{
    format::Committed, format::Forked, format::Header, format::Lane, format::Settings,
    format::to_entries, format::turn_entry, journal::Journal, journal::Recovered,
    journal::in_progress, lease, lease::Lease, lease_writer::Opening, lease_writer::Position,
    lease_writer::Steps, log::Log, log::log_end, manager::SessionManager, record::TurnRecord,
};
use crate::context::{learned::Learned, view::ViewCache};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, message::StopReason, options::QueryOptions,
    truncator::ContextTruncator, usage::ModelCall, usage::Usage,
};
use crate::state::{step::Step, turn_state::TurnState};
use crate::storage::{Edit, Expect, Fork, Revision, SessionKey, Snapshot, Write};
use crate::util::{ids, sync::lock};

/// How often a write that lost a race reads the session again. The winner usually holds the lease by then.
const MAX_RACES: usize = 8;

type MakeHeader = dyn Fn() -> BoxFuture<'static, Result<Header>> + Send + Sync;

pub(crate) struct StoredSession {
    pub(crate) key: Arc<SessionKey>,
    pub(crate) manager: SessionManager,
    /// If set, the first use creates a missing session with this header.
    pub(crate) first_header: Option<Box<MakeHeader>>,
    closed: AtomicBool,
    /// The log as read so far, so that a turn reads only what is new.
    log: Mutex<Option<Box<Log>>>,
    local: Mutex<Local>,
    /// The turn that this handle last suspended, so that resuming it reads and parses nothing.
    suspended: Mutex<Option<Box<(Position, Recovered)>>>,
    /// The view of the latest request, which the next turn extends.
    pub(crate) view_cache: Mutex<Option<Box<ViewCache>>>,
}

/// What a handle knows that a store does not keep.
#[derive(Clone, Default)]
pub(crate) struct Local {
    pub(crate) truncator: Option<Arc<dyn ContextTruncator>>,
    /// The limits that turns have learned since the last commit, which the next commit stores.
    pub(crate) learned: Learned,
}

/// A session whose lease this turn holds.
pub(crate) struct LeasedSession {
    pub(crate) session: Arc<StoredSession>,
    pub(crate) lease: Lease,
    pub(crate) session_created_at: SystemTime,
    /// The revision that the turn builds on.
    base: Revision,
}

impl StoredSession {
    pub(crate) fn new(manager: &SessionManager, key: SessionKey) -> Self {
        let (first_header, closed, log, local, view_cache, suspended) = Default::default();
        Self {
            key: Arc::new(key),
            manager: manager.clone(),
            first_header,
            closed,
            log,
            local,
            view_cache,
            suspended,
        }
    }

    pub(crate) fn local(&self) -> MutexGuard<'_, Local> {
        lock(&self.local)
    }

    /// The session's own options. If it was stored under another provider than the one of this
    /// name, its model is ignored and the agent's is used.
    pub(crate) fn options(&self, log: &Log, provider_name: &str) -> QueryOptions {
        let Settings { provider, options, .. } = &log.settings;
        let is_ours = provider.as_ref().is_none_or(|name| name == provider_name);
        let model = options.model.clone().filter(|_| is_ours);
        QueryOptions { model, context_truncator: self.local().truncator.clone(), ..options.clone() }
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
        *lock(&self.log) = None;
        *lock(&self.view_cache) = None;
        *lock(&self.suspended) = None;
    }

    /// Reads what is new, and lets `look` see the result.
    pub(crate) async fn view<T>(&self, look: impl FnOnce(&Log, Journal) -> Result<T>) -> Result<T> {
        self.require_open()?;
        self.settled().await;
        // No lock is held during the read: a stream that is left unpolled would block its handle.
        let mut since = lock(&self.log).as_ref().map(|log| log.revision);
        loop {
            let snapshot = self.read(since).await?;
            let mut cached = lock(&self.log);
            let unchanged = cached.as_ref().map(|log| log_end(log.revision)) == since.map(log_end);
            // If another call moved the cache meanwhile, a whole read settles it.
            if since.take().is_none() || unchanged {
                let log = Log::update(&mut cached, &self.key, &snapshot)?;
                return look(log, Journal::new(&self.key, snapshot.journal));
            }
        }
    }

    async fn read(&self, since: Option<Revision>) -> Result<Snapshot> {
        let (store, key) = (self.manager.store(), &self.key);
        match (store.read(key, since).await, &self.first_header) {
            (Err(error), Some(header)) if error.kind() == ErrorKind::SessionNotFound => {
                match Box::pin(self.create(header().await?)).await {
                    Err(error) if error.kind() != ErrorKind::Conflict => Err(error),
                    _ => store.read(key, None).await,
                }
            }
            (read, _) => read,
        }
    }

    pub(crate) async fn load(&self) -> Result<()> {
        self.view(|_, _| Ok(())).await
    }

    pub(crate) async fn create(&self, header: Header) -> Result<()> {
        let entry = Committed::Header(Box::new(header.clone())).to_entry()?;
        let write = Write::new(Expect::Absent).log(Edit::Append(vec![entry]));
        let log = Log::begin(header, self.manager.store().write(&self.key, write).await?)?;
        *lock(&self.log) = Some(log);
        Ok(())
    }

    /// Copies as many log entries as `entries` gives into a new session.
    pub(crate) async fn fork(&self, entries: impl Fn(&Log) -> Result<u64>) -> Result<Self> {
        let (at, entries, created_at) =
            self.view(|log, _| Ok((log.revision, entries(log)?, log.created_at))).await?;
        let metadata = self.read_metadata(created_at).await?;
        let key = SessionKey::new(&self.key.agent_id, ids::ulid());
        let marker =
            Forked { parent_id: self.key.session_id.clone(), created_at: SystemTime::now() };
        let extra = vec![Committed::Fork(marker).to_entry()?];
        let fork =
            Fork { entries, extra, ..Fork::new(SessionKey::clone(&self.key), at, key.clone()) };
        self.manager.store().fork(fork).await?;
        let fork =
            Self { local: Mutex::new(self.local().clone()), ..Self::new(&self.manager, key) };
        fork.inherit_metadata(metadata).await.map(|()| fork)
    }

    /// Makes the changes to log and journal that `decide` asks for, while no turn is running.
    pub(crate) async fn change(
        &self,
        decide: impl Fn(&Log, &Journal) -> Result<(Edit, Edit)>,
    ) -> Result<()> {
        for _ in 0..MAX_RACES {
            let write = self.view(|log, journal| {
                journal.require_free()?;
                let (to_log, to_journal) = decide(log, &journal)?;
                Ok(Write::new(Expect::At(log.revision)).log(to_log).journal(to_journal))
            });
            match self.manager.store().write(&self.key, write.await?).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                written => return written.map(drop),
            }
        }
        Err(in_progress(&self.key))
    }

    /// Takes the lease for a new turn, which `prepare` makes of the log. `steps` begin the journal.
    pub(crate) async fn take_for_new_turn<T>(
        self: &Arc<Self>,
        steps: &[Step],
        prepare: impl Fn(&Log) -> Result<T>,
    ) -> Result<(T, LeasedSession)> {
        let prepare = |log: &Log| Ok((prepare(log)?, Opening::Fresh(to_entries(steps)?)));
        // A session that was idle mostly still is. The lease's revision tells, which saves a read.
        let remembered = lock(&self.log).as_mut().and_then(|log| {
            let was_idle = std::mem::take(&mut log.was_idle) && self.require_open().is_ok();
            Some((was_idle.then(|| prepare(log))?.ok()?, (log.revision, log.created_at)))
        });
        if let Some(((turn, opening), base)) = remembered
            && let Some(leased) = self.try_lease(base, opening).await?
        {
            return Ok((turn, leased));
        }
        self.take(|log, journal| journal.require_no_turn().and_then(|()| prepare(log))).await
    }

    /// Takes the lease for the pending turn. `prepare` also returns what to add to the journal.
    pub(crate) async fn take_for_pending_turn<T>(
        self: &Arc<Self>,
        prepare: impl Fn(&Log, Recovered) -> Result<(T, Steps)>,
    ) -> Result<(T, LeasedSession)> {
        // The remembered turn may be stale. The lease's revision tells, and then the store is read.
        let remembered = lock(&self.suspended).take().and_then(|suspended| {
            let ((revision, counts), turn) = *suspended;
            let log = lock(&self.log);
            let log = log.as_ref().filter(|log| log_end(log.revision) == log_end(revision))?;
            let (turn, steps) = prepare(log, turn).ok()?;
            Some((turn, Opening::Continue(counts, steps), (revision, log.created_at)))
        });
        if let Some((turn, opening, base)) = remembered
            && let Some(leased) = self.try_lease(base, opening).await?
        {
            return Ok((turn, leased));
        }
        self.take(|log, journal| {
            let none = || Error::invalid_request(format!("{} has no pending turn", self.key));
            let (turn, steps) = prepare(log, journal.recover(log)?.ok_or_else(none)?)?;
            Ok((turn, Opening::Continue(journal.counts(), steps)))
        })
        .await
    }

    async fn take<T>(
        self: &Arc<Self>,
        prepare: impl Fn(&Log, &Journal) -> Result<(T, Opening)>,
    ) -> Result<(T, LeasedSession)> {
        for _ in 0..MAX_RACES {
            let prepared = self.view(|log, journal| {
                journal.require_free()?;
                Ok((prepare(log, &journal)?, (log.revision, log.created_at)))
            });
            let ((turn, opening), base) = prepared.await?;
            if let Some(leased) = self.try_lease(base, opening).await? {
                return Ok((turn, leased));
            }
        }
        Err(in_progress(&self.key))
    }

    /// Returns `None` if the session has moved on from `base`.
    async fn try_lease(
        self: &Arc<Self>,
        (base, session_created_at): (Revision, SystemTime),
        opening: Opening,
    ) -> Result<Option<LeasedSession>> {
        match Lease::take(&self.manager, &self.key, base, opening).await {
            Ok(lease) => {
                Ok(Some(LeasedSession { session: self.clone(), lease, session_created_at, base }))
            }
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl LeasedSession {
    /// Journals a turn's last `steps`, gives the lease back, and remembers `turn` for its resume.
    pub(crate) async fn suspend(
        self,
        steps: Vec<Step>,
        turn: impl FnOnce() -> Recovered,
    ) -> Result<()> {
        let position = self.lease.suspend(to_entries(&steps)?).await?;
        *lock(&self.session.suspended) = position.map(|position| Box::new((position, turn())));
        Ok(())
    }

    /// Starts the commit, which finishes even if the returned future is dropped.
    pub(crate) fn commit(
        self,
        turn_id: u64,
        state: &TurnState,
        ledger: Vec<ModelCall>,
        stop_reason: StopReason,
    ) -> impl Future<Output = Result<()>> + use<> {
        let Self { session, lease, base, .. } = self;
        let turn = TurnRecord {
            turn_id,
            input: state.start.input.clone(),
            output: state.output().cloned().collect(),
            usage: Usage::sum(&ledger),
            ledger,
            stop_reason,
            committed_at: SystemTime::now(),
            rewound: false,
            attempt: lease.owner.clone(),
        };
        let summary = state.new_summary().cloned().map(Committed::Compaction);
        let limits = session.local().learned.take().into_iter().map(Committed::Limits);
        let before_turn: Vec<Committed> = limits.chain(summary).collect();
        let written = to_entries(&before_turn).map(|mut entries| {
            entries.push(turn_entry(turn.clone()));
            lease.commit(entries)
        });
        async move {
            let revision = written?.await?;
            // The handle need not read and parse what it has just written.
            if let Some(log) = lock(&session.log).as_mut()
                && log_end(log.revision) == log_end(base)
            {
                let items = before_turn.into_iter().chain([Committed::Turn(Box::new(turn))]);
                items.for_each(|item| log.apply(item));
                // After a write whose answer was lost, the lease knows only an earlier revision.
                log.was_idle = log_end(log.revision) == log_end(revision);
                log.revision.sequence = revision.sequence;
            }
            Ok(())
        }
    }
}
