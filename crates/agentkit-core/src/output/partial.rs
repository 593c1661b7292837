//! Follows the JSON answer in a reply that is still streaming.
//!
//! It passes over the same reasoning, words and fences as `extract`, but reads each character once
//! and cannot look ahead. So its value is only a preview, and `extract` decides what the answer is.

use serde_json::Value;

use super::{
    extract::REASONING_TAGS, extract::is_set_apart, extract::starts_line, growing::GrowingObject,
    growing::is_space,
};

/// The answer so far. Every schema that is sent has an object at its root, so only objects count.
#[derive(Default)]
pub(crate) struct PartialAnswer {
    /// The text since the last reasoning ended, with `{}` in place of each object.
    prose: String,
    place: Place,
    /// The latest whole object that may be the answer.
    whole: Option<Value>,
    /// Whether the object that was opened last may be the answer. One within a sentence may not.
    is_candidate: bool,
    /// After broken JSON the next object may be a part of it, and must not be shown as the whole.
    follows_broken_json: bool,
}

#[derive(Default)]
enum Place {
    #[default]
    Prose,
    Reasoning,
    /// The next character tells an object from a `{placeholder}`.
    AfterBrace,
    Object(Box<GrowingObject>),
}

impl PartialAnswer {
    pub(crate) fn value(&self) -> Option<&Value> {
        match &self.place {
            Place::Object(object) if self.is_candidate => Some(&object.value),
            _ => self.whole.as_ref(),
        }
    }

    pub(crate) fn push(&mut self, mut text: &str) {
        while let Some(next) = text.chars().next() {
            match &mut self.place {
                Place::Object(object) => match object.read(&mut text) {
                    Some(()) if !object.is_whole() => {}
                    read => {
                        let value = read.map(|()| object.value.take());
                        self.end_object(value);
                    }
                },
                Place::AfterBrace if next == '"' || next == '}' => {
                    self.place = Place::Object(Box::new(GrowingObject::new()));
                }
                Place::AfterBrace if !is_space(next) => self.place = Place::Prose,
                _ => {
                    self.read_prose(next);
                    text = &text[next.len_utf8()..];
                }
            }
        }
    }

    /// `value` is `None` if the object was broken.
    fn end_object(&mut self, value: Option<Value>) {
        if self.is_candidate {
            self.follows_broken_json = value.is_none();
            self.whole = value;
        }
        self.prose.push('}');
        self.place = Place::Prose;
    }

    fn read_prose(&mut self, next: char) {
        if next == '{' && matches!(self.place, Place::Prose) {
            self.follows_broken_json |= self.prose.trim_end().ends_with('[');
            // Deltas do not show where a text block ends, and the answer may fill the last block.
            let starts_block = self.prose.ends_with(['.', '!', '?']);
            self.is_candidate =
                !self.follows_broken_json && (starts_block || is_set_apart(&self.prose));
            self.place = Place::AfterBrace;
        }
        self.prose.push(next);
        if next == '>' || next == ']' {
            self.read_tag();
        }
    }

    fn read_tag(&mut self) {
        let before = |tag: &str| {
            let (before, end) =
                self.prose.split_at_checked(self.prose.len().checked_sub(tag.len())?)?;
            end.eq_ignore_ascii_case(tag).then_some(before)
        };
        if REASONING_TAGS.iter().any(|(open, _)| before(open).is_some_and(starts_line)) {
            self.place = Place::Reasoning;
        } else if REASONING_TAGS.iter().any(|(_, close)| before(close).is_some()) {
            // Without an opening tag, which a template can consume, all so far was reasoning.
            let whole = self.whole.take().filter(|_| matches!(self.place, Place::Reasoning));
            *self = Self { whole, ..Self::default() };
        }
    }
}
