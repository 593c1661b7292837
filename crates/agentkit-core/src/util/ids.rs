//! Random numbers and unique ids.

use std::hash::{BuildHasher, RandomState};

use super::clock;

/// The standard hasher's keys come from the operating system and differ on every call, which
/// saves the six crates of a random number generator.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(0_u8)
}

pub(crate) fn ulid() -> String {
    let random = u128::from(random()) << 64 | u128::from(random());
    ulid::Ulid::from_parts(clock::millis(clock::since_epoch()), random).to_string()
}

/// FNV-1a. Unlike the standard hasher it is the same in every process and release.
pub(crate) struct StableHasher(u64);

impl Default for StableHasher {
    fn default() -> Self {
        Self(0xcbf2_9ce4_8422_2325)
    }
}

impl std::hash::Hasher for StableHasher {
    fn write(&mut self, bytes: &[u8]) {
        for byte in bytes {
            self.0 = (self.0 ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
        }
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
