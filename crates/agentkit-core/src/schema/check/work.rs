//! The bound on the work of one check.

use serde_json::Value;

/// The steps that any check may take. A step is about one subschema applied to one value.
const BASE_STEPS: u64 = 1_000_000;
const STEPS_PER_VALUE: u64 = 1000;
const STEPS_PER_TEXT_BYTE: u64 = 100;

/// A check passed one of its bounds, so the value is neither valid nor invalid.
#[derive(Debug)]
pub(super) struct TooComplex;

pub(super) struct Work {
    pub(super) done: u64,
    limit: u64,
}

impl Work {
    pub(super) fn allowed_for(value: &Value) -> Self {
        Self { done: 0, limit: BASE_STEPS + allowance(value) }
    }

    pub(super) fn spend(&mut self, steps: usize) -> Result<(), TooComplex> {
        self.done = self.done.saturating_add(steps as u64);
        if self.done > self.limit { Err(TooComplex) } else { Ok(()) }
    }
}

fn allowance(value: &Value) -> u64 {
    STEPS_PER_VALUE
        + match value {
            Value::String(text) => text.len() as u64 * STEPS_PER_TEXT_BYTE,
            Value::Array(items) => items.iter().map(allowance).sum(),
            Value::Object(members) => members.values().map(allowance).sum(),
            _ => 0,
        }
}
