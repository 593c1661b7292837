//! A request body of known length that is written while it is sent.

use std::{iter, pin::Pin, sync::Arc, task::Context, task::Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use crate::data::{error::Error, error::Result};
use crate::provider::encoded::Encoded;

/// Gives the piece at a cursor, which starts at 0, and moves the cursor. An empty piece is the end.
type WritePiece = dyn Fn(&mut usize) -> Result<Vec<u8>> + Send + Sync;

/// A body that can be sent any number of times, and is never in memory whole.
pub struct LazyBody {
    head: Vec<u8>,
    middle: Arc<WritePiece>,
    tail: Vec<u8>,
    middle_bytes: usize,
}

debug_as!(LazyBody, |body, f| write!(f, "LazyBody({} bytes)", body.len()));

impl LazyBody {
    pub(crate) fn new(
        bytes: usize,
        write: impl Fn(&mut usize) -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        Self { head: Vec::new(), middle: Arc::new(write), tail: Vec::new(), middle_bytes: bytes }
    }

    pub(super) fn between(self, head: String, tail: String) -> Self {
        Self { head: head.into(), tail: tail.into(), ..self }
    }

    pub(super) fn len(&self) -> usize {
        self.head.len() + self.middle_bytes + self.tail.len()
    }

    pub(super) fn to_pieces(&self) -> Result<Vec<Encoded>> {
        self.pieces().map(|piece| piece.map(Encoded::from)).collect()
    }

    pub(super) fn open(&self) -> reqwest::Body {
        reqwest::Body::wrap(Sending { pieces: Box::new(self.pieces()), left: self.len() })
    }

    fn pieces(&self) -> impl Iterator<Item = Result<Vec<u8>>> + Send + Sync + use<> {
        let has_content = |piece: &Result<Vec<u8>>| !piece.as_ref().is_ok_and(Vec::is_empty);
        let (write, mut cursor) = (self.middle.clone(), 0);
        let middle = iter::repeat_with(move || write(&mut cursor)).take_while(has_content);
        let (head, tail) = (Ok(self.head.clone()), Ok(self.tail.clone()));
        iter::once(head).chain(middle).chain([tail]).filter(has_content)
    }
}

struct Sending {
    pieces: Box<dyn Iterator<Item = Result<Vec<u8>>> + Send + Sync>,
    left: usize,
}

impl Body for Sending {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        Poll::Ready(self.pieces.next().map(|piece| {
            let piece = piece?;
            self.left = self.left.saturating_sub(piece.len());
            Ok(Frame::data(piece.into()))
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.left == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left as u64)
    }
}
