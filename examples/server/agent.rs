//! The agent that every route serves.

use std::sync::Arc;

use agentkit::{
    Agent, Decision, FunctionTool, Hook, Provider, Result, SessionManager, SubAgent,
    hook::{self, Verdict},
    json,
    ui::ag_ui,
};

use crate::{Options, notes};

/// The tag that says which front end started a turn. It is stored, so a resumed turn has it too.
pub(crate) const FRONT_END: &str = "front_end";
pub(crate) const AI_SDK: &str = "ai-sdk";
pub(crate) const AG_UI: &str = "ag-ui";
const LIBRARIAN: &str = "librarian";

pub(crate) fn build(
    provider: Arc<dyn Provider>,
    options: &Options,
    sessions: SessionManager,
) -> Result<Agent> {
    let with_notes = || {
        let builder =
            Agent::builder().provider(provider.clone()).tools(notes::tools(&options.notes));
        match options.forbid.clone() {
            Some(phrase) => builder.hook(guardrail(phrase)),
            None => builder,
        }
    };
    let librarian = with_notes()
        .name(LIBRARIAN)
        .instructions("You look things up in the user's notes, and add to them when asked.")
        .build()?;
    let librarian = SubAgent::new(librarian, "Hands a longer job on the notes to another agent.");
    let no_input = json!({"type": "object", "properties": {}});
    let get_location =
        FunctionTool::client("get_location", "Asks the browser where the user is.", no_input)
            .read_only();

    let staff_approve = options.staff_approve;
    with_notes()
        .id("server")
        .instructions("You are a helpful assistant who can keep notes. You may use Markdown.")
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
        .approver(move |call| async move {
            if call.read_only || call.tool_use.name == LIBRARIAN {
                Decision::Allow
            } else if staff_approve {
                Decision::Suspend
            } else {
                Decision::AskUser
            }
        })
        .session_manager(sessions)
        .build()
}

/// With such a hook, clients get each reply only once it is accepted.
fn guardrail(phrase: String) -> impl Hook {
    hook::after_model(move |reply, _| {
        std::future::ready(Ok(match reply.message.text().contains(&phrase) {
            true => Verdict::Retry(format!("Answer again, and do not say {phrase:?}.")),
            false => Verdict::Accept,
        }))
    })
}
