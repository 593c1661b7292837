//! Providers that wrap providers, and the prices that budgets use.

pub(crate) mod account;
pub(crate) mod budget;
pub(crate) mod fallback;
mod gate;
pub(crate) mod limiter;
pub(crate) mod price;
pub(crate) mod shared;
mod tariff;
