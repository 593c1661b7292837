//! Providers that wrap providers.

mod budget;
mod fallback;
mod gate;
mod limiter;

pub use self::{
    budget::{Budget, Price},
    fallback::Fallback,
    limiter::Limiter,
};
