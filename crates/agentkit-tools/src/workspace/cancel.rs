//! How blocking work learns that its call was dropped.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

/// Tells blocking work that nobody waits for it any more.
#[derive(Default)]
pub(crate) struct CancelFlag(AtomicBool);

impl CancelFlag {
    pub(crate) fn check(&self) -> io::Result<()> {
        if self.0.load(Ordering::Relaxed) { Err(io::Error::other("cancelled")) } else { Ok(()) }
    }

    /// A reader that fails once the work is stopped.
    pub(crate) fn watch<R: io::Read>(&self, reader: R) -> impl io::Read {
        CancellableReader(self, reader)
    }
}

struct CancellableReader<'a, R>(&'a CancelFlag, R);

impl<R: io::Read> io::Read for CancellableReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.check()?;
        self.1.read(buffer)
    }
}

#[derive(Default)]
pub(super) struct CancelOnDrop(pub(super) Arc<CancelFlag>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.0.store(true, Ordering::Relaxed);
    }
}
