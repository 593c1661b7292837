//! Turns requests into the lines of a batch.
//!
//! A request is encoded once for its fingerprint and size, and again while its batch is uploaded. So
//! no call keeps its body, and no batch is in memory whole.

use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::record::Fingerprint;
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::provider::Request;
use crate::provider::http::{Attempt, exchange::LazyBody};
use crate::provider::kit::batch::BatchApi;
use crate::provider::kit::json::Members;
use crate::util::ids::stable_hash;

/// The members that ask for a stream.
const STREAMING: [&str; 2] = ["stream", "stream_options"];
/// Lines are joined into pieces of about this size, since each piece is a write of its own.
const PIECE_BYTES: usize = 64 << 10;

/// All that an attempt is made from. Cloning it is cheap.
#[derive(Clone)]
pub(super) struct Source {
    pub(super) request: Request,
    /// The error of an earlier attempt that the protocol can avoid with a changed request.
    pub(super) rejected: Option<Error>,
}

/// A request as a batch takes it.
pub(super) struct Prepared<'a> {
    pub(super) source: &'a Source,
    pub(super) fingerprint: Fingerprint,
    pub(super) headers: Vec<(String, String)>,
    pub(super) body: String,
}

/// A request in a batch that is not yet sent.
pub(super) struct Line {
    pub(super) source: Source,
    pub(super) position: usize,
    /// Its size with a separator.
    pub(super) bytes: usize,
}

pub(super) fn custom_id(job_id: &str, position: usize) -> String {
    format!("{job_id}-{position}")
}

fn members(streamed: &[u8]) -> Result<Members<'_>> {
    let members: Members<'_> = serde_json::from_slice(streamed).map_err(|fault| {
        Error::invalid_request(format!("the request cannot go into a batch: {fault}"))
    })?;
    Ok(members.without(&STREAMING))
}

impl Source {
    /// Encodes a copy of the request, since the turn's own would keep the encoded messages.
    pub(super) fn attempt(&self, api: &BatchApi) -> Result<Attempt> {
        api.http
            .transport
            .protocol
            .prepare(&self.request.without_encoded_prefix(), self.rejected.as_ref())
    }

    pub(super) fn prepare(&self, api: &BatchApi) -> Result<Prepared<'_>> {
        let protocol = &api.http.transport.protocol;
        let named = protocol.prepare(&self.request.for_fingerprint(), self.rejected.as_ref())?;
        let named_body = named.body();
        let fields = members(&named_body)?;
        // The cache key comes from a session's id, which a second run may choose anew.
        let identity = fields.iter().filter(|(name, _)| *name != "prompt_cache_key");
        let identity = identity.map(|(name, value)| [name, value.get()]);
        let headers = named.headers.iter().map(|(name, value)| [*name, value]);
        let mut hash = Sha256::new();
        for text in headers.chain(identity).flatten() {
            hash.update(text);
            hash.update([0]);
        }
        let tags = self.request.options.tags.iter().flat_map(|(name, value)| [&**name, value]);
        let caller = self.request.cache_key.as_deref().into_iter().chain(tags);
        let fingerprint = Fingerprint {
            request: hash.finalize().first_chunk().copied().unwrap_or_default(),
            caller: caller.fold(0, |hash, text| stable_hash(hash, text.as_bytes())) as u32,
        };
        let attempt = self.attempt(api)?;
        let body = members(&attempt.body())?.to_json();
        let headers = attempt.headers.into_iter().map(|(name, value)| (name.to_owned(), value));
        Ok(Prepared { source: self, fingerprint, headers: headers.collect(), body })
    }
}

/// The lines with separators between them.
pub(super) fn join(api: Arc<BatchApi>, job_id: String, lines: Vec<Line>) -> LazyBody {
    let bytes = lines.iter().map(|line| line.bytes).sum::<usize>().saturating_sub(1);
    LazyBody::new(bytes, move |next| {
        let mut piece = Vec::new();
        while let Some(line) = lines.get(*next).filter(|_| piece.len() < PIECE_BYTES) {
            let body = members(&line.source.attempt(&api)?.body())?.to_json();
            let (text, separator) = api.service.line(&custom_id(&job_id, line.position), &body);
            // It can differ if, say, the container that it names has expired in the meantime.
            if text.len() + 1 != line.bytes {
                return Err(Error::new(ErrorKind::Transport, "a request changed in its batch"));
            }
            piece.extend((*next > 0).then_some(separator));
            piece.extend_from_slice(text.as_bytes());
            *next += 1;
        }
        Ok(piece)
    })
}
