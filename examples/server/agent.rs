//! The agent that every route serves.

use std::{path::Path, sync::Arc};

use agentkit::{
    Agent, Decision, FunctionTool, Provider, Result, SessionManager, SubAgent, hook, json,
    ui::ag_ui,
};

use crate::notes;

/// The tag that says which front end started a turn. It is stored, so a resumed turn has it too.
pub(crate) const FRONT_END: &str = "front_end";
pub(crate) const AI_SDK: &str = "ai-sdk";
pub(crate) const AG_UI: &str = "ag-ui";
const LIBRARIAN: &str = "librarian";

pub(crate) fn build(
    provider: Arc<dyn Provider>,
    notes: &Path,
    sessions: SessionManager,
) -> Result<Agent> {
    let librarian = Agent::builder()
        .name(LIBRARIAN)
        .provider(provider.clone())
        .instructions("You look things up in the user's notes, and add to them when asked.")
        .tools(notes::tools(notes))
        .build()?;
    let librarian = SubAgent::new(librarian, "Hands a longer job on the notes to another agent.");
    let no_input = json!({"type": "object", "properties": {}});
    let get_location =
        FunctionTool::client("get_location", "Asks the browser where the user is.", no_input)
            .read_only();

    Agent::builder()
        .id("server")
        .provider(provider)
        .instructions("You are a helpful assistant who can keep notes. You may use Markdown.")
        .tools(notes::tools(notes))
        // These need a client that can show a sub-agent, or run a tool.
        .hook(hook::tools(move |offer, turn| {
            let Some(front_end) = turn.tags().get(FRONT_END) else { return };
            offer.add(librarian.clone());
            if front_end == AI_SDK {
                offer.add(get_location.clone());
            }
        }))
        .hook(ag_ui::client_tools())
        // A suspended turn waits in the store, not in this process. The librarian's own calls come
        // here too, so it may start unasked.
        .approver(|call| async move {
            let is_safe = call.read_only || call.tool_use.name == LIBRARIAN;
            if is_safe { Decision::Allow } else { Decision::Suspend }
        })
        .session_manager(sessions)
        .build()
}
