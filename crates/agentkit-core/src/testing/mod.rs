//! Aids for testing agents, providers and stores, with no key and no network.
