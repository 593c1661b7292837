//! Reads a delta by comparing it with an earlier one, which costs far less than parsing it.
//!
//! The deltas of one block differ only in their text, a counter and padding. If all other bytes of
//! an event equal those of one that was parsed, it means the same with another text.

use std::borrow::Cow;

use serde::{Deserialize, de::IgnoredAny};

use super::json::Text;

/// Members that change with each of OpenAI's events, and that no decoder reads.
const IGNORED_KEYS: [&str; 2] = ["\"obfuscation\":", "\"sequence_number\":"];
/// Only one parsed delta in this many becomes a template. So a short reply keeps none, and a
/// server whose events never repeat costs little more.
const LEARN_EVERY: u8 = 8;
const MAX_TEMPLATE_BYTES: usize = 1024;

/// What a decoder remembers of its latest delta. Show it every event, with [`read`](Self::read).
#[derive(Default)]
pub struct Repeats {
    template: Option<Template>,
    parsed: u8,
}

/// An event without its changing values and its closing brace. It is small enough to lie in its
/// decoder, since each further allocation costs a busy server a cache miss for each delta.
struct Template {
    fixed: Box<str>,
    /// Where each value was cut from `fixed`, in order, and whether it is the text.
    holes: [Option<(u16, bool)>; IGNORED_KEYS.len() + 1],
    target: usize,
}

impl Repeats {
    /// The target and the text of `data`, if it repeats the learned delta. Any other event may
    /// change what that delta means, so it ends the repetition.
    #[inline]
    pub fn read<'a>(&mut self, data: &'a str) -> Option<(usize, Cow<'a, str>)> {
        let template = self.template.as_ref()?;
        let found = template.text_of(data).map(|text| (template.target, text));
        if found.is_none() {
            self.template = None;
        }
        found
    }

    /// Notes a parsed event that does nothing but add `text` to the decoder's block `target`.
    /// `key` is the name of the text's member, with its quotes and colon.
    #[inline]
    pub fn learn(&mut self, data: &str, key: &str, text: &str, target: usize) {
        self.parsed = (self.parsed + 1) % LEARN_EVERY;
        if self.parsed == 0 && data.len() <= MAX_TEMPLATE_BYTES {
            self.template = Template::of(data, key, target)
                .filter(|template| template.text_of(data).is_some_and(|read| read == text));
        }
    }
}

impl Template {
    fn of(data: &str, key: &str, target: usize) -> Option<Self> {
        let value_after = |key: &str| {
            let at = data.find(key).filter(|at| data.rfind(key) == Some(*at))?;
            Some(at + key.len())
        };
        let mut values = vec![(value_after(key)?, true)];
        values.extend(IGNORED_KEYS.into_iter().filter_map(value_after).map(|at| (at, false)));
        values.sort_unstable();

        let (mut fixed, mut holes, mut copied) = (String::new(), [None; _], 0);
        for (hole, (start, is_text)) in holes.iter_mut().zip(values) {
            fixed += data.get(copied..start)?;
            *hole = Some((fixed.len().try_into().ok()?, is_text));
            let (IgnoredAny, rest) = split_value(data.get(start..)?)?;
            copied = data.len() - rest.len();
        }
        fixed += data.get(copied..)?.strip_suffix('}')?.trim_end_matches(' ');
        Some(Self { fixed: fixed.into(), holes, target })
    }

    fn text_of<'a>(&self, mut data: &'a str) -> Option<Cow<'a, str>> {
        let (mut text, mut compared) = (None, 0);
        for &(hole, is_text) in self.holes.iter().flatten() {
            let hole = usize::from(hole);
            let value = data.strip_prefix(self.fixed.get(compared..hole)?)?;
            if is_text {
                (text, data) = split_value(value).map(|(Text(text), rest)| (Some(text), rest))?;
            } else {
                (IgnoredAny, data) = split_value(value)?;
            }
            compared = hole;
        }
        // Anthropic pads each event with a random number of spaces.
        let end = data.strip_prefix(self.fixed.get(compared..)?)?.trim_start_matches(' ');
        text.filter(|_| end == "}")
    }
}

/// The JSON value that `json` starts with, and the rest of it.
fn split_value<'a, T: Deserialize<'a>>(json: &'a str) -> Option<(T, &'a str)> {
    let mut values = serde_json::Deserializer::from_str(json).into_iter();
    let value = values.next()?.ok()?;
    Some((value, json.get(values.byte_offset()..)?))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    const EVENT: &str =
        r#"{"sequence_number":7,"index":0,"delta":{"text":"Hi"},"obfuscation":"xy"  }"#;

    fn learned(event: &str) -> Repeats {
        let mut repeats = Repeats::default();
        (0..LEARN_EVERY).for_each(|_| repeats.learn(event, "\"text\":", "Hi", 3));
        repeats
    }

    #[test]
    fn a_repeat_may_differ_in_its_text_counter_and_padding() {
        let next = r#"{"sequence_number":10,"index":0,"delta":{"text":"a\n\"é"},"obfuscation":""}"#;
        let mut repeats = learned(EVENT);
        assert_eq!(repeats.read(next), Some((3, "a\n\"é".into())));
        assert_eq!(repeats.read(&EVENT.replace("\"index\":0", "\"index\":1")), None);
        assert_eq!(repeats.read(next), None, "another event came between");
    }

    #[test]
    fn an_event_that_names_its_text_twice_is_not_learned() {
        let twice = r#"{"delta":{"text":"Hi"},"whole":{"text":"Hi"}}"#;
        assert_eq!(learned(twice).read(twice), None);
    }

    #[test]
    fn a_damaged_event_is_read_as_a_parser_reads_it_or_not_at_all() {
        let meaning = |event: &str| {
            let mut value: Value = serde_json::from_str(event).unwrap();
            value["sequence_number"].take();
            value["obfuscation"].take();
            (value["delta"]["text"].take(), value)
        };
        let mut matched = 0;
        for at in 0..EVENT.len() {
            for piece in ["", "\"", "\\", "}", "{", ",", " ", "0", "x", "\n", "\",\"a\":\"", "null"]
            {
                for removed in 0..2 {
                    let event = [&EVENT[..at], piece, &EVENT[at + removed..]].concat();
                    if let Some((_, text)) = learned(EVENT).read(&event) {
                        assert_eq!(meaning(&event), (text.into(), meaning(EVENT).1), "{event}");
                        matched += 1;
                    }
                }
            }
        }
        assert!(matched > EVENT.len(), "only {matched} events were read");
    }
}
