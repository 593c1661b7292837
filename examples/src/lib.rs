//! Example programs for agentkit.
