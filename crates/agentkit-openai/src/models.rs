//! What is known of each model. One that is not listed gets whatever the caller asks for.

use agentkit_core::{
    Effort::{self, High, Low, Max, Medium, Minimal, XHigh},
    Result,
    wire::{Subset, is_model, is_simple_pattern, unsupported},
};

#[derive(Clone, Copy)]
pub(crate) struct Model {
    reasons_by_default: bool,
    efforts: &'static [Effort],
    pub(crate) limits: Option<Limits>,
}

/// In tokens.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) context: u64,
    pub(crate) output: u32,
}

const ALWAYS: Model =
    Model { reasons_by_default: true, efforts: &[Low, Medium, High, XHigh, Max], limits: None };
const OPTIONAL: Model = Model { efforts: &[Effort::None, Low, Medium, High, XHigh, Max], ..ALWAYS };
const V5_5: Model = Model { efforts: &[Effort::None, Low, Medium, High, XHigh], ..ALWAYS };

const MODELS: &[(&[&str], Model)] = &[
    (
        &["6.2-sol"],
        Model { limits: Some(Limits { context: 1_050_000, output: 128_000 }), ..ALWAYS },
    ),
    (&["6.3-astra", "6.2-astra", "6-astra", "6.1-sol"], ALWAYS),
    (&["6.1-terra", "6-sol", "6-luna", "5.6", "5.6-sol", "5.6-terra", "5.6-luna"], OPTIONAL),
    (&["5.5"], V5_5),
    (
        &["5.4", "5.4-mini", "5.4-nano", "5.3", "5.2", "5.1"],
        Model { reasons_by_default: false, ..V5_5 },
    ),
    (&["5", "5-mini", "5-nano"], Model { efforts: &[Minimal, Low, Medium, High], ..ALWAYS }),
    (&["o1", "o3", "o3-mini", "o4-mini"], Model { efforts: &[Low, Medium, High], ..ALWAYS }),
    (
        &["4.1", "4.1-mini", "4.1-nano", "4o", "4o-mini"],
        Model { reasons_by_default: false, efforts: &[Effort::None], limits: None },
    ),
];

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
