//! What the Responses and Chat Completions crates share: OpenAI's models, its strict mode, and the
//! hosts that speak its protocols.

pub(super) mod hosts;
mod models;
mod strict;

pub use self::{
    hosts::{AZURE, DEEPSEEK, GEMINI, GROQ, MISTRAL, is_azure, is_within, span_name},
    models::{Model, describe, is_own_model},
    strict::{strict_parameters, strict_schema},
};
