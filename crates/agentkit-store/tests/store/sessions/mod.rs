//! Sessions in real processes, which call a strict model server through a real provider.

mod approval;
mod content;
mod crash;
mod disk;
mod old_replica;
mod outage;
mod race;
mod seams;
mod takeover;
mod worker;
pub mod world;
