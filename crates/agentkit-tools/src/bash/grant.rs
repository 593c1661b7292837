//! An approver's leave for one call to get more than the sandbox gives.
//!
//! The leave travels in the call's input, as a signature under a key that only this process has.
//! So it passes through any approver, suspension and wrapper, and the model cannot write it. The
//! model is shown the changed input afterwards, so a signature counts only once.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
    sync::{LazyLock, Mutex},
};

use agentkit_core::Value;

use crate::util::locked;

const FIELD: &str = "grant";
const MAX_UNUSED: usize = 1000;

static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
static UNUSED: Mutex<VecDeque<Value>> = Mutex::new(VecDeque::new());

fn signature(call_id: &str, input: &Value) -> Value {
    let signed = ["command", "workdir", "hosts", "unsandboxed"].map(|name| input[name].to_string());
    format!("{:016x}", KEY.hash_one((call_id, signed))).into()
}

pub(super) fn add(call_id: &str, input: &mut Value) {
    let signature = signature(call_id, input);
    let mut unused = locked(&UNUSED);
    unused.retain(|other| *other != signature);
    unused.truncate(MAX_UNUSED - 1);
    unused.push_front(signature.clone());
    if let Value::Object(values) = input {
        values.insert(FIELD.into(), signature);
    }
}

pub(super) fn remove(input: &mut Value) -> Option<Value> {
    input.as_object_mut()?.shift_remove(FIELD)
}

/// Removes the signature from `input`, and uses it up if it was made for this very call.
pub(super) fn redeem(call_id: &str, input: &mut Value) -> bool {
    let Some(given) = remove(input).filter(|given| *given == signature(call_id, input)) else {
        return false;
    };
    let mut unused = locked(&UNUSED);
    unused.iter().position(|other| *other == given).and_then(|at| unused.remove(at)).is_some()
}
