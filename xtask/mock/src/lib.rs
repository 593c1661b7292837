//! A strict model server on loopback, for tests. It speaks Anthropic Messages, OpenAI Responses
//! and Chat Completions from one script, and refuses the requests that the vendors refuse.
//!
//! Depend on it by path only: `agentkit-mock = { path = "../../xtask/mock" }`.
//!
//! ```
//! use agentkit_mock::{Mock, Reply};
//! use serde_json::json;
//!
//! let mock = Mock::script([
//!     Reply::new().thinking("A sum.").call("add", json!({"a": 2, "b": 3})),
//!     Reply::new().text("It is 5."),
//! ]);
//! // Give `mock.url()` to any provider as its base URL and run a turn. Then:
//! assert!(mock.url().starts_with("http://127.0.0.1:"));
//! mock.assert_valid();
//! for request in mock.requests() {
//!     println!("{} got {:?}", request.model(), request.results());
//! }
//!
//! // Or decide each reply from the request.
//! let echo = Mock::answer(|request| Reply::new().text(request.prompt()));
//! ```
//!
//! - The path of a request selects its protocol. The server runs on threads of its own, one for
//!   each connection, so it serves async tests, blocking tests and child processes alike, and an
//!   [`answer`](Mock::answer) closure may block. It stops when dropped.
//! - A [`Reply`] is a model's message, a vendor's error or raw bytes, with the way to deliver it:
//!   split, paced, cut short or stalled.
//! - A request that breaks a rule gets the vendor's 400, takes no reply from the script and is
//!   kept as a [`Violation`]. Rules that depend on the model apply to the vendors' own model names;
//!   any other name, such as `test-model`, meets only the general ones.
//! - Thinking is issued with a signature or encrypted content, which is verified when it returns.
//!   On the Claude models that bind thinking to its prefix, such as `claude-sonnet-5-6`, so does
//!   this server. A signature holds all that is needed to verify it, so it outlives the server.
//! - A request that holds [`FLAGGED`] anywhere gets a refusal in place of the model's message.
//! - Both vendors' batch APIs are served too. A batch ends when it is next asked about, unless the
//!   server [holds](Mock::hold_batches) it. Its requests are then judged and answered like any
//!   other, and their results come in reverse order.
//! - [`Options`] adds a context limit or the dialect of a compatible server.
//! - `Tls` serves the same server over TLS, with HTTP/1.1 or HTTP/2, and `Proxy` tunnels to either
//!   by CONNECT or SOCKS5. They need the feature `network`, which is on by default.

mod batch;
mod conversation;
mod images;
#[cfg(feature = "network")]
mod network;
mod render;
mod reply;
mod request;
mod rules;
mod seal;
mod server;
mod wire;

pub use batch::Mishap;
pub use conversation::Item;
pub use images::{damaged_png, png};
#[cfg(feature = "network")]
pub use network::{Proxy, Tls, Versions};
pub use reply::{End, FLAGGED, Fault, Reply, Stop, Usage};
pub use request::{Protocol, Request};
pub use rules::{Dialect, Violation, check};
pub use server::{Mock, Options};
