//! How rules and checkpoints take part in the work inside a file tool, which no hook can see.

use std::{
    path::Path,
    sync::{Arc, Mutex, Weak},
};

#[cfg(any(unix, feature = "permissions"))]
use std::sync::atomic::AtomicU64;

use agentkit_core::ToolContext;

use crate::{files::plan::Plan, util::locked};

/// Grows whenever any rules change, so that what was worked out from them can be kept until then.
#[cfg(any(unix, feature = "permissions"))]
pub(crate) static RULES_VERSION: AtomicU64 = AtomicU64::new(0);

pub(crate) trait Observer: Send + Sync {
    /// As [`Hook::hides_file`](agentkit_core::Hook::hides_file), for all users of the workspace.
    fn hides(&self, _tool: &str, _start: &Path, _file: &Path) -> bool {
        false
    }

    /// A file tool has carried out `plan`, and still holds the file's lock. For it, the tool
    /// made the innermost `new_folders` of the folders above the file.
    fn saved(&self, _plan: &Plan, _new_folders: usize, _context: &ToolContext) {}

    /// Bash is about to run a command, which can change the root and the `writable` folders. It
    /// drops what this returns when its call ends. It may block.
    #[cfg(unix)]
    fn command_starts(
        &self,
        _writable: &[std::path::PathBuf],
        _is_job: bool,
        _call: &ToolContext,
    ) -> Option<Box<dyn Send + Sync>> {
        None
    }

    /// What it opens and closes in the sandbox, beyond what [`hides`](Self::hides) says.
    #[cfg(unix)]
    fn access(&self) -> super::access::Access {
        super::access::Access::default()
    }
}

/// The observers of a workspace and its clones. Each takes part until it is dropped.
#[derive(Clone, Debug, Default)]
pub(crate) struct Observers(Arc<Mutex<Vec<Weak<dyn Observer>>>>);

impl Observers {
    pub(crate) fn add(&self, observer: &Arc<impl Observer + 'static>) {
        let observer = Arc::downgrade(observer);
        let mut observers = locked(&self.0);
        observers.retain(|observer| observer.strong_count() > 0);
        observers.push(observer);
    }

    pub(crate) fn current(&self) -> Current {
        Current(locked(&self.0).iter().filter_map(Weak::upgrade).collect())
    }
}

/// The observers that take part in one piece of work.
pub(crate) struct Current(Vec<Arc<dyn Observer>>);

impl Current {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<dyn Observer>> {
        self.0.iter()
    }

    pub(crate) fn hide(&self, tool: &str, start: &Path, file: &Path) -> bool {
        self.iter().any(|observer| observer.hides(tool, start, file))
    }
}
