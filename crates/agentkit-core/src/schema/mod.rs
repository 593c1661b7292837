//! JSON Schemas: from Rust types, as checks, and adapted to a vendor's strict subset.

#[cfg(feature = "json-schema")]
mod check;
#[cfg(feature = "http")]
pub(crate) mod strict;

#[cfg(feature = "json-schema")]
pub(crate) use self::check::Checker;
#[cfg(feature = "schemars")]
pub(crate) use self::check::{deserialize, of};
