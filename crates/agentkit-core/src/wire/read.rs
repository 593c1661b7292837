//! Borrowed, bounded pieces for reading events. A tree of values could be a hundred times the size
//! of its text.

use std::{borrow::Cow, fmt, marker::PhantomData, ops::Deref};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use super::write::Writer;
use crate::data::{error::Error, error::ErrorKind, error::Result};

/// The most blocks, items or calls in one reply.
pub const MAX_BLOCKS: usize = 4096;
const MAX_MEMBERS: usize = 256;

/// Checks that a reply with `count` blocks can take another.
///
/// # Errors
/// `LimitExceeded` if it cannot.
pub fn room_for_block(count: usize) -> Result<()> {
    if count < MAX_BLOCKS {
        return Ok(());
    }
    Err(Error::new(ErrorKind::LimitExceeded, format!("the reply has over {MAX_BLOCKS} blocks")))
}

/// A string that is borrowed unless it has escapes. A bare `Cow` in an `Option` never borrows.
#[derive(Debug, Default, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// An array of at most [`MAX_BLOCKS`] elements.
#[derive(Debug)]
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Elements<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Elements<T> {
            type Value = List<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "an array of at most {MAX_BLOCKS} elements")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<List<T>, A::Error> {
                let mut list = Vec::new();
                while let Some(element) = input.next_element()? {
                    if list.len() == MAX_BLOCKS {
                        return Err(de::Error::invalid_length(MAX_BLOCKS + 1, &self));
                    }
                    list.push(element);
                }
                Ok(List(list))
            }
        }

        input.deserialize_seq(Elements(PhantomData))
    }
}

/// An object's members in order, each value still as its text.
#[derive(Debug, Default)]
pub struct Members<'a>(Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Members<'a> {
    /// The members.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &'a RawValue)> {
        self.0.iter().map(|(name, value)| (&**name, *value))
    }

    /// A member that is not null.
    pub fn get(&self, name: &str) -> Option<&'a RawValue> {
        self.iter().find(|(key, value)| *key == name && value.get() != "null").map(|(_, v)| v)
    }

    /// A member that is a string and not empty.
    pub fn text(&self, name: &str) -> Option<Cow<'a, str>> {
        let Text(text) = serde_json::from_str(self.get(name)?.get()).ok()?;
        Some(text).filter(|text| !text.is_empty())
    }

    /// A member as `T`, or `T`'s default if it is absent or null.
    ///
    /// # Errors
    /// If it has another shape.
    pub fn parse<T: Deserialize<'a> + Default>(&self, name: &str) -> serde_json::Result<T> {
        self.get(name).map_or_else(|| Ok(T::default()), |value| serde_json::from_str(value.get()))
    }

    /// Removes the members of these names.
    #[must_use]
    pub fn without(mut self, names: &[&str]) -> Self {
        self.0.retain(|(name, _)| !names.contains(&&**name));
        self
    }

    /// Removes the members that are null, `""` or `[]`.
    #[must_use]
    pub fn filled(mut self) -> Self {
        self.0.retain(|(_, value)| !matches!(value.get(), "null" | "\"\"" | "[]"));
        self
    }

    /// Sets a member, in its old place if it has one.
    pub fn set(&mut self, name: &'a str, value: &'a RawValue) {
        match self.0.iter_mut().find(|(key, _)| key == name) {
            Some(member) => member.1 = value,
            None => self.0.push((name.into(), value)),
        }
    }

    /// Whether there are no members.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The object as JSON text.
    pub fn to_json(&self) -> String {
        let mut json = Vec::new();
        Writer(&mut json).object().members(self).end();
        String::from_utf8(json).unwrap_or_default()
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Members<'a> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Entries;

        impl<'de> Visitor<'de> for Entries {
            type Value = Members<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "an object of at most {MAX_MEMBERS} members")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Members<'de>, A::Error> {
                let mut members = Vec::new();
                while let Some((Text(name), value)) = input.next_entry()? {
                    if members.len() == MAX_MEMBERS {
                        return Err(de::Error::invalid_length(MAX_MEMBERS + 1, &self));
                    }
                    members.push((name, value));
                }
                Ok(Members(members))
            }
        }

        input.deserialize_map(Entries)
    }
}
