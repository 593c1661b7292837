//! How a session handle reads and writes its store.

use std::{sync::atomic::Ordering, time::SystemTime};

use super::{
    Journal, Lease, Log, SESSION_STATE_VERSION, Session, SessionUsageSummary, TurnRecord,
    format::{Committed, Header, Lane, Step, to_entries, turn_entry},
    journal::in_progress,
    lease::{self, Opening},
    log::log_end,
};
use crate::{
    Error, ErrorKind, ModelCall, QueryOptions, Result, StopReason, Usage,
    store::{Edit, Expect, Revision, Snapshot, Write},
    sync::lock,
    turn::Progress,
};

/// How often a write that lost a race reads again. The winner usually holds the lease by then.
const MAX_RACES: usize = 8;

/// A session whose lease this turn holds.
pub(crate) struct Held {
    pub(crate) session: Session,
    pub(crate) lease: Lease,
    /// The revision that the turn builds on.
    base: Revision,
}

impl Session {
    /// Reads what is new, and lets `look` see the result.
    pub(crate) async fn view<T>(&self, look: impl FnOnce(&Log, Journal) -> Result<T>) -> Result<T> {
        if self.0.closed.load(Ordering::SeqCst) {
            let message = format!("this handle on {} is closed; resume the session", self.0.key);
            return Err(Error::new(ErrorKind::SessionClosed, message));
        }
        lease::settled(&self.0.key).await;
        // No lock is held during the read: a stream that is left unpolled would block its handle.
        let mut since = lock(&self.0.log).as_ref().map(|log| log.revision);
        loop {
            let snapshot = self.read(since).await?;
            let mut cached = lock(&self.0.log);
            let unchanged = cached.as_ref().map(|log| log_end(log.revision)) == since.map(log_end);
            // If another call moved the cache meanwhile, a whole read settles it.
            if since.take().is_none() || unchanged {
                let log = Log::update(&mut cached, &self.0.key, &snapshot)?;
                return look(log, Journal::new(&self.0.key, snapshot.journal));
            }
        }
    }

    async fn read(&self, since: Option<Revision>) -> Result<Snapshot> {
        let (store, key) = (self.manager().store(), &self.0.key);
        match store.read(key, since).await {
            Err(error) if error.kind() == ErrorKind::SessionNotFound && self.0.lazy => {
                match Box::pin(self.write_header(QueryOptions::default())).await {
                    Err(error) if error.kind() != ErrorKind::Conflict => Err(error),
                    _ => store.read(key, None).await,
                }
            }
            read => read,
        }
    }

    pub(crate) async fn load(&self) -> Result<()> {
        self.view(|_, _| Ok(())).await
    }

    pub(crate) async fn create(&self, options: QueryOptions) -> Result<()> {
        self.local().truncator.clone_from(&options.context_truncator);
        let log = self.write_header(options).await?;
        *lock(&self.0.log) = Some(log);
        Ok(())
    }

    pub(crate) async fn load_or_create(&self, options: QueryOptions) -> Result<()> {
        self.check_options(&options)?;
        self.local().truncator.clone_from(&options.context_truncator);
        match self.load().await {
            Err(error) if error.kind() == ErrorKind::SessionNotFound => {}
            loaded => return loaded,
        }
        match self.create(options).await {
            Err(error) if error.kind() == ErrorKind::Conflict => self.load().await,
            created => created,
        }
    }

    async fn write_header(&self, mut options: QueryOptions) -> Result<Box<Log>> {
        self.check_options(&options)?;
        let history = std::mem::take(&mut options.history);
        let settings = self.settings(options, self.0.agent.read_instructions().await?);
        let header = Header {
            state_version: SESSION_STATE_VERSION,
            created_at: settings.changed_at,
            parent_id: None,
            base_usage: SessionUsageSummary::default(),
            history,
            settings,
        };
        let entry = Committed::Header(Box::new(header.clone())).to_entry()?;
        let write = Write::new(Expect::Absent).log(Edit::Append(vec![entry]));
        Log::begin(header, self.manager().store().write(&self.0.key, write).await?)
    }

    /// Makes the changes to log and journal that `decide` asks for, while no turn is running.
    pub(super) async fn change(
        &self,
        decide: impl Fn(&Log, &Journal) -> Result<(Edit, Edit)>,
    ) -> Result<()> {
        for _ in 0..MAX_RACES {
            let write = self.view(|log, journal| {
                journal.require_free()?;
                let (to_log, to_journal) = decide(log, &journal)?;
                Ok(Write::new(Expect::At(log.revision)).log(to_log).journal(to_journal))
            });
            match self.manager().store().write(&self.0.key, write.await?).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                written => return written.map(drop),
            }
        }
        Err(in_progress(&self.0.key))
    }

    /// Takes the lease for a turn that `prepare` makes of the session's state. It returns the turn,
    /// and the steps that stay in or go into the journal: `None` clears it.
    pub(crate) async fn take<T>(
        &self,
        prepare: impl Fn(&Log, &Journal) -> Result<(T, Option<Vec<Step>>)>,
    ) -> Result<(T, Held)> {
        for _ in 0..MAX_RACES {
            let prepared = self.view(|log, journal| {
                journal.require_free()?;
                let (turn, steps) = prepare(log, &journal)?;
                let opening = match steps {
                    Some(steps) if journal.has_turn() => Opening::Continue(to_entries(&steps)?),
                    steps => Opening::Fresh(to_entries(steps.iter().flatten())?),
                };
                Ok((turn, opening, log.revision))
            });
            let (turn, opening, base) = prepared.await?;
            match Lease::take(self.manager(), &self.0.key, base, opening).await {
                Ok(lease) => return Ok((turn, Held { session: self.clone(), lease, base })),
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) => return Err(error),
            }
        }
        Err(in_progress(&self.0.key))
    }
}

impl Held {
    /// Starts the commit, which finishes even if the returned future is dropped.
    pub(crate) fn commit(
        self,
        turn_id: u64,
        progress: &Progress,
        ledger: Vec<ModelCall>,
        stop_reason: StopReason,
    ) -> impl Future<Output = Result<()>> + use<> {
        let Self { session, lease, base } = self;
        let turn = TurnRecord {
            turn_id,
            input: progress.input.clone(),
            output: progress.output().cloned().collect(),
            usage: Usage::sum(&ledger),
            ledger,
            stop_reason,
            committed_at: SystemTime::now(),
            attempt: lease.owner.clone(),
        };
        let summary = progress.new_summary().cloned().map(Committed::Compaction);
        let written = to_entries(&summary).map(|mut entries| {
            entries.push(turn_entry(turn.clone()));
            lease.commit(entries)
        });
        async move {
            written?.await?;
            // The handle need not read and parse what it has just written.
            if let Some(log) = lock(&session.0.log).as_mut()
                && log_end(log.revision) == log_end(base)
            {
                let items = summary.into_iter().chain([Committed::Turn(Box::new(turn))]);
                items.for_each(|item| log.apply(item));
            }
            Ok(())
        }
    }
}
