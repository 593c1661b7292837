//! The agent that the command line describes.

use std::sync::Arc;

use agentkit::{
    Agent, AgentBuilder, Compaction, Provider, Result, SessionManager, SubAgent,
    provider::{ProviderInfo, ProviderStream, Request},
};

use crate::{
    keyboard::Keyboard,
    options::Options,
    project,
    toolbox::{TASK, Toolbox},
};

const INSTRUCTIONS: &str = "You are a coding agent. Use the tools to work on files. Be brief.";
const TASK_DESCRIPTION: &str = "Hands a task to a sub-agent that has your other tools and a fresh \
    context, and returns its final report. Use it for a long search or a job that stands alone.";
const TASK_INSTRUCTIONS: &str = "You are a coding agent that does one task for another. Use the \
    tools to work on files. The other agent sees only your last reply, so put all findings there.";

/// The toolbox is `None` if the options give the agent no tools.
pub(crate) async fn agent(
    options: &Options,
    keyboard: Arc<Keyboard>,
) -> Result<(Agent, Option<Toolbox>)> {
    let provider = agentkit::load_provider(&project::environment(options).await?)?;
    let plain_agent = || {
        let agent = Agent::builder()
            .provider(WithWindow(provider.clone(), options.context_window))
            .compaction(Compaction::new());
        options.model.iter().fold(agent, AgentBuilder::model)
    };
    let sessions = match &options.store {
        Some(url) => SessionManager::new(agentkit::store::open(url).await?),
        None => SessionManager::default(),
    };
    // Resumable in memory too, so that the model hears what a stopped turn's tools have done.
    let mut agent = plain_agent().session_manager(sessions.resumable(true));
    let model = provider.describe(options.model.as_deref()).model.unwrap_or_default();
    // This comes last, so that a mistake in the other options starts no server.
    let Some(toolbox) = Toolbox::open(options, &model).await? else {
        return Ok((agent.build()?, None));
    };
    agent = toolbox.equip(agent, options, keyboard);
    if options.root.is_some() {
        let task = toolbox.equip_sub_agent(plain_agent(), options);
        let task = task.name(TASK).instructions(TASK_INSTRUCTIONS).build()?;
        agent = agent.instructions(INSTRUCTIONS).tool(SubAgent::new(task, TASK_DESCRIPTION));
    }
    Ok((agent.build()?, Some(toolbox)))
}

/// Any backend, with the context window that the user gave.
struct WithWindow(Arc<dyn Provider>, Option<u64>);

impl Provider for WithWindow {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        let mut info = self.0.describe(model);
        info.context_window = self.1.or(info.context_window);
        info
    }

    fn generate(&self, request: Request) -> ProviderStream {
        self.0.generate(request)
    }
}
