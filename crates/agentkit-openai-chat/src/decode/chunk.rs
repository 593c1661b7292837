//! The chunks of a stream, borrowed from their text.

use std::{borrow::Cow, fmt};

use agentkit_core::kit::{Lenient, List, Members, Text};
use agentkit_openai::kit::Counts;
use serde::{
    Deserialize, Deserializer,
    de::{self, SeqAccess, Visitor, value::SeqAccessDeserializer},
};
use serde_json::value::RawValue;

#[derive(Deserialize)]
pub(super) struct Chunk<'a> {
    #[serde(borrow, default, deserialize_with = "first_choice")]
    pub(super) choices: Option<Choice<'a>>,
    #[serde(default)]
    pub(super) usage: Lenient<Box<Counts>>,
    pub(super) x_groq: Option<Box<Groq<'a>>>,
    pub(super) error: Option<&'a RawValue>,
    /// With no `choices`, the text of a flat error.
    pub(super) message: Option<&'a RawValue>,
    pub(super) citations: Option<&'a RawValue>,
    pub(super) search_results: Option<&'a RawValue>,
}

impl Chunk<'_> {
    /// The text of a chunk that has nothing else to act on. The patterns name every field, so
    /// that a new one cannot be overlooked.
    pub(super) fn only_text(&self) -> Option<&str> {
        let Self {
            choices: Some(Choice { index: _, delta: Some(delta), finish_reason: None, error: None }),
            usage: Lenient(None),
            x_groq: None,
            error: None,
            message: None,
            citations: None,
            search_results: _,
        } = self
        else {
            return None;
        };
        match delta {
            Delta {
                content: Some(Content::Text(text)),
                refusal: None,
                reasoning_content: None,
                reasoning: None,
                reasoning_details: None,
                tool_calls: None,
                annotations: None,
                extra_content: None,
            } => Some(text),
            _ => None,
        }
    }
}

#[derive(Deserialize)]
pub(super) struct Choice<'a> {
    index: Option<u32>,
    #[serde(borrow)]
    pub(super) delta: Option<Delta<'a>>,
    pub(super) finish_reason: Option<Text<'a>>,
    pub(super) error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub(super) struct Delta<'a> {
    #[serde(borrow)]
    pub(super) content: Option<Content<'a>>,
    pub(super) refusal: Option<Text<'a>>,
    pub(super) reasoning_content: Option<Text<'a>>,
    pub(super) reasoning: Option<Text<'a>>,
    pub(super) reasoning_details: Option<List<Members<'a>>>,
    pub(super) tool_calls: Option<List<Fragment<'a>>>,
    pub(super) annotations: Option<&'a RawValue>,
    pub(super) extra_content: Option<&'a RawValue>,
}

/// A piece of a tool call.
#[derive(Deserialize)]
pub(super) struct Fragment<'a> {
    pub(super) index: Option<i64>,
    #[serde(borrow)]
    pub(super) id: Option<Text<'a>>,
    pub(super) function: Option<Function<'a>>,
    pub(super) extra_content: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
pub(super) struct Function<'a> {
    #[serde(borrow)]
    pub(super) name: Option<Text<'a>>,
    /// JSON inside a string, or from some servers directly.
    pub(super) arguments: Option<&'a RawValue>,
}

pub(super) enum Content<'a> {
    Text(Cow<'a, str>),
    Parts(Vec<Members<'a>>),
}

impl<'de: 'a, 'a> Deserialize<'de> for Content<'a> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct TextOrParts;

        impl<'de> Visitor<'de> for TextOrParts {
            type Value = Content<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string or an array of parts")
            }

            fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<Self::Value, E> {
                Ok(Content::Text(Cow::Borrowed(text)))
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                Ok(Content::Text(Cow::Owned(text.to_owned())))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, parts: A) -> Result<Self::Value, A::Error> {
                Ok(Content::Parts(List::deserialize(SeqAccessDeserializer::new(parts))?.0))
            }
        }

        input.deserialize_any(TextOrParts)
    }
}

/// Only one choice is ever asked for, so it needs no vector.
fn first_choice<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Choice<'de>>, D::Error> {
    struct Choices;

    impl<'de> Visitor<'de> for Choices {
        type Value = Option<Choice<'de>>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an array of choices")
        }

        fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
            Ok(None)
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut choices: A) -> Result<Self::Value, A::Error> {
            let mut first: Option<Choice<'de>> = choices.next_element()?;
            while first.as_ref().is_some_and(|choice| choice.index > Some(0)) {
                first = choices.next_element()?;
            }
            while first.is_some() && choices.next_element::<de::IgnoredAny>()?.is_some() {}
            Ok(first)
        }
    }

    input.deserialize_any(Choices)
}

#[derive(Deserialize)]
pub(super) struct Groq<'a> {
    /// Why the server stopped the stream early.
    #[serde(borrow)]
    pub(super) error: Option<&'a RawValue>,
    #[serde(default)]
    pub(super) usage: Lenient<Box<Counts>>,
}
