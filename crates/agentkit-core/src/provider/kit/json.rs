//! Reads and writes JSON in borrowed, bounded pieces. A tree of values could be a hundred times the
//! size of its text.

use std::{borrow::Cow, fmt, marker::PhantomData, ops::Deref};

use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor, value::MapAccessDeserializer};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use crate::data::{error::Error, error::ErrorKind, error::Result};

/// The most blocks, items or calls in one reply.
const MAX_BLOCKS: usize = 4096;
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

/// An array of at most 4,096 elements.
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

/// A token count: a whole number however it is written, such as `10`, `10.0` or `"10"`. Any other
/// value is an unknown count, so that it cannot fail a reply that is whole and paid for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Count(pub Option<u64>);

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        // The text is taken as it stands, because the parser would fail on a number such as 1e999.
        let text = <&RawValue>::deserialize(input)?.get().trim_matches('"');
        Ok(Self(text.parse().ok().or_else(|| {
            let number: f64 = text.trim().parse().ok()?;
            let is_count = number.fract() == 0.0 && (0.0..u64::MAX as f64).contains(&number);
            is_count.then_some(number as u64)
        })))
    }
}

/// A name that a server gives, such as a reply's id. A value that is no string, or is empty, is `None`.
#[derive(Debug, Default)]
pub struct Name(pub Option<String>);

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let name = serde_json::from_str::<String>(<&RawValue>::deserialize(input)?.get());
        Ok(Self(name.ok().filter(|name| !name.is_empty())))
    }
}

/// An object of counts. A value that is no object is `None`.
#[derive(Clone, Copy, Debug)]
pub struct Lenient<T>(pub Option<T>);

impl<T> Default for Lenient<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Lenient<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(ObjectOrNone(PhantomData)).map(Self)
    }
}

struct ObjectOrNone<T>(PhantomData<T>);

macro_rules! none_for {
    ($($visit:ident($($value:ty)?)),+) => {$(
        fn $visit<E>(self $(, _: $value)?) -> Result<Option<T>, E> {
            Ok(None)
        }
    )+};
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for ObjectOrNone<T> {
    type Value = Option<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<Option<T>, A::Error> {
        T::deserialize(MapAccessDeserializer::new(members)).map(Some)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<Option<T>, A::Error> {
        IgnoredAny.visit_seq(elements).map(|_| None)
    }

    none_for!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );
}

/// Appends JSON to a buffer, and puts in the commas. The caller closes what it opens.
#[derive(Debug)]
pub struct Writer<'a>(pub &'a mut Vec<u8>);

impl Writer<'_> {
    fn separate(&mut self) -> &mut Vec<u8> {
        if !matches!(self.0.last(), None | Some(b'[' | b'{' | b':' | b',')) {
            self.0.push(b',');
        }
        self.0
    }

    /// Writes text that is JSON already.
    pub fn raw(&mut self, json: &str) -> &mut Self {
        self.separate().extend_from_slice(json.as_bytes());
        self
    }

    /// Writes a string, a number or a JSON value.
    pub fn value(&mut self, value: impl Serialize) -> &mut Self {
        let written = serde_json::to_writer(self.separate(), &value);
        debug_assert!(written.is_ok(), "strings, numbers and JSON values always serialise");
        self
    }

    /// Starts a member, whose value comes next.
    pub fn key(&mut self, name: &str) -> &mut Self {
        self.value(name).0.push(b':');
        self
    }

    /// Writes a member.
    pub fn field(&mut self, name: &str, value: impl Serialize) -> &mut Self {
        self.key(name).value(value)
    }

    /// Writes a member if it has a value.
    pub fn optional(&mut self, name: &str, value: Option<impl Serialize>) -> &mut Self {
        match value {
            Some(value) => self.field(name, value),
            None => self,
        }
    }

    /// Writes the members of another object.
    pub fn members(&mut self, members: &Members<'_>) -> &mut Self {
        members.iter().fold(self, |json, (name, value)| json.field(name, value))
    }

    /// Opens an object.
    pub fn object(&mut self) -> &mut Self {
        self.raw("{")
    }

    /// Opens an object whose first member is this `type`.
    pub fn typed(&mut self, kind: &str) -> &mut Self {
        self.object().field("type", kind)
    }

    /// Closes an object.
    pub fn end(&mut self) -> &mut Self {
        self.0.push(b'}');
        self
    }

    /// Starts a member whose value is an array.
    pub fn list(&mut self, name: &str) -> &mut Self {
        self.key(name).raw("[")
    }

    /// Closes an array.
    pub fn end_list(&mut self) -> &mut Self {
        self.0.push(b']');
        self
    }
}
