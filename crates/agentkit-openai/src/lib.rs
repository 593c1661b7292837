//! The OpenAI Responses provider for agentkit.
