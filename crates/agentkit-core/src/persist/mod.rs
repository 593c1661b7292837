//! Sessions in a store: their stored format, their lease, and reading and writing them.

mod cache;
pub(crate) mod export;
pub(crate) mod ext;
pub(crate) mod format;
#[cfg(feature = "detached")]
pub(crate) mod inbox;
pub(crate) mod journal;
mod lease;
pub(crate) mod lease_writer;
pub(crate) mod leased_session;
#[cfg(feature = "detached")]
pub(crate) mod live;
pub(crate) mod log;
pub(crate) mod manager;
pub(crate) mod record;
pub(crate) mod retention;
pub(crate) mod side;
pub(crate) mod stored_session;
