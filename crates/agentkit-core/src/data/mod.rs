//! Plain values that every layer above shares. Nothing here does I/O.

pub(crate) mod approval;
mod arguments;
pub(crate) mod billing;
pub(crate) mod block;
pub(crate) mod citation;
pub(crate) mod definition;
pub(crate) mod error;
pub(crate) mod estimate;
pub(crate) mod history;
pub(crate) mod message;
pub(crate) mod options;
pub(crate) mod preview;
pub(crate) mod query;
pub(crate) mod summary;
pub(crate) mod truncator;
pub(crate) mod usage;
