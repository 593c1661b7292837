//! Writes JSON straight from borrowed data.

use serde::Serialize;

use super::read::Members;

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
