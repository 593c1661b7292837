//! Providers that wrap providers.

pub(crate) mod budget;
pub(crate) mod fallback;
mod gate;
pub(crate) mod limiter;
