//! A turn as a fold of its steps, and the rule for what it does next. Nothing here does I/O.

pub(crate) mod next;
pub(crate) mod open_call;
pub(crate) mod side_effects;
pub(crate) mod step;
pub(crate) mod turn;

#[cfg(test)]
mod tests;
