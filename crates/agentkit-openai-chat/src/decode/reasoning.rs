//! Collects reasoning, which servers send in four different places.

use std::{borrow::Cow, collections::VecDeque};

use agentkit_core::{
    Block, Native, Result,
    kit::{self, Members, Writer},
    provider::ProviderEvent,
};
use serde_json::value::RawValue;

use crate::BLOCK_FORMAT;

const DETAILS: &str = "reasoning_details";
/// No server sends more; it bounds what one entry can collect from its fragments.
const MAX_DETAIL_MEMBERS: usize = 64;

#[derive(Default)]
pub(super) struct Reasoning {
    text: String,
    /// The field that brought the first text. Others repeat it.
    field: Option<&'static str>,
    details: Vec<Detail>,
}

/// An entry of `reasoning_details`, joined from its fragments.
#[derive(Default)]
struct Detail {
    /// The member that holds the readable part, and that part.
    text: Option<(&'static str, String)>,
    members: Vec<(String, Box<RawValue>)>,
}

impl Reasoning {
    pub(super) fn add(
        &mut self,
        field: &'static str,
        text: Cow<'_, str>,
        out: &mut VecDeque<ProviderEvent>,
    ) {
        if !text.is_empty() && *self.field.get_or_insert(field) == field {
            self.text.push_str(&text);
            out.push_back(ProviderEvent::ThinkingDelta(text.into_owned()));
        }
    }

    pub(super) fn add_detail(
        &mut self,
        fragment: Members<'_>,
        out: &mut VecDeque<ProviderEvent>,
    ) -> Result<()> {
        let place = |detail: &Detail| {
            ["type", "index"]
                .iter()
                .all(|key| detail.get(key) == fragment.get(key).map(RawValue::get))
        };
        let key = ["text", "summary"].into_iter().find(|key| fragment.get(key).is_some());
        let text = key.and_then(|key| fragment.text(key)).unwrap_or_default();
        // Encrypted data comes whole, and a signature ends its text.
        let continued = self.details.iter().rposition(place).filter(|at| {
            let signed = self.details.get(*at).is_some_and(|d| d.get("signature").is_some());
            fragment.get("data").is_none() && (!signed || text.is_empty())
        });
        if continued.is_none() {
            kit::room_for_block(self.details.len())?;
            self.details.push(Detail::default());
        }
        let at = continued.unwrap_or(self.details.len() - 1);
        if let Some(detail) = self.details.get_mut(at) {
            if let Some(key) = key {
                detail.text.get_or_insert((key, String::new())).1.push_str(&text);
            }
            detail.update(&fragment.without(key.as_slice()).filled());
        }
        self.add(DETAILS, text, out);
        Ok(())
    }

    pub(super) fn into_block(self) -> Option<Block> {
        if self.text.is_empty() && self.details.is_empty() {
            return None;
        }
        let mut native = Vec::new();
        let mut json = Writer(&mut native);
        json.object().optional("field", self.field.filter(|field| *field != DETAILS));
        if !self.details.is_empty() {
            json.list(DETAILS);
            for detail in &self.details {
                detail.members.iter().fold(json.object(), |json, (name, v)| json.field(name, v));
                detail.text.iter().fold(&mut json, |json, (key, text)| json.field(key, text)).end();
            }
            json.end_list();
        }
        json.end();
        let native = Native::new(BLOCK_FORMAT, String::from_utf8_lossy(&native));
        Some(Block::thinking(self.text).with_native(native))
    }
}

impl Detail {
    fn get(&self, name: &str) -> Option<&str> {
        self.members.iter().find(|(key, _)| key == name).map(|(_, value)| value.get())
    }

    fn update(&mut self, fragment: &Members<'_>) {
        for (name, value) in fragment.iter() {
            let has_room = self.members.len() < MAX_DETAIL_MEMBERS;
            match self.members.iter_mut().find(|(key, _)| key == name) {
                Some((_, known)) if known.get() == value.get() => {}
                Some((_, known)) => *known = value.to_owned(),
                None if has_room => self.members.push((name.to_owned(), value.to_owned())),
                None => {}
            }
        }
    }
}
