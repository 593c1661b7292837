//! JSON Schemas: from Rust types, as checks, and adapted to a vendor's strict subset.

#[cfg(feature = "json-schema")]
pub(crate) mod check;
#[cfg(feature = "http")]
pub(crate) mod strict;
