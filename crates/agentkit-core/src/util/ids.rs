//! Random numbers, unique ids and a stable hash.

use super::clock;

/// Falls back to the clock only where the operating system has no random numbers to give.
pub(crate) fn random() -> u64 {
    getrandom::u64().unwrap_or_else(|_| clock::since_epoch().as_nanos() as u64)
}

pub(crate) fn ulid() -> String {
    let random = u128::from(random()) << 64 | u128::from(random());
    ulid::Ulid::from_parts(clock::millis(clock::since_epoch()), random).to_string()
}

/// Extends a hash by `bytes`. Stored sessions hold its values, so it must never change. It guards
/// against accidents, not attackers.
#[cfg_attr(not(feature = "http"), allow(unreachable_pub))]
pub fn stable_hash(state: u64, bytes: &[u8]) -> u64 {
    fn mix(state: u64, word: u64) -> u64 {
        let product = u128::from(state ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
        (product >> 64) as u64 ^ product as u64
    }
    let (words, rest) = bytes.as_chunks::<8>();
    let state = words.iter().fold(state, |state, word| mix(state, u64::from_le_bytes(*word)));
    let tail = rest.iter().fold(0, |word, byte| word << 8 | u64::from(*byte));
    mix(mix(state, tail), bytes.len() as u64)
}
