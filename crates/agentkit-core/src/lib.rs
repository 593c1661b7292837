//! The agent loop, sessions, messages and the provider, tool and store traits of agentkit.
