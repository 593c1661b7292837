//! Aids for testing agents, providers and stores, with no key and no network.

mod conformance;

pub use self::conformance::check_store;
