//! Development commands for agentkit.

fn main() {}
