//! Reads usage so that no odd value in it can fail a reply that is whole and paid for.

use std::{fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, SeqAccess, Visitor, value::MapAccessDeserializer},
};
use serde_json::value::RawValue;

/// A token count: a whole number however it is written, such as `10`, `10.0` or `"10"`. Any other
/// value is an unknown count.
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
