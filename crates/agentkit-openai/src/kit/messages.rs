//! The walk over a request's messages, which is the same in both protocols.

use agentkit_core::{
    Message, Result, Role,
    kit::{Sources, Writer},
    provider::{MessageEncoder, Request},
};

use super::marks::Mark;

/// How one of the protocols writes messages.
pub trait WireForm: Send + 'static {
    /// As [`MessageEncoder::same_settings`].
    fn same_settings(&self, fresh: &Self) -> bool;

    /// Writes a user's message, with `mark` on its last part.
    ///
    /// # Errors
    /// If the protocol cannot carry it.
    fn user(&mut self, message: &Message, mark: Option<Mark>, json: &mut Writer<'_>) -> Result<()>;

    /// Writes the reply that is at `position` in the request.
    ///
    /// # Errors
    /// If the protocol cannot carry it.
    fn reply(&mut self, message: &Message, position: usize, json: &mut Writer<'_>) -> Result<()>;
}

/// Encodes messages in a [`WireForm`].
#[derive(Debug)]
pub struct Encoder<F> {
    /// The form, with what it has learned from the messages so far.
    pub form: F,
    /// The mark, and the positions of the messages that get it.
    marks: Option<(Mark, [Option<usize>; 2])>,
    sources: Sources,
    position: usize,
}

impl<F> Encoder<F> {
    /// An encoder that puts `mark` at the request's cache points. No reply can hold a mark, so each
    /// goes on the last of the user's messages before its point.
    pub fn new(form: F, request: &Request, mark: Option<Mark>) -> Self {
        let is_users = |at: &usize| request.messages.get(*at).is_some_and(|m| m.role == Role::User);
        let points = request.cache_points.map(|point| point.min(request.messages.len()));
        let marks = mark.map(|mark| (mark, points.map(|point| (0..point).rfind(is_users))));
        Self { form, marks, sources: Sources::of(request, false), position: 0 }
    }
}

impl<F: WireForm> MessageEncoder for Encoder<F> {
    fn same_settings(&self, fresh: &Self) -> bool {
        (self.marks, self.sources) == (fresh.marks, fresh.sources)
            && self.form.same_settings(&fresh.form)
    }

    fn encode(&mut self, message: &Message, out: &mut Vec<u8>) -> Result<()> {
        let (position, json) = (self.position, &mut Writer(out));
        self.position += 1;
        if message.role == Role::Assistant {
            return self.form.reply(message, position, json);
        }
        let mark = self.marks.filter(|(_, at)| at.contains(&Some(position)));
        self.form.user(&self.sources.apply(message), mark.map(|(mark, _)| mark), json)
    }
}
