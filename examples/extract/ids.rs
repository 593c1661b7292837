//! Which ids have been seen, and which an earlier run finished or failed on.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
};

use serde_json::value::RawValue;

/// An id as it was written, so that no number is rounded.
pub(crate) type Id = Box<RawValue>;

/// Parts of an id that lie deeper are compared as written.
const MAX_DEPTH: usize = 16;
/// In place of a line number: finished by an earlier run, and not yet met in this one. The other
/// bits are the hash of its text, or 0 if its line has none.
const FINISHED: u64 = 1 << 63;

pub(crate) enum Claim {
    /// With the kind of error that it got, if an earlier run sent it in vain.
    Unfinished {
        failed_before: Option<Box<str>>,
    },
    Finished,
    /// An earlier run has a value for another text.
    Changed,
    Repeated {
        first_line: u64,
    },
}

/// Holds a 128-bit hash of each id, so a long id takes no more room than a short one.
#[derive(Default)]
pub(crate) struct Ids {
    lines: BTreeMap<[u64; 2], u64>,
    failed: BTreeMap<[u64; 2], Box<str>>,
    hashers: [RandomState; 2],
}

impl Ids {
    pub(crate) fn mark_finished(&mut self, id: &RawValue, text_hash: Option<u64>) {
        self.lines.insert(self.key(id), FINISHED | text_hash.unwrap_or(0));
    }

    pub(crate) fn mark_unfinished(&mut self, id: &RawValue) {
        self.lines.remove(&self.key(id));
    }

    pub(crate) fn is_finished(&self, id: &RawValue, text_hash: Option<u64>) -> bool {
        self.lines.get(&self.key(id)) == Some(&(FINISHED | text_hash.unwrap_or(0)))
    }

    pub(crate) fn mark_failed(&mut self, id: &RawValue, kind: &str) {
        self.failed.insert(self.key(id), kind.into());
    }

    /// Gives `id` to input line `line`, counted from 1, unless an earlier line has it.
    pub(crate) fn claim(&mut self, id: &RawValue, line: u64, text_hash: u64) -> Claim {
        let key = self.key(id);
        let owner = self.lines.entry(key).or_insert(line);
        match *owner {
            earlier @ FINISHED.. => {
                *owner = line;
                let is_same = [0, text_hash].contains(&(earlier - FINISHED));
                if is_same { Claim::Finished } else { Claim::Changed }
            }
            first_line if first_line != line => Claim::Repeated { first_line },
            _ => Claim::Unfinished { failed_before: self.failed.remove(&key) },
        }
    }

    fn key(&self, id: &RawValue) -> [u64; 2] {
        let text = canonical(id, MAX_DEPTH);
        self.hashers.each_ref().map(|hasher| hasher.hash_one(&text))
    }
}

/// The same text whatever the spacing, escapes and order of keys. Numbers stay as written.
fn canonical(id: &RawValue, depth: usize) -> String {
    let text = id.get();
    let inner = |part| canonical(part, depth - 1);
    let rewritten = match text.bytes().next().filter(|_| depth > 0) {
        Some(b'"') => serde_json::from_str::<String>(text).map(|string| format!("{string:?}")),
        Some(b'[') => serde_json::from_str::<Vec<&RawValue>>(text).map(|items| {
            format!("[{}]", items.into_iter().map(inner).collect::<Vec<_>>().join(","))
        }),
        Some(b'{') => serde_json::from_str::<BTreeMap<String, &RawValue>>(text).map(|members| {
            let members = members.into_iter().map(|(key, part)| format!("{key:?}:{}", inner(part)));
            format!("{{{}}}", members.collect::<Vec<_>>().join(","))
        }),
        _ => return text.to_owned(),
    };
    rewritten.unwrap_or_else(|_| text.to_owned())
}
