//! The OpenAI provider for agentkit, an SDK for LLM agents. It calls the Responses API, or another
//! server that speaks that protocol. For Chat Completions, use `agentkit-openai-chat`.
//!
//! ```no_run
//! use agentkit_core::{Agent, Result};
//! use agentkit_openai::OpenAi;
//!
//! #[tokio::main]
//! async fn main() -> Result<()> {
//!     let openai = OpenAi::from_env()?; // Reads `OPENAI_API_KEY`.
//!     let agent = Agent::builder().provider(openai).build()?;
//!     println!("{}", agent.stream("Why is the sky blue?").finish().await?.text);
//!     Ok(())
//! }
//! ```
//!
//! [`OpenAi::builder`] sets the key, the model and the URL in code. [`Host`] has the presets for
//! Azure and Bedrock. The `agentkit` crate re-exports this crate as `agentkit::openai`.
//!
//! Requests are stateless: the server stores nothing, and the history carries the encrypted
//! reasoning. To send fields that agentkit has no option for, use `QueryOptions::vendor` with the
//! name `openai`. Its `tools` are added to the agent's, and any other field goes into the request.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `aws` | AWS's own credentials in place of a key, on Bedrock |
//! | `batch` | Lets `agentkit_core::Batch` send this provider's calls through the batch API |
//! | `responses` (default) | The provider. Without it the crate has only [`kit`] |

pub mod kit;
#[cfg(feature = "responses")]
mod responses;

#[cfg(all(fuzzing, feature = "responses"))]
pub use self::responses::decoder;
#[cfg(feature = "responses")]
pub use self::responses::{OpenAi, OpenAiBuilder, host::Host};
