//! Parses one JSON object from text that arrives in pieces, into a value that grows in place.

use serde_json::{Map, Value};

/// The deepest nesting that `serde_json` reads, and so the deepest that an answer can have.
const MAX_DEPTH: usize = 127;

/// An object whose opening brace has been read.
///
/// A string is part of the value from its opening quote on. A number or a literal is added only when
/// it is whole, since the `12` of `1250` would be a wrong value and not a short one.
pub(super) struct GrowingObject {
    /// What is still being read is always the last child of the last child, and so on.
    pub(super) value: Value,
    open_containers: usize,
    expected: Expected,
    /// The name of the member whose value has not begun.
    key: String,
    /// The start of a number, a literal or an escape.
    token: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Expected {
    KeyOrEnd,
    Key,
    RestOfKey,
    Colon,
    ValueOrEnd,
    Value,
    RestOfString,
    RestOfScalar,
    CommaOrEnd,
}

impl GrowingObject {
    pub(super) fn new() -> Self {
        Self {
            value: Map::new().into(),
            open_containers: 1,
            expected: Expected::KeyOrEnd,
            key: String::new(),
            token: String::new(),
        }
    }

    pub(super) fn is_whole(&self) -> bool {
        self.open_containers == 0
    }

    /// Consumes `text` up to the object's end. Returns `None` if it is not JSON, and leaves `text` at
    /// the character that showed this.
    pub(super) fn read(&mut self, text: &mut &str) -> Option<()> {
        while let Some(next) = text.chars().next().filter(|_| !self.is_whole()) {
            let used = match self.expected {
                Expected::RestOfKey | Expected::RestOfString => self.read_string(text, next)?,
                Expected::RestOfScalar => self.read_scalar(next)?,
                _ if is_space(next) => 1,
                _ => self.read_mark(next).map(|()| 1)?,
            };
            *text = &text[used..];
        }
        Some(())
    }

    /// Reads punctuation, or the first character of a value.
    fn read_mark(&mut self, mark: char) -> Option<()> {
        use Expected as E;
        self.expected = match (self.expected, mark) {
            (E::KeyOrEnd | E::Key, '"') => E::RestOfKey,
            (E::Colon, ':') => E::Value,
            (E::CommaOrEnd, ',') if self.container()?.is_object() => E::Key,
            (E::CommaOrEnd, ',') => E::Value,
            (E::KeyOrEnd | E::ValueOrEnd | E::CommaOrEnd, '}' | ']') => {
                (self.container()?.is_object() == (mark == '}')).then_some(())?;
                self.open_containers -= 1;
                E::CommaOrEnd
            }
            (E::ValueOrEnd | E::Value, '"') => self.add("".into()).map(|()| E::RestOfString)?,
            (E::ValueOrEnd | E::Value, '{') => {
                self.open(Map::new().into()).map(|()| E::KeyOrEnd)?
            }
            (E::ValueOrEnd | E::Value, '[') => {
                self.open(Value::Array(Vec::new())).map(|()| E::ValueOrEnd)?
            }
            (E::ValueOrEnd | E::Value, '-' | '0'..='9' | 't' | 'f' | 'n') => {
                self.token.push(mark);
                E::RestOfScalar
            }
            _ => return None,
        };
        Some(())
    }

    /// Returns the number of bytes used, which is 0 for the character that ends the scalar.
    fn read_scalar(&mut self, next: char) -> Option<usize> {
        if next.is_ascii_alphanumeric() || "+-.".contains(next) {
            self.token.push(next);
            return Some(1);
        }
        let scalar = serde_json::from_str(&self.token).ok()?;
        self.token.clear();
        self.expected = Expected::CommaOrEnd;
        self.add(scalar).map(|()| 0)
    }

    /// Returns the number of bytes used.
    fn read_string(&mut self, text: &str, next: char) -> Option<usize> {
        if next == '\\' || !self.token.is_empty() {
            self.token.push(next);
            if is_whole_escape(&self.token) {
                let decoded: String = serde_json::from_str(&format!("\"{}\"", self.token)).ok()?;
                self.token.clear();
                self.string()?.push_str(&decoded);
            }
            return Some(next.len_utf8());
        }
        if next == '"' {
            let is_key = self.expected == Expected::RestOfKey;
            self.expected = if is_key { Expected::Colon } else { Expected::CommaOrEnd };
            return Some(1);
        }
        let plain = text.find(|c| c == '"' || c == '\\' || c < ' ').unwrap_or(text.len());
        self.string()?.push_str(&text[..plain]);
        (plain > 0).then_some(plain)
    }

    fn open(&mut self, container: Value) -> Option<()> {
        self.add(container)?;
        self.open_containers += 1;
        (self.open_containers <= MAX_DEPTH).then_some(())
    }

    fn add(&mut self, child: Value) -> Option<()> {
        let key = std::mem::take(&mut self.key);
        match self.container()? {
            Value::Object(members) => {
                // A repeated key replaces the earlier member, and must still come last.
                members.swap_remove(&key);
                members.insert(key, child);
            }
            items => items.as_array_mut()?.push(child),
        }
        Some(())
    }

    /// The innermost open object or array.
    fn container(&mut self) -> Option<&mut Value> {
        (1..self.open_containers).try_fold(&mut self.value, |parent, _| last_child(parent))
    }

    /// The key or the string that is being read.
    fn string(&mut self) -> Option<&mut String> {
        if self.expected == Expected::RestOfKey {
            return Some(&mut self.key);
        }
        match last_child(self.container()?)? {
            Value::String(text) => Some(text),
            _ => None,
        }
    }
}

fn last_child(parent: &mut Value) -> Option<&mut Value> {
    match parent {
        Value::Object(members) => members.values_mut().next_back(),
        items => items.as_array_mut()?.last_mut(),
    }
}

pub(super) fn is_space(character: char) -> bool {
    matches!(character, ' ' | '\t' | '\n' | '\r')
}

/// The first half of a surrogate pair is decoded together with the second.
fn is_whole_escape(escape: &str) -> bool {
    let length = match escape.as_bytes() {
        [_, b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => 12,
        [_, b'u', ..] => 6,
        _ => 2,
    };
    escape.len() >= length
}
