//! One value that makes an agent a coding agent.

mod builder;
mod question;
mod surroundings;

use std::{fmt, sync::Arc};

use agentkit_core::{Agent, AgentBuilder, Decision, Hook, Result, SubAgent, Tool, hook};

use self::surroundings::Surroundings;
pub use self::{builder::ToolboxBuilder, question::Question};
use crate::{
    ApplyPatch, Checkpoints, Mcp, NestedInstructions, Permissions, Skills, ToolSearch, Workspace,
};

const TASK: &str = "Task";
const TASK_DESCRIPTION: &str = "Hands a task to a sub-agent that has your other tools and a fresh \
    context, and returns its final report. Use it for a long search or a job that stands alone. \
    The calls of one reply run side by side, so give each its own files to change.";
const TASK_INSTRUCTIONS: &str = "You are a coding agent that does one task for another. Use the \
    tools to work on files. The other agent sees only your last reply, so put all findings there.";

/// All that a coding agent needs, set up safely: the tools and their sandbox, rules, skills, MCP
/// servers, tool search, a `Task` sub-agent, checkpoints, and the project's and the user's
/// instructions. It needs Unix and the features `mcp`, `permissions` and `skills`.
///
/// ```no_run
/// # async fn run() -> agentkit_core::Result<()> {
/// use agentkit_core::Agent;
/// use agentkit_tools::{Toolbox, Workspace};
///
/// let toolbox = Toolbox::builder(&Workspace::open(".")?)?.allow_unmatched(true).start().await?;
/// let agent = toolbox.equip(Agent::builder)?.build()?;
/// println!("{}", agent.default_session().stream("Fix the failing test.").finish().await?.text);
/// toolbox.close().await;
/// # Ok(()) }
/// ```
///
/// Clones share the rules, servers, sandboxes and checkpoints.
#[derive(Clone)]
pub struct Toolbox {
    project: Option<Project>,
    /// With the program's way of asking.
    permissions: Permissions,
    mcp: Mcp,
    allowed_tools: Option<Vec<String>>,
    warnings: Vec<String>,
}

/// The part of a toolbox that needs a root.
#[derive(Clone)]
struct Project {
    workspace: Workspace,
    tools: Vec<Arc<dyn Tool>>,
    skills: Skills,
    checkpoints: Checkpoints,
    surroundings: Surroundings,
}

impl Toolbox {
    /// Reads the project's settings. It starts nothing, and what the project would allow or run waits for
    /// [`trust_project`](ToolboxBuilder::trust_project).
    ///
    /// # Errors
    /// As [`Permissions::load`].
    pub fn builder(workspace: &Workspace) -> Result<ToolboxBuilder> {
        Ok(ToolboxBuilder::new(workspace, Permissions::load(workspace)?, true))
    }

    /// As [`builder`](Self::builder), for an agent whose only tools are those of MCP servers. It
    /// reads no file of the project, and `workspace` only anchors the paths in rules.
    pub fn for_servers(workspace: &Workspace) -> ToolboxBuilder {
        ToolboxBuilder::new(workspace, Permissions::new(workspace), false)
    }

    /// Gives an agent the tools and hooks, in the order that they need. `plain` is called for it and
    /// for its `Task` sub-agent, so it sets what both share, such as the provider and the model.
    /// Set the instructions and the sessions on the builder that is returned.
    ///
    /// # Errors
    /// As [`AgentBuilder::build`], for the sub-agent.
    pub fn equip<A>(&self, plain: impl Fn() -> AgentBuilder<A>) -> Result<AgentBuilder<A>>
    where
        A: From<Agent> + Into<Agent>,
    {
        let Some(project) = &self.project else {
            return Ok(self.add_tools(plain(), self.permissions.clone()));
        };
        // A sub-agent needs the rules only to hide the tools that they deny. Its calls go on to its
        // caller's hooks, which ask the questions.
        let silent = self.permissions.clone().on_ask(|_| async { Decision::Allow });
        let task = self.add_tools(plain(), silent).name(TASK).instructions(TASK_INSTRUCTIONS);
        let task = SubAgent::new(task.build()?, TASK_DESCRIPTION).parallel();
        let agent = plain().hook(project.checkpoints.clone());
        Ok(self.add_tools(agent, self.permissions.clone()).tool(task))
    }

    fn add_tools<A: From<Agent>>(
        &self,
        mut agent: AgentBuilder<A>,
        permissions: Permissions,
    ) -> AgentBuilder<A> {
        if let Some(Project { workspace, tools, skills, surroundings, .. }) = self.project.clone() {
            agent = agent
                .workspace(workspace.root())
                .tools(tools)
                .hook(surroundings)
                .hook(patches_by_model(&workspace))
                .hook(skills)
                .hook(NestedInstructions::new(&workspace));
        }
        // Rules hide tools, and search hides what is left, so both follow the hooks that add them.
        agent = agent.hook(self.mcp.clone()).hook(permissions);
        match self.allowed_tools.clone() {
            Some(names) => agent.hook(hook::tools(move |offer, _| {
                offer.retain(|tool| names.contains(&tool.name));
            })),
            None => agent.hook(ToolSearch::new()),
        }
    }

    /// What in the settings, skills and servers is broken or not applied. Show these to the user.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The rules. One that is added applies from the next call.
    pub fn permissions(&self) -> &Permissions {
        &self.permissions
    }

    /// The MCP servers.
    pub fn mcp(&self) -> &Mcp {
        &self.mcp
    }

    /// For undoing a turn. `None` if the toolbox is only [for servers](Self::for_servers).
    pub fn checkpoints(&self) -> Option<&Checkpoints> {
        self.project.as_ref().map(|project| &project.checkpoints)
    }

    /// Finishes the last checkpoint, and gives the MCP servers time to exit.
    pub async fn close(&self) {
        if let Some(checkpoints) = self.checkpoints() {
            checkpoints.flush().await;
        }
        self.mcp.close().await;
    }
}

/// OpenAI's models are trained on patches. For the others, it would be one more way to go wrong.
fn patches_by_model(workspace: &Workspace) -> impl Hook + use<> {
    let tool = ApplyPatch::new(workspace);
    hook::tools(move |offer, turn| {
        if ["gpt-", "codex"].iter().any(|family| turn.model().contains(family)) {
            offer.add(tool.clone());
        }
    })
}

impl fmt::Debug for Toolbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Toolbox")
            .field("root", &self.project.as_ref().map(|project| project.workspace.root()))
            .field("permissions", &self.permissions)
            .field("mcp", &self.mcp)
            .finish_non_exhaustive()
    }
}
