//! A call that waits for the user, with all that they need to decide.

use std::sync::Arc;

use agentkit_core::{ApprovalRequest, Decision, Hook, Preview, ToolError};
use futures::future::BoxFuture;
use tokio::sync::Mutex;

use crate::{ApplyPatch, Bash, Edit, Permissions, Workspace, Write, input::patch};

/// A call that the rules leave to the user. It prints as a plain question.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Question {
    /// The call.
    pub call: ApprovalRequest,
    /// What its tool says that it will do, with the text of each file before and after.
    pub preview: Option<Preview>,
    /// What a command asks for beyond its sandbox, as a sentence. The user must see it.
    pub access: Option<String>,
    /// Whether a rule, a protected file or the tool demands a person, so that no answer for the
    /// whole tool can stand in for one.
    pub is_required: bool,
    /// The narrowest rule to [allow](Permissions::allow) if the user answers "always".
    pub rule: Option<String>,
    /// The parts of a command that no rule allows.
    pub unallowed_parts: Vec<String>,
}

impl Question {
    /// The decision that lets the call run, with its [`access`](Self::access), which a plain
    /// [`Decision::Allow`] does not grant.
    pub fn approve(&self) -> Decision {
        Bash::grant(&self.call.tool_use)
    }

    /// These rules, with `decide` for their questions.
    pub(super) fn route(
        workspace: Workspace,
        rules: Permissions,
        decide: impl Fn(Self) -> BoxFuture<'static, Decision> + Send + Sync + 'static,
    ) -> Permissions {
        let shared = Arc::new((workspace, rules.clone(), decide, Mutex::new(())));
        rules.on_ask(move |call| {
            let shared = Arc::clone(&shared);
            async move {
                let (workspace, rules, decide, asking) = &*shared;
                // With two questions open in a terminal, a "yes" could go to the wrong one.
                let _asking = asking.lock().await;
                match Self::new(call, workspace, rules).await {
                    Ok(question) => decide(question).await,
                    Err(fault) => Decision::Deny(fault.to_string()),
                }
            }
        })
    }

    /// Fails for a change that cannot work, which is not worth the user's time.
    async fn new(
        call: ApprovalRequest,
        workspace: &Workspace,
        rules: &Permissions,
    ) -> Result<Self, ToolError> {
        let (tool, input) = (call.tool_use.name.as_str(), &call.input);
        let lenient = rules.clone().allow_unmatched(true);
        let is_required = !matches!(lenient.before_tool(&call).await, Ok(Decision::Allow));
        let preview = call.preview().await;
        // An error can quote the file, so for one that needs a person it waits for their answer.
        if !is_required && preview.as_ref().is_some_and(|preview| preview.changes.is_empty()) {
            match tool {
                "Write" => drop(Write::new(workspace).preview(input.clone()).await?),
                "Edit" => drop(Edit::new(workspace).preview(input.clone()).await?),
                patch::TOOL_NAME => drop(ApplyPatch::new(workspace).preview(input.clone()).await?),
                _ => {}
            }
        }
        let command = input["command"].as_str().filter(|_| tool == "Bash");
        Ok(Self {
            access: Bash::requested_access(&call.tool_use),
            rule: rules.rule_for(tool, input).filter(|_| !call.needs_approval),
            unallowed_parts: command.map(|text| rules.unallowed_parts(text)).unwrap_or_default(),
            is_required,
            preview,
            call,
        })
    }
}

/// The input is shown as JSON, which escapes line breaks and terminal codes.
impl std::fmt::Display for Question {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Allow {} {}?", self.call.tool_use.name, self.call.input)?;
        self.access.iter().try_for_each(|access| write!(f, " {}", access.escape_debug()))
    }
}
