//! `--batch`: the provider, its record beside the output, and how many documents wait at once.

use std::{path::Path, sync::Arc, time::Duration};

use agentkit::{
    Batch, BatchProgress, ErrorKind, MemoryStore, Provider, SessionStore,
    store::{Edit, Entry, Expect, SessionKey, SqliteStore, Write},
};
use anyhow::{Context, Result};

/// The most documents that wait at once, which is a full batch at OpenAI.
pub(crate) const MAX_DOCUMENTS: usize = 50_000;
/// The most text that waits at once, which is about a full batch of long documents.
pub(crate) const MAX_TEXT_BYTES: usize = 256 << 20;

/// The provider, and the tag that the first run on this output chose. A request finds its batch
/// again only if it is the same, tag and all.
pub(crate) async fn open(
    provider: Arc<dyn Provider>,
    output: &Path,
    poll_interval: Duration,
    new_tag: String,
) -> Result<(Batch, String)> {
    // A host without batches is refused before any file is made.
    drop(Batch::new(provider.clone(), MemoryStore::new(), "extract")?);
    let path = output.with_added_extension("batch.db");
    let context = || format!("cannot use {} for the record of the batches", path.display());
    let store = SqliteStore::open(&path).await.with_context(context)?;
    let tag = stored_tag(&store, new_tag).await.with_context(context)?;
    Ok((Batch::new(provider, store, "extract")?.poll_interval(poll_interval), tag))
}

async fn stored_tag(store: &SqliteStore, new_tag: String) -> Result<String> {
    let key = SessionKey::new("extract", "tag");
    let entry = Entry::new("tag", 1, true, new_tag.into_bytes());
    match store.write(&key, Write::new(Expect::Absent).log(Edit::Append(vec![entry]))).await {
        Err(error) if error.kind() != ErrorKind::Conflict => return Err(error.into()),
        _ => {}
    }
    let log = store.read(&key, None).await?.log;
    Ok(String::from_utf8(log.first().context("its tag is missing")?.data().to_vec())?)
}

/// Tells of the batches when they have changed since `shown`.
pub(crate) fn news(now: BatchProgress, shown: &mut BatchProgress) -> Option<String> {
    let BatchProgress { submitted, batches, processed, .. } = now;
    let has_changed = (batches, processed) != (shown.batches, shown.processed);
    *shown = now;
    let noun = if batches == 1 { "batch" } else { "batches" };
    (has_changed && batches > 0).then(|| {
        format!("Waiting for {submitted} documents in {batches} {noun}; the server has processed {processed}")
    })
}
