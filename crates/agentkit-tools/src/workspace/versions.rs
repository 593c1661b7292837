//! Remembers how each file was when a model last saw it, so that Write erases no later change.

use std::{
    collections::{HashMap, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    io::Read,
};

use agentkit_core::ToolContext;

use super::{RelativePath, Workspace};

/// Beyond this many, the files that were first seen longest ago are forgotten.
const MAX_FILES: usize = 100_000;
/// Of a larger file, the start, the size and the time of the last change are compared.
const MAX_HASHED_BYTES: u64 = 1 << 20;

/// A hash of each version, by a hash of the conversation and the file.
#[derive(Debug, Default)]
pub(super) struct Versions {
    seen: HashMap<u64, u64>,
    order: VecDeque<u64>,
}

impl Versions {
    pub(super) fn get(&self, place: &RelativePath, call: &ToolContext) -> Option<u64> {
        self.seen.get(&key(place, call)).copied()
    }

    pub(super) fn insert(&mut self, place: &RelativePath, call: &ToolContext, version: u64) {
        let key = key(place, call);
        if self.seen.insert(key, version).is_none() {
            self.order.push_back(key);
        }
        if self.order.len() > MAX_FILES
            && let Some(oldest) = self.order.pop_front()
        {
            self.seen.remove(&oldest);
        }
    }
}

/// The file's version now, or `None` if it cannot be read.
pub(super) fn current(workspace: &Workspace, place: &RelativePath) -> Option<u64> {
    let file = workspace.open_unchecked(&place.0).ok()?;
    let metadata = file.metadata().ok().filter(std::fs::Metadata::is_file)?;
    let mut start = Vec::new();
    file.take(MAX_HASHED_BYTES).read_to_end(&mut start).ok()?;
    let changed = metadata.modified().ok().filter(|_| metadata.len() > MAX_HASHED_BYTES);
    Some(hash((start, metadata.len(), changed)))
}

fn key(place: &RelativePath, call: &ToolContext) -> u64 {
    hash((call.owners(), call.session_id(), call.agent_id(), &place.0))
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
