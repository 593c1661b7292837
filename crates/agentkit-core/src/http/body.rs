//! A request body of shared pieces.

use std::{convert::Infallible, pin::Pin, task::Context, task::Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use crate::provider::encoded::Encoded;

/// A body up to this size is sent as one piece. In HTTP/2 each piece is a frame, and a server may
/// close a connection that has too many small frames waiting, as the `h2` crate does.
const JOINED_BYTES: usize = 16 << 10;

struct Pieces(std::vec::IntoIter<Bytes>);

/// Makes a body of the pieces. Its length is known, so it is sent with `content-length` and is
/// not chunked.
pub(super) fn of(pieces: &[Encoded]) -> reqwest::Body {
    let filled: Vec<Bytes> = pieces.iter().filter(|p| !p.is_empty()).map(|p| p.0.clone()).collect();
    if filled.iter().map(Bytes::len).sum::<usize>() <= JOINED_BYTES {
        return filled.concat().into();
    }
    reqwest::Body::wrap(Pieces(filled.into_iter()))
}

impl Body for Pieces {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.next().map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_slice().is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.as_slice().iter().map(|piece| piece.len() as u64).sum())
    }
}
