//! A sub-agent's suspended turn, stored inside an entry of its caller's journal.

use super::{export::Exported, format::to_entries, journal::Journal};
use crate::data::{
    approval::SuspendedChild, error::Error, error::ErrorKind, error::Result, history::History,
};
use crate::state::turn_state::TurnState;
use crate::storage::SessionKey;

/// The child's steps are kept in the form that an export gives a journal.
pub(crate) fn suspend(agent_id: &str, state: &TurnState) -> Result<SuspendedChild> {
    let entries = to_entries(&state.steps())?;
    let steps: Vec<_> = entries.iter().map(Exported::new).collect();
    Ok(SuspendedChild {
        agent_id: agent_id.to_owned(),
        steps: serde_json::value::to_raw_value(&steps).map_err(damaged)?,
        approval: state.approval().cloned(),
        deferred: state.deferred(),
    })
}

pub(crate) fn recover(agent_id: &str, child: &SuspendedChild) -> Result<TurnState> {
    if child.agent_id != agent_id {
        let stored = &child.agent_id;
        return Err(Error::config(format!(
            "the suspended sub-agent was {stored:?}, but its tool runs {agent_id:?}"
        )));
    }
    let steps: Vec<Exported> = serde_json::from_str(child.steps.get()).map_err(damaged)?;
    let entries = steps.into_iter().map(Exported::into_entry).collect::<Result<_>>()?;
    let recovered =
        Journal::new(&SessionKey::new(agent_id, ""), entries).fold(&History::new(), None)?;
    recovered.map(|turn| turn.state).ok_or_else(|| damaged("there are none"))
}

fn damaged(fault: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Store, format!("a suspended sub-agent's steps are damaged: {fault}"))
}
