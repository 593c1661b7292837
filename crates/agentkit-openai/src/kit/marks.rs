//! Cache marks, and the fields of a request that steer the cache.

use agentkit_core::{
    kit::{OptionalForm, Vendor, Writer},
    provider::Request,
};
use serde_json::{Value, json};

/// What marks a content part as the end of a prefix to cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// OpenAI's, from GPT-5.6.
    Breakpoint,
    /// Claude's, for a gateway that passes it on.
    CacheControl,
}

/// OpenAI's marks, which a gateway may refuse.
pub fn breakpoints() -> OptionalForm {
    OptionalForm::new(&["prompt_cache_breakpoint", "prompt_cache_options"])
}

impl Mark {
    /// Marks the part that `json` has just closed.
    pub fn add_to_last_part(self, json: &mut Writer<'_>) {
        json.0.pop();
        match self {
            Self::Breakpoint => json.key("prompt_cache_breakpoint").raw(r#"{"mode":"explicit"}"#),
            Self::CacheControl => json.key("cache_control").raw(r#"{"type":"ephemeral"}"#),
        };
        json.end();
    }

    /// Writes `text` as the member `name`: a string, or with a `mark` a list of one part of this `kind`.
    /// Servers refuse a mark on empty text.
    pub fn write_text(
        mark: Option<Self>,
        json: &mut Writer<'_>,
        name: &str,
        kind: &str,
        text: &str,
    ) {
        let Some(mark) = mark.filter(|_| !text.trim_start().is_empty()) else {
            json.field(name, text);
            return;
        };
        mark.add_to_last_part(json.list(name).typed(kind).field("text", text).end());
        json.end_list();
    }

    /// Has the server cache the whole request, unless nothing will extend it.
    pub fn set_mode(self, fields: &mut Value, request: &Request, vendor: Vendor<'_>) {
        match (self, request.is_one_off) {
            (Self::Breakpoint, true) if vendor.get("prompt_cache_options")["mode"].is_null() => {
                fields["prompt_cache_options"] = json!({ "mode": "explicit" });
            }
            (Self::CacheControl, false) => fields["cache_control"] = json!({ "type": "ephemeral" }),
            _ => {}
        }
    }
}
