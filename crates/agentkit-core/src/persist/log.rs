//! Folds a session's log into its state, and writes a state back as a log.

use std::{collections::HashMap, sync::Arc, sync::atomic::AtomicBool, time::SystemTime};

use super::{
    format::Committed, format::Header, format::Lane, format::Settings, format::to_entries,
    journal::Journal, manager::check_id, record::SESSION_STATE_VERSION, record::SessionRecord,
    record::SessionState, record::SessionUsageSummary, record::TurnRecord,
};
use crate::context::{compaction::Summary, learned::Learned, refusal};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, history::History, message::StopReason,
};
use crate::state::side_effects::{SideEffect, Untold, side_effects_in};
use crate::storage::{Entry, Revision, SessionKey, Snapshot};

/// A session's committed state at one revision.
pub(crate) struct Log {
    pub(crate) revision: Revision,
    /// Whether the journal is known to be empty at `revision`.
    pub(super) was_idle: AtomicBool,
    pub(crate) settings: Settings,
    pub(crate) history: History,
    pub(crate) summary: Option<Summary>,
    /// The summaries before that one, oldest first, which a rewind can bring back.
    earlier_summaries: Vec<Summary>,
    pub(crate) learned: Learned,
    pub(crate) parent_id: Option<String>,
    pub(crate) created_at: SystemTime,
    pub(crate) updated_at: SystemTime,
    /// When the latest turn was committed, also if that was before a fork.
    pub(crate) last_turn_at: Option<SystemTime>,
    /// The usage before the last fork, and outside turns. It is boxed, since most sessions have none.
    base_usage: Option<Box<SessionUsageSummary>>,
    /// The turns since the last fork.
    pub(crate) turns: Vec<TurnRecord>,
    /// Where the session can be forked: 0 and each turn's id, inherited ones too, with the log's length then.
    pub(crate) turn_ends: Vec<(u64, u64)>,
    /// Where the session can be rewound to: 0 and the ids of the turns in the history, with its length then.
    history_ends: Vec<(u64, usize)>,
    last_turn_id: u64,
    /// The turn that took each of the inbox's messages, by its key.
    pub(crate) keys: HashMap<String, u64>,
    pub(crate) untold: Untold,
    /// The other side effects, each with the turn that shows it or has the note of it.
    told: Vec<(u64, SideEffect)>,
    unknown: Vec<Entry>,
}

/// What a [`SessionRecord`] carries through a rewrite without showing it.
#[derive(Clone, Debug, Default)]
pub(super) struct Retained {
    settings: Option<Settings>,
    untold: Untold,
    /// The summary, with the history that it was written from.
    summary: Option<(Summary, History)>,
    unknown: Vec<Entry>,
}

impl Log {
    /// Brings `log` up to `snapshot`, which was read since its revision. A failure leaves `None`.
    pub(crate) fn update<'a>(
        log: &'a mut Option<Box<Log>>,
        key: &SessionKey,
        snapshot: &Snapshot,
    ) -> Result<&'a mut Log> {
        let earlier = log.take().filter(|_| !snapshot.is_complete());
        let folded = Self::fold(earlier, snapshot).map_err(|error| in_session(key, &error))?;
        Ok(log.insert(folded))
    }

    fn fold(earlier: Option<Box<Log>>, snapshot: &Snapshot) -> Result<Box<Log>> {
        let mut entries = snapshot.log.iter();
        let mut log = match earlier {
            Some(log) => log,
            None => {
                match entries.next().map(|first| Committed::from_entry(first, 0)).transpose()? {
                    Some(Some(Committed::Header(header))) => {
                        Self::begin(*header, snapshot.revision)?
                    }
                    _ => return Err(damaged("the log does not begin with a `session` entry")),
                }
            }
        };
        for entry in entries {
            let index = log.revision.log_len;
            match Committed::from_entry(entry, index)? {
                Some(Committed::Header(_)) => {
                    return Err(Committed::damaged(entry, index, "it belongs at the start"));
                }
                Some(committed) => log.apply(committed),
                None => {
                    log.unknown.push(entry.clone());
                    log.revision.log_len += 1;
                }
            }
        }
        if log.revision.log_len != snapshot.revision.log_len {
            return Err(damaged("the store returned more or fewer log entries than it counts"));
        }
        (log.revision, log.was_idle) = (snapshot.revision, snapshot.journal.is_empty().into());
        Ok(log)
    }

    pub(crate) fn begin(header: Header, revision: Revision) -> Result<Box<Self>> {
        if header.state_version != SESSION_STATE_VERSION {
            let version = header.state_version;
            let message = format!("its state has version {version}; this release reads version 2");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(Box::new(Self {
            revision: Revision { log_len: 1, ..revision },
            was_idle: true.into(),
            updated_at: header.settings.changed_at,
            last_turn_at: None,
            settings: header.settings,
            history_ends: vec![(0, header.history.len())],
            history: header.history,
            summary: None,
            earlier_summaries: Vec::new(),
            learned: Learned::default(),
            parent_id: header.parent_id,
            created_at: header.created_at,
            base_usage: (header.base_usage != SessionUsageSummary::default())
                .then(|| Box::new(header.base_usage)),
            turns: Vec::new(),
            turn_ends: vec![(0, 1)],
            last_turn_id: header.base_usage.turn_count,
            keys: HashMap::new(),
            untold: Untold::default(),
            told: Vec::new(),
            unknown: Vec::new(),
        }))
    }

    pub(crate) fn base_usage(&self) -> SessionUsageSummary {
        self.base_usage.as_deref().copied().unwrap_or_default()
    }

    pub(crate) fn apply(&mut self, committed: Committed) {
        self.revision.log_len += 1;
        match committed {
            Committed::Header(_) => {}
            Committed::Settings(settings) => {
                self.updated_at = settings.changed_at;
                self.settings = *settings;
            }
            Committed::Turn(mut turn) => {
                if turn.stop_reason == StopReason::REFUSAL {
                    refusal::mark_last_reply(&mut turn.output);
                }
                self.updated_at = self.updated_at.max(turn.committed_at);
                self.last_turn_at = Some(turn.committed_at);
                let turn_start = self.history.len();
                self.history.extend(turn.messages().cloned());
                self.turn_ends.push((turn.turn_id, self.revision.log_len));
                self.history_ends.push((turn.turn_id, self.history.len()));
                self.last_turn_id = turn.turn_id;
                self.keys.extend(turn.keys.iter().map(|key| (key.clone(), turn.turn_id)));
                self.follow_side_effects(&turn, turn_start);
                self.turns.push(*turn);
            }
            Committed::Compaction(summary) => {
                self.earlier_summaries.extend(self.summary.replace(summary))
            }
            Committed::Rewind(rewind) => self.replace_history(self.history.first(rewind.messages)),
            Committed::SideEffects(untold) => self.untold = untold,
            Committed::Spend(usage) => {
                self.base_usage.get_or_insert_default().usage.accumulate(*usage)
            }
            Committed::Limits(limits) => self.learned.insert(limits),
            Committed::Fork(fork) => {
                self.base_usage =
                    Some(Box::new(self.base_usage().plus(&std::mem::take(&mut self.turns))));
                self.keys.clear();
                self.parent_id = Some(fork.parent_id);
                (self.created_at, self.updated_at) = (fork.created_at, fork.created_at);
            }
            Committed::History(history) => {
                self.replace_history(refusal::carry_marks(&self.history, history))
            }
        }
    }

    /// A turn shows its own side effects, and has the note of the untold ones, unless views leave it out.
    fn follow_side_effects(&mut self, turn: &TurnRecord, turn_start: usize) {
        // A rewrite stores the untold side effects of rewound turns by themselves.
        let positions = if turn.rewound { Some(&[][..]) } else { turn.side_effects.as_deref() };
        let shown =
            self.untold.take().into_iter().chain(side_effects_in(turn.output.iter(), positions));
        self.told.extend(shown.map(|effect| (turn.turn_id, effect)));
        if self.history.refusals().last().is_some_and(|at| *at >= turn_start)
            && let Some(hidden_from) = refusal::refused_tail(&self.history)
            && let Some((last_shown, _)) =
                self.history_ends.iter().find(|(_, end)| *end >= hidden_from)
        {
            self.untell_after(*last_shown);
            if turn.stop_reason != StopReason::STOPPED {
                self.untold.forget_details();
            }
        }
    }

    fn untell_after(&mut self, turn_id: u64) {
        let kept = self.told.partition_point(|(shown_in, _)| *shown_in <= turn_id);
        let later = self.untold.take();
        self.untold.extend(self.told.drain(kept..).map(|(_, effect)| effect).chain(later));
    }

    /// A history that ends where an earlier turn did is a rewind. Any other is an edit.
    fn replace_history(&mut self, history: History) {
        let end = self.history_ends.iter().position(|(_, len)| *len == history.len());
        if let Some(kept) = end.filter(|_| self.history.starts_with(&history)) {
            let turn_id = self.history_ends[kept].0;
            self.history_ends.truncate(kept + 1);
            self.untell_after(turn_id);
            self.turn_ends.retain(|(id, _)| *id <= turn_id);
            self.turns.iter_mut().for_each(|turn| turn.rewound |= turn.turn_id > turn_id);
            self.earlier_summaries.extend(self.summary.take());
            self.earlier_summaries.retain(|summary| summary.covers <= history.len());
            let mut cleared_at = 0;
            for summary in &mut self.earlier_summaries {
                if summary.cleared_at <= history.len() {
                    cleared_at = summary.cleared_at;
                }
                summary.cleared_at = cleared_at;
            }
            self.summary = self.earlier_summaries.pop();
        } else {
            // An earlier state would lack what the edit added, and have what it removed.
            self.turn_ends.clear();
            self.earlier_summaries.clear();
            (self.history_ends, self.summary) = (vec![(self.last_turn_id, history.len())], None);
        }
        self.history = history;
    }

    /// The history without the turns after `turn_id`, unless no such state can be told.
    pub(crate) fn history_up_to(&self, turn_id: u64) -> Option<History> {
        let (_, len) = self.history_ends.iter().rfind(|(id, _)| *id <= turn_id)?;
        (turn_id <= self.last_turn_id).then(|| self.history.first(*len))
    }

    pub(crate) fn next_turn_id(&self) -> u64 {
        self.last_turn_id.saturating_add(1)
    }

    pub(crate) fn state(&self) -> SessionState {
        let (history, options) = (self.history.clone(), self.settings.options.clone());
        SessionState { version: SESSION_STATE_VERSION, history, options }
    }

    fn into_record(self, key: &SessionKey) -> SessionRecord {
        SessionRecord {
            agent_id: key.agent_id.clone(),
            session_id: key.session_id.clone(),
            state: self.state(),
            parent_id: self.parent_id,
            created_at: self.created_at,
            updated_at: self.updated_at,
            instructions: self.settings.instructions.as_deref().map(str::to_owned),
            base_usage: self.base_usage.map(|usage| *usage).unwrap_or_default(),
            turns: self.turns,
            retained: Retained {
                settings: Some(self.settings),
                untold: self.untold,
                summary: self.summary.map(|summary| (summary, self.history)),
                unknown: self.unknown,
            },
        }
    }
}

impl SessionRecord {
    /// Folds a snapshot that holds the whole log.
    pub(crate) fn from_snapshot(key: &SessionKey, snapshot: &Snapshot) -> Result<Self> {
        let mut log = Log::fold(None, snapshot).map_err(|error| in_session(key, &error))?;
        if let Some(untold) = Journal::new(key, snapshot.journal.clone()).untold_if_dropped(&log) {
            log.untold = untold;
        }
        // The record does not show them, so a redaction could not remove a text from them.
        log.untold.forget_details();
        Ok(log.into_record(key))
    }

    pub(crate) fn to_log(&self) -> Result<Vec<Entry>> {
        check_id("agent", &self.agent_id)?;
        check_id("session", &self.session_id)?;
        let SessionState { history, options, .. } = &self.state;
        options.clone().history(history.clone()).check()?;

        let of_turns: History = self.turns.iter().flat_map(TurnRecord::messages).cloned().collect();
        let before_turns = history.len().saturating_sub(of_turns.len());
        let ends_with_turns = history.iter_from(before_turns).eq(of_turns.iter());
        let in_header = if ends_with_turns { before_turns } else { 0 };
        let read = self.retained.settings.as_ref();
        let same_model = read.filter(|read| read.options.model == options.model);
        let same_text =
            read.filter(|read| read.instructions.as_deref() == self.instructions.as_deref());
        let mut log = vec![Committed::Header(Box::new(Header {
            state_version: SESSION_STATE_VERSION,
            created_at: self.created_at,
            parent_id: self.parent_id.clone(),
            base_usage: self.base_usage,
            history: history.iter().take(in_header).cloned().collect(),
            settings: Settings {
                changed_at: self.updated_at,
                instructions: self.instructions.as_deref().map(Arc::from),
                agent_bytes: same_text.and_then(|read| read.agent_bytes),
                pinned: same_text.map_or(self.instructions.is_some(), |read| read.pinned),
                provider: same_model.and_then(|read| read.provider.clone()),
                options: options.clone(),
            },
        }))];
        let turns = self.turns.iter().map(|turn| TurnRecord { failure: None, ..turn.clone() });
        log.extend(turns.map(|turn| Committed::Turn(Box::new(turn))));
        if !self.retained.untold.is_empty() {
            log.push(Committed::SideEffects(self.retained.untold.clone()));
        }
        if !ends_with_turns {
            log.push(Committed::History(history.clone()));
        }
        // A summary of messages that were edited since would bring back what was removed.
        if let Some((summary, source)) = &self.retained.summary
            && history.iter().take(summary.covers).eq(source.iter().take(summary.covers))
            && summary.fits(history)
        {
            let cleared_at = if history.starts_with(source) { summary.cleared_at } else { 0 };
            log.push(Committed::Compaction(Summary { cleared_at, ..summary.clone() }));
        }
        let mut entries = to_entries(&log)?;
        entries.extend(self.retained.unknown.iter().cloned());
        Ok(entries)
    }
}

/// The part of a revision that is equal in two revisions exactly when their logs are the same.
pub(crate) fn log_end(revision: Revision) -> (u64, u64) {
    (revision.epoch, revision.log_len)
}

fn damaged(fault: &str) -> Error {
    Error::new(ErrorKind::Store, fault)
}

pub(crate) fn in_session(key: &SessionKey, error: &Error) -> Error {
    Error::new(error.kind(), format!("{key} cannot be loaded: {error}"))
}
