//! Providers that wrap providers.

mod account;
pub(crate) mod budget;
pub(crate) mod fallback;
mod gate;
pub(crate) mod limiter;
