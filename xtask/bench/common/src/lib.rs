//! What the benchmark's server, clients and runner share.
//!
//! A client is a program that calls [`run`], gives its agent the [`tool`], and calls [`drive`].
//! A stand-alone benchmark is a program that prints [`Figure`]s.

mod client;
pub mod coding;
mod figure;
pub mod fleet;
mod scenario;
pub mod tool;
pub mod trace;
pub mod usage;

pub use client::{API_KEY, Args, Clients, Mode, OPEN_STREAMS, PROMPT, Report, Text, drive, run};
pub use figure::Figure;
pub use scenario::{
    Backend, Bill, Cause, Loss, Route, STREAMS_PER_CONNECTION, Scenario, Traffic, words,
};
