//! The ways to give Claude a tool in the middle of a conversation. Each leaves the cached prefix, and
//! the thinking that is bound to it, as it was.

use agentkit_core::{
    ToolDefinition,
    kit::{OptionalForm, Writer},
    provider::Request,
};

use crate::{
    Host,
    models::Model,
    tools::{self, StrictRoom},
};

/// The first deferred tool changes the start of the prompt, so one is there from the first request.
/// The model never sees it.
pub(crate) const PLACEHOLDER: &str = r#"{"name":"agentkit_placeholder","description":"Reserved. Never call it.","input_schema":{"type":"object"},"defer_loading":true}"#;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Loading {
    /// A system message holds the definition. The clouds are not known to take this.
    Inline,
    /// The tool is declared as deferred, which is outside the prefix, and a system message names it.
    Reference,
    /// The same for models with no such message, where only a tool's result can name it. That result
    /// can hold nothing else, so it gets a call of its own.
    Result,
}

pub(crate) fn optional_form() -> OptionalForm {
    OptionalForm::new(&[
        "inline-tools",
        "tool-changes",
        "invalid beta flag",
        "tool_addition",
        "tool_definition",
        "tool_reference",
        "defer_loading",
        "role \"system\"",
        "role 'system'",
    ])
}

impl Loading {
    /// The way for a request to which hooks may add tools. Under a thinking budget a turn must begin
    /// with thinking, which a call that the model did not make lacks.
    pub(crate) fn of(
        request: &Request,
        model: Model,
        cloud: Option<Host>,
        has_budget: bool,
    ) -> Option<Self> {
        // The server refuses a request whose tools are all deferred.
        let may_defer = request.added_tools.as_ref()?.len() < request.tools.len();
        match (model.tool_additions, cloud) {
            (true, None) => Some(Self::Inline),
            (true, Some(_)) => may_defer.then_some(Self::Reference),
            (false, _) => (may_defer && !has_budget).then_some(Self::Result),
        }
    }

    pub(crate) fn beta(self) -> Option<&'static str> {
        match self {
            Self::Inline => Some("inline-tools-2026-09-15"),
            Self::Reference => Some("mid-conversation-tool-changes-2026-07-01"),
            Self::Result => None,
        }
    }

    /// Writes the block that adds `tool`, and its entry in `tools` if it needs one.
    pub(crate) fn declare(
        self,
        request: &Request,
        tool: &ToolDefinition,
        room: &mut StrictRoom,
        block: &mut Writer<'_>,
        tools: &mut Writer<'_>,
    ) {
        match self {
            Self::Inline => {
                block.typed("tool_addition").key("tool").typed("tool_definition");
                tools::write_members(block.key("definition").object(), request, tool, room);
                block.end().end().end();
                return;
            }
            Self::Reference => {
                block.typed("tool_addition").key("tool").typed("tool_reference");
                block.field("name", &tool.name).end().end()
            }
            Self::Result => block.typed("tool_reference").field("tool_name", &tool.name).end(),
        };
        tools::write_members(tools.object(), request, tool, room);
        tools.field("defer_loading", true).end();
    }

    /// The messages that carry `blocks`, to stand at `position` after a user's message.
    pub(crate) fn messages(self, blocks: &str, position: usize) -> String {
        match self {
            Self::Inline | Self::Reference => {
                format!(r#",{{"role":"system","content":[{blocks}]}}"#)
            }
            Self::Result => format!(
                r#",{{"role":"assistant","content":[{{"type":"tool_use","id":"load_tools_{position}","name":"load_tools","input":{{}}}}]}},{{"role":"user","content":[{{"type":"tool_result","tool_use_id":"load_tools_{position}","content":[{blocks}]}}]}}"#
            ),
        }
    }
}
