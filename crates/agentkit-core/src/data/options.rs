//! Options of an agent, a session or one turn.

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{error::Error, error::Result, history::History, truncator::ContextTruncator};

/// Whether the model must call a tool. A forced choice applies to a turn's first request only.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    Auto,
    /// The model must call some tool.
    Required,
    /// The model may call none, and none runs if it does.
    None,
    /// The model must call the tool of this name.
    Tool(String),
}

/// How hard a model reasons. A level that the model lacks is an error, never a nearby level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Effort {
    /// No reasoning.
    None,
    /// The least that still reasons.
    Minimal,
    /// Little.
    Low,
    /// Moderate.
    Medium,
    /// Much.
    High,
    /// More than `High`.
    XHigh,
    /// The most.
    Max,
}

impl Effort {
    /// The level in lower case: `xhigh`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Minimal => "minimal",
            Self::Low => "low",
            Self::Medium => "medium",
            Self::High => "high",
            Self::XHigh => "xhigh",
            Self::Max => "max",
        }
    }
}

/// Options for an agent, a session or one turn.
///
/// A turn's options win over its session's, which win over its agent's. An option that is set
/// nowhere is not sent, and one that the provider cannot honour is an error that names it.
///
/// ```
/// use agentkit_core::{Effort, QueryOptions};
///
/// let options = QueryOptions::new().effort(Effort::Low).max_turns(20).tag("tenant", "acme");
/// assert_eq!((options.max_turns, options.temperature), (Some(20), None));
/// ```
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[must_use]
pub struct QueryOptions {
    /// Earlier messages, for a stateless call or as the start of a new session.
    #[serde(skip)]
    pub history: History,
    /// The tools that the model sees and that can run. By default, all of the agent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_tools: Option<Vec<String>>,
    /// The model. By default, the provider's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The most round trips to the model in one turn. By default 500.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_turns: Option<u32>,
    /// The most output tokens of one reply, reasoning included.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u32>,
    /// Texts at which the model stops.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_sequences: Option<Vec<String>>,
    /// The sampling temperature.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    /// Whether the model must call a tool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_choice: Option<ToolChoice>,
    /// The thinking budget, for models that take one in place of an effort.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget_tokens: Option<u32>,
    /// How hard the model reasons.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effort: Option<Effort>,
    /// How often typed output that is not valid is asked for again. By default 2.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_retries: Option<u32>,
    /// Extra request fields: a JSON object for each provider's name. Others' are ignored.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub vendor: BTreeMap<String, Value>,
    /// Labels, such as a tenant, for spans, telemetry and the ledger. Providers never send them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: BTreeMap<String, String>,
    /// Shapes each request, never the stored history. It is code, so a store does not keep it.
    #[serde(skip)]
    pub context_truncator: Option<Arc<dyn ContextTruncator>>,
}

impl QueryOptions {
    /// No option set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the earlier messages.
    pub fn history(self, history: impl Into<History>) -> Self {
        Self { history: history.into(), ..self }
    }

    /// Sets the tools that the model sees and that can run.
    pub fn allowed_tools(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { allowed_tools: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Sets the model.
    pub fn model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// Sets the most round trips in one turn.
    pub fn max_turns(self, round_trips: u32) -> Self {
        Self { max_turns: Some(round_trips), ..self }
    }

    /// Sets the most output tokens of one reply.
    pub fn max_tokens(self, tokens: u32) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// Sets the texts at which the model stops.
    pub fn stop_sequences(self, texts: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { stop_sequences: Some(texts.into_iter().map(Into::into).collect()), ..self }
    }

    /// Sets the sampling temperature.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Sets whether the model must call a tool.
    pub fn tool_choice(self, choice: ToolChoice) -> Self {
        Self { tool_choice: Some(choice), ..self }
    }

    /// Sets the thinking budget.
    pub fn budget_tokens(self, tokens: u32) -> Self {
        Self { budget_tokens: Some(tokens), ..self }
    }

    /// Sets how hard the model reasons.
    pub fn effort(self, effort: Effort) -> Self {
        Self { effort: Some(effort), ..self }
    }

    /// Sets how often typed output that is not valid is asked for again.
    pub fn output_retries(self, retries: u32) -> Self {
        Self { output_retries: Some(retries), ..self }
    }

    /// Sets extra request fields, a JSON object, for the provider of this name.
    pub fn vendor(mut self, provider: impl Into<String>, fields: Value) -> Self {
        self.vendor.insert(provider.into(), fields);
        self
    }

    /// Adds a label for spans, telemetry and the ledger.
    pub fn tag(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.tags.insert(name.into(), value.into());
        self
    }

    /// Sets what shapes each request.
    pub fn context_truncator(self, truncator: impl ContextTruncator) -> Self {
        Self { context_truncator: Some(Arc::new(truncator)), ..self }
    }

    /// These options, with what they leave unset taken from `base`.
    pub(crate) fn over(self, base: &Self) -> Self {
        let base = base.clone();
        Self {
            history: self.history,
            allowed_tools: self.allowed_tools.or(base.allowed_tools),
            model: self.model.or(base.model),
            max_turns: self.max_turns.or(base.max_turns),
            max_tokens: self.max_tokens.or(base.max_tokens),
            stop_sequences: self.stop_sequences.or(base.stop_sequences),
            temperature: self.temperature.or(base.temperature),
            tool_choice: self.tool_choice.or(base.tool_choice),
            budget_tokens: self.budget_tokens.or(base.budget_tokens),
            effort: self.effort.or(base.effort),
            output_retries: self.output_retries.or(base.output_retries),
            vendor: base.vendor.into_iter().chain(self.vendor).collect(),
            tags: base.tags.into_iter().chain(self.tags).collect(),
            context_truncator: self.context_truncator.or(base.context_truncator),
        }
    }

    /// As [`over`](Self::over), with no copy if nothing is set, since each open stream would hold one.
    pub(crate) fn shared_over(self, base: &Arc<Self>) -> Arc<Self> {
        match &self {
            Self {
                history,
                allowed_tools: None,
                model: None,
                max_turns: None,
                max_tokens: None,
                stop_sequences: None,
                temperature: None,
                tool_choice: None,
                budget_tokens: None,
                effort: None,
                output_retries: None,
                vendor,
                tags,
                context_truncator: None,
            } if history.is_empty() && vendor.is_empty() && tags.is_empty() => base.clone(),
            _ => Arc::new(self.over(base)),
        }
    }

    /// Rejects values that are wrong for every provider.
    pub(crate) fn check(&self) -> Result<()> {
        let fault = if self.model.as_ref().is_some_and(|model| model.trim().is_empty()) {
            "`model` is empty; name a model, or leave it unset for the provider's default".into()
        } else if self.max_turns == Some(0) {
            "`max_turns` is 0; a turn needs at least 1 round trip".into()
        } else if self.max_tokens == Some(0) {
            "`max_tokens` is 0; a reply needs at least 1 token".into()
        } else if let Some(value) = self.temperature.filter(|t| !t.is_finite() || *t < 0.0) {
            format!("`temperature` is {value}; give a number of 0 or more")
        } else if self.stop_sequences.iter().flatten().any(String::is_empty) {
            "`stop_sequences` holds an empty text; remove it".into()
        } else if let Some((name, _)) = self.vendor.iter().find(|(_, fields)| !fields.is_object()) {
            format!("the vendor options for `{name}` must be a JSON object of request fields")
        } else {
            return self.history.check_pairing().map_err(|fault| {
                Error::invalid_request(format!(
                    "`history` is not valid: {fault}; each tool call needs one result at the \
                     start of the next message"
                ))
            });
        };
        Err(Error::config(fault))
    }
}

// Shows the options that are set. Vendor options can hold tokens, so only their keys appear.
debug_as!(QueryOptions, |options, f| {
    let vendor = options.vendor.keys().map(|name| (name.clone(), "...".into())).collect();
    let set = serde_json::to_string(&QueryOptions { vendor, ..options.clone() });
    write!(f, "QueryOptions({})", set.map_err(|_| fmt::Error)?)
});
