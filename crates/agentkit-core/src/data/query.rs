//! The input of a turn.

use std::{any::Any, sync::Arc};

use super::{
    error::Error, error::Result, history::History, message::Message, message::Role,
    options::QueryOptions,
};

/// The input of a turn: a text prompt or a user message, with options and context for tools.
///
/// `stream` also takes a plain string or [`Message`].
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, Query, QueryOptions};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let provider = ScriptedProvider::new([ScriptedReply::text("Yes.")]);
/// let agent = Agent::builder().provider(provider.clone()).build()?;
/// agent.stream(Query::new("Ready?").options(QueryOptions::new().max_tokens(50))).finish().await?;
/// assert_eq!(provider.requests()[0].options.max_tokens, Some(50));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Query {
    pub(crate) input: Message,
    pub(crate) options: QueryOptions,
    pub(crate) extensions: Extensions,
    /// The history to go on from, in place of an input.
    pub(crate) continues: Option<History>,
}

impl Query {
    /// A query of a text prompt or a user [`Message`].
    pub fn new(input: impl Into<Query>) -> Self {
        input.into()
    }

    /// A stateless query that goes on from a history which ends in tool results. Use it after a turn
    /// that was suspended with [deferred](crate::TurnSummary::deferred) calls, once you have added
    /// their results with [`History::push_result`].
    pub fn continuing(history: impl Into<History>) -> Self {
        Self { continues: Some(history.into()), ..Message::new(Role::User, []).into() }
    }

    /// Sets the options of this turn, which win over the session's and the agent's.
    pub fn options(self, options: QueryOptions) -> Self {
        Self { options, ..self }
    }

    /// Adds a value that tools, the approver and sub-agents get by its type from
    /// [`ToolContext::get`](crate::ToolContext::get). It is never stored or sent.
    pub fn context(mut self, value: impl Any + Send + Sync) -> Self {
        self.extensions.insert(value);
        self
    }

    /// The options' history, followed by the input.
    pub fn messages(&self) -> History {
        if let Some(history) = &self.continues {
            return history.clone();
        }
        let mut messages = self.options.history.clone();
        messages.push(self.input.clone());
        messages
    }

    /// Checks the query, and returns its input. That of a continuing one is the last results.
    pub(crate) fn checked_input(&self) -> Result<Arc<Message>> {
        let Some(history) = &self.continues else {
            self.input.check_input()?;
            return self.options.check().map(|()| Arc::new(self.input.clone()));
        };
        self.options.clone().history(history.clone()).check()?;
        let results = history.last().filter(|last| last.tool_results().next().is_some());
        results.cloned().filter(|_| self.options.history.is_empty()).ok_or_else(|| {
            Error::invalid_request("`Query::continuing` needs a history that ends in tool results, and no `history` option")
        })
    }
}

impl From<Message> for Query {
    fn from(input: Message) -> Self {
        Self {
            input,
            options: QueryOptions::default(),
            extensions: Extensions::default(),
            continues: None,
        }
    }
}

impl From<String> for Query {
    fn from(prompt: String) -> Self {
        Message::user(prompt).into()
    }
}

impl From<&String> for Query {
    fn from(prompt: &String) -> Self {
        Message::user(prompt).into()
    }
}

impl From<&str> for Query {
    fn from(prompt: &str) -> Self {
        Message::user(prompt).into()
    }
}

/// The caller's values for tools, one of each type. Later ones win.
#[derive(Clone, Default)]
pub(crate) struct Extensions(Vec<Arc<dyn Any + Send + Sync>>);

impl Extensions {
    #[cfg(feature = "detached")]
    pub(crate) fn of(value: impl Any + Send + Sync) -> Self {
        Self(vec![Arc::new(value)])
    }

    #[cfg(feature = "detached")]
    pub(crate) fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    pub(crate) fn insert(&mut self, value: impl Any + Send + Sync) {
        self.0.push(Arc::new(value));
    }

    pub(crate) fn get<T: Any>(&self) -> Option<&T> {
        self.0.iter().rev().find_map(|value| value.downcast_ref())
    }
}

debug_as!(Extensions, |extensions, f| write!(f, "{} values", extensions.0.len()));
