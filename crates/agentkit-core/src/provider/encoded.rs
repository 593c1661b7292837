//! Keeps a turn's encoded messages, so that each round encodes only what is new.

use std::ops::Deref;

use bytes::Bytes;

use super::Request;
use crate::data::{error::Result, history::History, message::Message};

/// Writes messages in a wire format, one after another; see [`Request::encode_messages`].
///
/// What it writes for a message may depend on earlier messages but never on later ones. That is
/// what keeps each request a byte-for-byte extension of the one before.
pub trait MessageEncoder: Send + 'static {
    /// Whether `self` was made with the same settings as `fresh`, so that its output still holds.
    fn same_settings(&self, fresh: &Self) -> bool;

    /// Appends `message` to `out`, which holds all earlier output.
    ///
    /// # Errors
    /// If the protocol cannot carry the message.
    fn encode(&mut self, message: &Message, out: &mut Vec<u8>) -> Result<()>;
}

/// Bytes of a request body. Clones and splits share them.
#[derive(Clone, Debug, Default)]
pub struct Encoded(pub(crate) Bytes);

impl Encoded {
    /// The bytes before `at` and the rest. An `at` past the end means the end.
    pub fn split_at(mut self, at: usize) -> (Self, Self) {
        let head = self.0.split_to(at.min(self.0.len()));
        (Self(head), self)
    }
}

impl Deref for Encoded {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl From<Vec<u8>> for Encoded {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }
}

impl From<&'static str> for Encoded {
    fn from(text: &'static str) -> Self {
        Self(Bytes::from_static(text.as_bytes()))
    }
}

struct Prefix<E> {
    encoder: E,
    messages: History,
    bytes: Bytes,
}

impl Request {
    /// Encodes [`messages`](Self::messages), and gives `finish` the encoder and all its output.
    ///
    /// If an earlier request of the turn encoded a prefix of them with the same settings, that
    /// encoder goes on from where it stopped and `fresh` is dropped.
    ///
    /// # Errors
    /// Those of [`MessageEncoder::encode`].
    pub fn encode_messages<E: MessageEncoder, T>(
        &self,
        fresh: E,
        finish: impl FnOnce(&E, Encoded) -> T,
    ) -> Result<T> {
        let usable = self.prefix.take::<Prefix<E>>().filter(|prefix| {
            prefix.encoder.same_settings(&fresh) && self.messages.starts_with(&prefix.messages)
        });
        let (mut encoder, done, mut out) = match usable {
            // Once the last request is sent the buffer has one owner again, and grows in place.
            Some(prefix) => (prefix.encoder, prefix.messages.len(), Vec::from(prefix.bytes)),
            None => (fresh, 0, Vec::new()),
        };
        for message in self.messages.iter_from(done) {
            encoder.encode(message, &mut out)?;
        }
        let bytes = Bytes::from(out);
        let finished = finish(&encoder, Encoded(bytes.clone()));
        self.prefix.put(Box::new(Prefix { encoder, messages: self.messages.clone(), bytes }));
        Ok(finished)
    }
}
