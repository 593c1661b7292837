//! One lock for each file, so that agents in one process lose no edit and wait for no other file.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{Condvar, Mutex, PoisonError},
};

use crate::{util::locked, workspace::names::plain_name};

static LOCKED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
static UNLOCKED: Condvar = Condvar::new();

/// The exclusive right to change one file, until it is dropped.
pub(crate) struct FileLock(String);

impl FileLock {
    /// Blocks until no one else holds a lock for `paths`, which are absolute and have no links.
    /// Every caller takes its locks in the same order, so that no two wait for each other.
    pub(crate) fn wait_for(paths: impl IntoIterator<Item = PathBuf>) -> Vec<Self> {
        let keys: BTreeSet<_> = paths.into_iter().map(|path| key(&path)).collect();
        keys.into_iter().map(Self::wait_for_key).collect()
    }

    fn wait_for_key(key: String) -> Self {
        let keys = UNLOCKED.wait_while(locked(&LOCKED), |keys| keys.contains(&key));
        keys.unwrap_or_else(PoisonError::into_inner).insert(key.clone());
        Self(key)
    }
}

/// Some file systems take names that differ in case or in accents for one file.
fn key(path: &Path) -> String {
    plain_name(&path.to_string_lossy()).to_lowercase()
}

impl Drop for FileLock {
    fn drop(&mut self) {
        locked(&LOCKED).remove(&self.0);
        UNLOCKED.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::mpsc, thread, time::Duration};

    use super::*;

    #[test]
    fn a_lock_delays_only_changes_to_its_own_file() {
        let held = FileLock::wait_for(["/ws/a".into()]);
        let (sender, locked) = mpsc::channel();
        for path in ["/ws/a", "/ws/b"] {
            let sender = sender.clone();
            thread::spawn(move || {
                let _lock = FileLock::wait_for([path.into()]);
                sender.send(path)
            });
        }
        let patience = Duration::from_secs(60);
        assert_eq!(locked.recv_timeout(patience), Ok("/ws/b"));
        assert!(locked.recv_timeout(Duration::from_millis(100)).is_err());
        drop(held);
        assert_eq!(locked.recv_timeout(patience), Ok("/ws/a"));
    }
}
