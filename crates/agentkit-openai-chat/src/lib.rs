//! The Chat Completions provider for agentkit, for OpenAI and compatible servers.
