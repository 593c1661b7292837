//! Sessions in real processes, which call a strict model server through a real provider.

mod approval;
mod content;
mod crash;
mod disk;
mod every_write;
mod jobs;
mod outage;
mod race;
mod takeover;
mod worker;
pub mod world;
