//! Small helpers that know nothing of agents.

/// Implements `Debug` by one expression, for a type that holds secrets, closures or much data.
macro_rules! debug_as {
    ($type:ty, |$value:pat_param, $f:ident| $body:expr) => {
        impl std::fmt::Debug for $type {
            fn fmt(&self, $f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $value = self;
                $body
            }
        }
    };
}

pub(crate) mod clock;
pub(crate) mod ids;
pub(crate) mod memo;
pub(crate) mod sync;
pub(crate) mod text;
