//! What is known of OpenAI's models on this protocol. Any other gets whatever the caller asks for.

use agentkit_core::{
    Effort::{self, High, Low, Max, Medium, Minimal, XHigh},
    Result,
    wire::{Subset, is_model, is_simple_pattern, unsupported},
};

#[derive(Clone, Copy)]
pub(crate) struct Model {
    pub(crate) reasons_by_default: bool,
    pub(crate) efforts: &'static [Effort],
    pub(crate) tools_while_reasoning: bool,
    pub(crate) stop_sequences: bool,
    pub(crate) limits: Option<Limits>,
}

/// In tokens.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) context: u64,
    pub(crate) output: u32,
}

const ALWAYS: Model = Model {
    reasons_by_default: true,
    efforts: &[Low, Medium, High, XHigh, Max],
    tools_while_reasoning: false,
    stop_sequences: true,
    limits: None,
};
const OPTIONAL: Model = Model { efforts: &[Effort::None, Low, Medium, High, XHigh, Max], ..ALWAYS };
const V5_5: Model = Model {
    efforts: &[Effort::None, Low, Medium, High, XHigh],
    tools_while_reasoning: true,
    ..ALWAYS
};
const V5_1: Model = Model { reasons_by_default: false, ..V5_5 };
const O_SERIES: Model = Model { efforts: &[Low, Medium, High], ..V5_5 };

const MODELS: &[(&[&str], Model)] = &[
    (&["6.1-terra", "6-sol", "5.6", "5.6-sol", "5.6-terra", "5.6-luna"], OPTIONAL),
    (&["6-luna"], Model { stop_sequences: false, ..OPTIONAL }),
    (&["6.3-astra"], Model { stop_sequences: false, ..ALWAYS }),
    (
        &["6.2-sol"],
        Model { limits: Some(Limits { context: 1_050_000, output: 128_000 }), ..ALWAYS },
    ),
    (&["6.2-astra", "6-astra", "6.1-sol"], ALWAYS),
    (&["5.5"], V5_5),
    (&["5.4", "5.4-mini", "5.4-nano"], Model { tools_while_reasoning: false, ..V5_1 }),
    (&["5.3", "5.2", "5.1"], V5_1),
    (&["5", "5-mini", "5-nano"], Model { efforts: &[Minimal, Low, Medium, High], ..V5_5 }),
    (&["o1", "o3-mini"], O_SERIES),
    (&["o3", "o4-mini"], Model { stop_sequences: false, ..O_SERIES }),
    (&["4.1", "4.1-mini", "4.1-nano", "4o", "4o-mini"], Model { efforts: &[Effort::None], ..V5_1 }),
];

/// Whether this names a model that only OpenAI serves, listed or not.
pub(crate) fn is_from_openai(id: &str) -> bool {
    let version = id.strip_prefix("gpt-").or_else(|| id.strip_prefix('o'));
    version.is_some_and(|version| version.starts_with(|c: char| c.is_ascii_digit()))
}

impl Model {
    pub(crate) fn find(id: &str) -> Option<Self> {
        let id = id.strip_prefix("gpt-").or(id.starts_with('o').then_some(id))?;
        let listed = MODELS.iter().find(|(names, _)| names.iter().any(|name| is_model(id, name)));
        listed.map(|(_, model)| *model)
    }

    /// Refuses an effort or a temperature that the model is known to refuse.
    pub(crate) fn check(self, name: &str, effort: Option<Effort>, sampled: bool) -> Result<()> {
        let reasons = effort.map_or(self.reasons_by_default, |effort| effort != Effort::None);
        let fault = match effort {
            Some(effort) if !self.efforts.contains(&effort) => {
                let levels: Vec<_> = self.efforts.iter().map(|level| level.as_str()).collect();
                format!("{name} has no `effort` {}; use {}", effort.as_str(), levels.join(", "))
            }
            _ if sampled && reasons && self.efforts.contains(&Effort::None) => format!(
                "{name} takes no `temperature` while it reasons; unset it, or set `effort` to none"
            ),
            _ if sampled && reasons => {
                format!("{name} always reasons, so it takes no `temperature`; unset it")
            }
            _ => return Ok(()),
        };
        Err(unsupported(fault))
    }

    /// A model that never reasons refuses the field, even to be told not to.
    pub(crate) fn takes_effort(self) -> bool {
        self.efforts != [Effort::None]
    }
}

const FORMATS: [&str; 9] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"];

/// The schemas that strict mode takes.
pub(crate) const STRICT: Subset = Subset {
    optional_properties: false,
    recursion: true,
    ref_siblings: false,
    keeps: |keyword, value| match keyword {
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf"
        | "minItems" | "maxItems" => value.is_number(),
        "format" => FORMATS.iter().any(|format| value == format),
        "pattern" => is_simple_pattern(value),
        _ => false,
    },
};
