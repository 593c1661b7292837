//! The Anthropic Messages provider for agentkit.
