//! Random numbers and unique ids.

use std::hash::{BuildHasher, RandomState};

use crate::clock;

/// The standard hasher's keys come from the operating system and differ on every call, which
/// saves the six crates of a random number generator.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(0_u8)
}

pub(crate) fn ulid() -> String {
    let random = u128::from(random()) << 64 | u128::from(random());
    ulid::Ulid::from_parts(clock::millis(clock::since_epoch()), random).to_string()
}
