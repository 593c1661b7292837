//! AG-UI 1.0, which `HttpAgent` speaks. It needs the feature `ag-ui`.
//!
//! ```
//! use agentkit::ui::{Sse, ag_ui};
//! use agentkit::{Agent, QueryOptions, Result};
//!
//! /// Answers a run. Send the stream with `ag_ui::HEADERS`.
//! async fn run(agent: &Agent, user: &str, request: ag_ui::Request) -> Result<Sse> {
//!     let session = agent.for_owner(user).open_session(request.id(), QueryOptions::new()).await?;
//!     request.respond(&session).await
//! }
//! ```

mod client_tools;
mod events;
mod request;
mod run;
mod thread;

pub use self::{client_tools::client_tools, request::Request};

/// The headers of a response whose body is an [`Sse`](super::Sse) of this protocol.
pub const HEADERS: [(&str, &str); 3] = [
    ("content-type", "text/event-stream"),
    ("cache-control", "no-cache"),
    ("x-accel-buffering", "no"),
];
