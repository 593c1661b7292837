//! Entries as JSON: a whole session, or a suspended sub-agent's steps inside its caller's journal.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, value::RawValue};

use super::{journal::Journal, journal::Recovered, log::Log};
use crate::data::{
    approval::SuspendedChild, error::Error, error::ErrorKind, error::Result, history::History,
};
use crate::state::turn::TurnState;
use crate::storage::{Edit, Entry, Expect, Revision, SessionKey, Snapshot, Write};
use crate::util::memo::Memo;

const FORMAT: &str = "agentkit-session";
const VERSION: u32 = 1;

#[derive(Deserialize)]
struct Label {
    format: String,
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Export<'a> {
    format: String,
    version: u32,
    agent_id: String,
    session_id: String,
    #[serde(borrow)]
    log: Vec<Exported<'a>>,
    #[serde(borrow)]
    journal: Vec<Exported<'a>>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    metadata: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct Exported<'a> {
    kind: String,
    version: u32,
    required: bool,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    data: Option<&'a RawValue>,
    /// In place of `data`, for an entry of another writer that is not JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
}

impl<'a> Exported<'a> {
    fn new(entry: &'a Entry) -> Self {
        let json = serde_json::from_slice::<Option<&RawValue>>(entry.data()).ok().flatten();
        let data = json.filter(|json| json.get().len() == entry.data().len());
        Self {
            kind: entry.kind().to_owned(),
            version: entry.version(),
            required: entry.is_required(),
            base64: data.is_none().then(|| STANDARD.encode(entry.data())),
            data,
        }
    }

    fn into_entry(self) -> Result<Entry> {
        let decoded = self.base64.and_then(|text| STANDARD.decode(text).ok());
        let data = self.data.map(|json| json.get().into()).or(decoded);
        let data =
            data.ok_or_else(|| not_an_export(format!("a `{}` entry has no data", self.kind)))?;
        Ok(Entry::new(self.kind, self.version, self.required, data))
    }
}

/// The export of a session, from a snapshot of all of it.
pub(super) fn export(
    key: &SessionKey,
    snapshot: Snapshot,
    metadata: Map<String, Value>,
) -> Result<String> {
    let journal = Journal::new(key, snapshot.journal.clone());
    let mut log = snapshot.log.clone();
    if journal.is_provisional() {
        log.extend(journal.settlement(Log::update(&mut None, key, &snapshot)?)?);
    }
    let journal = if journal.is_provisional() { Vec::new() } else { journal.into_steps() };
    let export = Export {
        format: FORMAT.into(),
        version: VERSION,
        agent_id: key.agent_id.clone(),
        session_id: key.session_id.clone(),
        log: log.iter().map(Exported::new).collect(),
        journal: journal.iter().map(Exported::new).collect(),
        metadata,
    };
    serde_json::to_string(&export)
        .map_err(|fault| Error::new(ErrorKind::Store, format!("{key} cannot be exported: {fault}")))
}

/// The exported id, the write that creates the session, and its metadata.
/// The session is folded once here, so that a damaged export is refused.
pub(crate) fn parse_export(json: &str) -> Result<(String, Write, Map<String, Value>)> {
    let json = json.trim_start_matches('\u{feff}');
    let Label { format, version } = serde_json::from_str(json).map_err(not_an_export)?;
    if format != FORMAT {
        return Err(not_an_export(format!("its format is {format:?}")));
    }
    if version != VERSION {
        let message = format!("the export has version {version}; upgrade agentkit to read it");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let export: Export = serde_json::from_str(json).map_err(not_an_export)?;
    let entries = |lane: Vec<Exported>| -> Result<Vec<Entry>> {
        lane.into_iter().map(Exported::into_entry).collect()
    };
    let (log, journal) = (entries(export.log)?, entries(export.journal)?);
    let key = SessionKey::new(export.agent_id, export.session_id);
    let snapshot = Snapshot::new(Revision::new(0, 0, log.len() as u64), log, journal);

    let mut folded = None;
    let folded = Log::update(&mut folded, &key, &snapshot)?;
    folded.history.check_pairing().map_err(not_an_export)?;
    let journal = Journal::new(&key, snapshot.journal);
    journal.recover(folded)?;
    let write = Write::new(Expect::Absent).log(Edit::Append(snapshot.log));
    let write = write.journal(Edit::Append(journal.into_steps()));
    Ok((key.session_id, write, export.metadata))
}

fn not_an_export(fault: impl std::fmt::Display) -> Error {
    Error::invalid_request(format!("this is not a whole agentkit session export: {fault}"))
}

/// What a sub-agent leaves with its caller: its new `steps`, and what it waits for.
pub(crate) fn suspend_child(
    agent_id: &str,
    state: &TurnState,
    steps: &[Entry],
    continues: bool,
) -> Result<SuspendedChild> {
    let steps: Vec<_> = steps.iter().map(Exported::new).collect();
    Ok(SuspendedChild {
        agent_id: agent_id.to_owned(),
        steps: serde_json::value::to_raw_value(&steps).map_err(damaged_child)?,
        continues,
        approval: state.approval().cloned(),
        deferred: state.deferred(),
        folded: Memo::default(),
    })
}

pub(crate) fn recover_child(
    agent_id: &str,
    suspensions: &[Arc<SuspendedChild>],
) -> Result<TurnState> {
    if let Some(other) = suspensions.iter().find(|child| child.agent_id != agent_id) {
        let stored = &other.agent_id;
        return Err(Error::config(format!(
            "the suspended sub-agent was {stored:?}, but its tool runs {agent_id:?}"
        )));
    }
    let (mut earlier, mut unread) = (None, Vec::new());
    for child in suspensions.iter().rev() {
        earlier = child.folded.take::<Recovered>().map(|turn| *turn);
        if earlier.is_some() {
            break;
        }
        let steps: Vec<Exported> =
            serde_json::from_str(child.steps.get()).map_err(damaged_child)?;
        unread.push(steps);
    }
    let entries = unread.into_iter().rev().flatten().map(Exported::into_entry);
    let key = SessionKey::new(agent_id, "");
    let journal = Journal::new(&key, entries.collect::<Result<_>>()?);
    let turn = journal.fold_after(earlier, 0, &History::new(), None)?;
    let (turn, last) =
        turn.zip(suspensions.last()).ok_or_else(|| damaged_child("there are none"))?;
    let state = turn.state.clone();
    last.folded.put(Box::new(turn));
    Ok(state)
}

fn damaged_child(fault: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Store, format!("a suspended sub-agent's steps are damaged: {fault}"))
}
