//! The agent: a provider, instructions and tools, fixed and shareable.

pub(crate) mod builder;
mod detached;
mod owner;
pub(crate) mod session;
mod sessions;
pub(crate) mod sub_agent;

use std::sync::Arc;

use crate::agent::{builder::AgentBuilder, owner::Owned};
use crate::data::{error::Error, query::Query};
use crate::persist::stored_session::StoredSession;
use crate::turn::{launch::Input, launch::Launch, stream::EventStream};

/// A provider, instructions and tools. It never changes, and clones are cheap and share it.
///
/// [`stream`](Self::stream) runs a turn that leaves nothing behind. A [`Session`](crate::Session)
/// keeps the conversation.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::Agent;
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let provider = ScriptedProvider::new([ScriptedReply::text("Rayleigh scattering.")]);
/// let agent = Agent::builder().provider(provider).instructions("Be brief.").build()?;
/// assert_eq!(agent.stream("Why is the sky blue?").finish().await?.text, "Rayleigh scattering.");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Agent(Owned);

impl Agent {
    /// Starts building an agent. It needs a [`provider`](AgentBuilder::provider).
    pub fn builder() -> AgentBuilder {
        AgentBuilder::with_fallback(|_| {
            Err(Error::config(
                "the agent has no provider; call `.provider(...)`, or use the `agentkit` crate's \
                 `Agent`, which loads one from the environment",
            ))
        })
    }

    /// The id, which is part of each session's key in the store.
    pub fn id(&self) -> &str {
        &self.0.settings.id
    }

    /// The name in spans and ledgers, and as a tool. By default the id.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// Runs one stateless turn: asks the model, runs its calls and sends their results back, until
    /// it gives a final reply. Errors, those of the query too, arrive through the stream.
    pub fn stream(&self, query: impl Into<Query>) -> EventStream {
        self.launch(None, Input::New(query.into()))
    }

    fn launch(&self, session: Option<Arc<StoredSession>>, input: Input) -> EventStream {
        let mut launch = Launch::new(self.0.config.clone(), session, input);
        launch.owner = self.0.owner.as_ref().map(|owner| owner.name.clone());
        EventStream::new(launch)
    }
}

debug_as!(Agent, |agent, f| {
    f.debug_struct("Agent")
        .field("id", &agent.id())
        .field("provider", &agent.0.provider.describe(None).name)
        .field("tools", &agent.0.tools.names())
        .finish_non_exhaustive()
});
