//! Core through its public API, on the scripted provider. What needs a wire protocol is tested in
//! the `agentkit` crate.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, unreachable_pub)]

mod approval;
mod bad_input;
mod budget;
mod clearing;
mod commit;
mod context;
mod deferred;
mod detached;
mod event_json;
#[path = "../support/faulty_store.rs"]
mod faulty_store;
mod guards;
mod hooks;
mod lease;
mod limiter;
mod output;
mod ownership;
mod previews;
mod prices;
mod records;
mod refusals;
mod replay;
mod resumable;
mod schemas;
mod sessions;
mod shared_budget;
mod side_effects;
mod spans;
mod spend;
mod steering;
mod streamed_output;
mod strict;
mod sub_agents;
mod support;
mod suspended_children;
mod telemetry;
mod tool_calls;
mod tool_loop;
mod truncator_oracle;
mod usage;
mod worker;
mod workspace;
