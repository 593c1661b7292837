//! Reads a session's journal: who holds the lease, and what an unfinished turn has done.

use std::{borrow::Cow, sync::Mutex, time::Duration, time::SystemTime};

use super::{
    format::Claim, format::Committed, format::Lane, format::LeaseEntry, format::to_entries,
    log::Log, log::in_session, log::log_end,
};
use crate::context::compaction::Summary;
use crate::data::{
    error::Error, error::ErrorKind, error::Result, history::History, usage::ModelCall,
};
use crate::state::{
    side_effects::Untold, side_effects::side_effects_in, step::Step, turn::TurnState,
};
use crate::storage::{Entry, SessionKey};
use crate::util::sync::lock;

pub(crate) struct Journal<'a> {
    key: &'a SessionKey,
    entries: Cow<'a, [Entry]>,
    folded: Option<&'a Mutex<Option<Folded>>>,
}

/// What a journal's first entries gave, on top of the log with this end.
pub(super) struct Folded {
    log_end: (u64, u64),
    entries: usize,
    turn: Recovered,
}

/// An unfinished turn, rebuilt from its steps.
#[derive(Clone)]
pub(crate) struct Recovered {
    pub(crate) state: TurnState,
    pub(crate) ledger: Vec<ModelCall>,
    /// How many of those rows an earlier attempt has reported to telemetry.
    pub(crate) reported_rows: usize,
}

/// How many entries of each sort a journal has.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub(super) leases: usize,
    pub(super) steps: usize,
    /// Whether any step may bear on what the session knows of its side effects.
    pub(super) has_evidence: bool,
}

impl Counts {
    pub(super) fn plus(self, entries: &[Entry]) -> Self {
        let leases = entries.iter().filter(|entry| is_lease(entry)).count();
        let has_evidence = self.has_evidence
            || entries.iter().any(|entry| ["tool_start", "refusal"].contains(&entry.kind()));
        Self {
            leases: self.leases + leases,
            steps: self.steps + entries.len() - leases,
            has_evidence,
        }
    }
}

impl<'a> Journal<'a> {
    pub(crate) fn new(key: &'a SessionKey, entries: Vec<Entry>) -> Self {
        Self { key, entries: entries.into(), folded: None }
    }

    /// A journal whose fold goes on from `folded`, and is left there.
    pub(super) fn known(
        key: &'a SessionKey,
        entries: &'a [Entry],
        folded: &'a Mutex<Option<Folded>>,
    ) -> Self {
        Self { key, entries: entries.into(), folded: Some(folded) }
    }

    pub(super) fn counts(&self) -> Counts {
        Counts::default().plus(&self.entries)
    }

    pub(crate) fn claim(&self) -> Result<Option<Claim>> {
        let latest = self.entries.iter().enumerate().rfind(|(_, entry)| is_lease(entry));
        let Some((index, entry)) = latest else { return Ok(None) };
        let entry = LeaseEntry::from_entry(entry, index as u64);
        Ok(entry.map_err(|e| in_session(self.key, &e))?.map(|LeaseEntry::Claim(claim)| claim))
    }

    /// How much longer the lease lasts, if one is held.
    pub(crate) fn held_for(&self) -> Result<Option<Duration>> {
        Ok(self.claim()?.and_then(|claim| claim.expires_at.duration_since(SystemTime::now()).ok()))
    }

    pub(crate) fn require_free(&self) -> Result<()> {
        self.held_for()?.map_or(Ok(()), |left| Err(in_progress(self.key).with_retry_after(left)))
    }

    pub(crate) fn has_turn(&self) -> bool {
        self.entries.iter().any(|entry| entry.is_required() && !is_lease(entry))
            && !self.is_provisional()
    }

    pub(super) fn is_provisional(&self) -> bool {
        matches!(self.claim(), Ok(Some(claim)) if claim.provisional)
    }

    pub(crate) fn require_no_turn(&self) -> Result<()> {
        if !self.has_turn() {
            return Ok(());
        }
        let message =
            format!("{} has an unfinished turn; resume, keep or discard it first", self.key);
        Err(Error::new(ErrorKind::TurnPending, message))
    }

    /// The entries without the leases, which mean nothing to another store.
    pub(super) fn into_steps(self) -> Vec<Entry> {
        self.entries.into_owned().into_iter().filter(|entry| !is_lease(entry)).collect()
    }

    pub(crate) fn recover(&self, log: &Log) -> Result<Option<Recovered>> {
        if self.is_provisional() {
            return Ok(None);
        }
        let (log_end, entries) = (log_end(log.revision), self.entries.len());
        let earlier = self.folded.and_then(|folded| lock(folded).take());
        let earlier = earlier.filter(|it| it.log_end == log_end && it.entries <= entries);
        let (earlier, known) = earlier.map_or((None, 0), |it| (Some(it.turn), it.entries));
        let turn = self.fold_after(earlier, known, &log.history, log.summary.as_ref());
        let turn = turn.map_err(|error| in_session(self.key, &error))?;
        if let Some(folded) = self.folded {
            *lock(folded) = turn.clone().map(|turn| Folded { log_end, entries, turn });
        }
        turn.map(|turn| self.with_reported_rows(turn)).transpose()
    }

    /// An attempt that gave its lease back has reported every row. One that was killed has not.
    fn with_reported_rows(&self, mut turn: Recovered) -> Result<Recovered> {
        if self.claim()?.is_none_or(|claim| claim.expires_at == SystemTime::UNIX_EPOCH) {
            turn.reported_rows = turn.ledger.len();
        }
        Ok(turn)
    }

    /// The model calls that a killed process has not reported, whether or not its turn can be resumed.
    /// Like [`untold_if_dropped`](Self::untold_if_dropped), it reads what it can of a damaged turn.
    pub(crate) fn unreported_calls(&self) -> Vec<ModelCall> {
        let (mut calls, mut reported) = (Vec::new(), 0);
        if matches!(self.claim(), Ok(Some(claim)) if claim.expires_at != SystemTime::UNIX_EPOCH) {
            for step in self.entries.iter().filter_map(|entry| Step::parse(entry)?.ok()) {
                match step {
                    Step::Spend(rows) => calls.extend(rows),
                    Step::Reported(rows) => reported = rows,
                    _ => {}
                }
            }
        }
        calls.split_off(reported.min(calls.len()))
    }

    /// The session's untold side effects once this journal is dropped, if it changes them. It reads
    /// the steps as far as they make sense, since a damaged turn can be discarded too.
    pub(super) fn untold_if_dropped(&self, log: &Log) -> Option<Untold> {
        if !self.counts().has_evidence {
            return None;
        }
        let mut steps = self.entries.iter().filter_map(|entry| Step::parse(entry)?.ok());
        let Step::Start(start) = steps.next()? else { return None };
        let mut state = TurnState::new(History::new(), None, start);
        steps.filter(|step| !matches!(step, Step::Compaction(_))).all(|step| state.apply(step));
        state.interrupt();
        let mut untold = log.untold.clone();
        untold.extend(side_effects_in(state.output(), Some(&state.side_effects)));
        if state.was_refused {
            untold.forget_details();
        }
        (!untold.is_empty() && (state.was_refused || !state.side_effects.is_empty()))
            .then_some(untold)
    }

    /// The log's entries that keep what the session must know of this journal.
    pub(super) fn settlement(&self, log: &Log) -> Result<Vec<Entry>> {
        to_entries(&self.untold_if_dropped(log).map(Committed::SideEffects))
    }

    /// Applies the entries after the first `known` to the turn that is `recovered` so far.
    pub(super) fn fold_after(
        &self,
        mut recovered: Option<Recovered>,
        known: usize,
        history: &History,
        summary: Option<&Summary>,
    ) -> Result<Option<Recovered>> {
        let entries = (0..).zip(&*self.entries).skip(known);
        for (index, entry) in entries.filter(|(_, entry)| !is_lease(entry)) {
            let Some(step) = Step::from_entry(entry, index)? else { continue };
            let turn = match (&step, &mut recovered) {
                (Step::Start(start), None) => recovered.insert(Recovered {
                    state: TurnState::new(history.clone(), summary.cloned(), start.clone()),
                    ledger: Vec::new(),
                    reported_rows: 0,
                }),
                (Step::Start(_), Some(_)) | (_, None) => {
                    return Err(Step::damaged(entry, index, "it is out of order"));
                }
                (_, Some(turn)) => turn,
            };
            match &step {
                Step::Spend(rows) => turn.ledger.extend(rows.iter().cloned()),
                Step::Reported(rows) => turn.reported_rows = *rows,
                _ => {}
            }
            if !turn.state.apply(step) {
                return Err(Step::damaged(entry, index, "it does not fit the steps before it"));
            }
        }
        Ok(recovered)
    }
}

pub(super) fn is_lease(entry: &Entry) -> bool {
    entry.kind() == "lease"
}

pub(super) fn in_progress(key: &SessionKey) -> Error {
    let message = format!("another turn is running on {key}; wait for it to end");
    Error::new(ErrorKind::TurnInProgress, message)
}
