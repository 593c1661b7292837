//! What is known of OpenAI's models. One that is not listed gets whatever the caller asks for.

use std::time::Duration;

use agentkit_core::Effort::{self, High, Low, Max, Medium, Minimal, XHigh};
use agentkit_core::kit::{ModelIds, is_model, unsupported};
use agentkit_core::{Result, provider::PromptCache, provider::ProviderInfo};

/// What a listed model takes.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    /// Whether it reasons when no effort is set.
    pub reasons_by_default: bool,
    /// The efforts that it takes.
    pub efforts: &'static [Effort],
    /// Whether it can call tools on Chat Completions while it reasons.
    pub tools_while_reasoning: bool,
    /// Whether it takes stop sequences on Chat Completions.
    pub stop_sequences: bool,
    limits: Option<Limits>,
}

/// In tokens.
#[derive(Clone, Copy, Debug)]
struct Limits {
    window: u64,
    /// The cap on the input, which holds however short the reply is allowed to be.
    input: Option<u64>,
    output: u32,
}

const fn limits(window: u64, input: Option<u64>, output: u32) -> Option<Limits> {
    Some(Limits { window, input, output })
}

const ALWAYS: Model = Model {
    reasons_by_default: true,
    efforts: &[Low, Medium, High, XHigh, Max],
    tools_while_reasoning: false,
    stop_sequences: true,
    limits: limits(1_050_000, Some(922_000), 128_000),
};
const OPTIONAL: Model = Model { efforts: &[Effort::None, Low, Medium, High, XHigh, Max], ..ALWAYS };
const V5_5: Model = Model {
    efforts: &[Effort::None, Low, Medium, High, XHigh],
    tools_while_reasoning: true,
    limits: limits(1_050_000, None, 128_000),
    ..ALWAYS
};
const V5_4: Model = Model { reasons_by_default: false, tools_while_reasoning: false, ..V5_5 };
const V5_2: Model =
    Model { reasons_by_default: false, limits: limits(400_000, Some(272_000), 128_000), ..V5_5 };
const V5: Model =
    Model { reasons_by_default: true, efforts: &[Minimal, Low, Medium, High], ..V5_2 };
const O_SERIES: Model =
    Model { efforts: &[Low, Medium, High], limits: limits(200_000, None, 100_000), ..V5 };
const V4_1: Model =
    Model { efforts: &[Effort::None], limits: limits(1_047_576, None, 32_768), ..V5_2 };

const MODELS: &[(&[&str], Model)] = &[
    (&["6.2-sol", "6.2-astra", "6-astra", "6.1-sol"], ALWAYS),
    (&["6.3-astra"], Model { stop_sequences: false, ..ALWAYS }),
    (&["6.1-terra", "6-sol", "5.6", "5.6-sol", "5.6-terra", "5.6-luna"], OPTIONAL),
    (&["6-luna"], Model { stop_sequences: false, ..OPTIONAL }),
    (&["5.5"], V5_5),
    (&["5.4"], V5_4),
    (&["5.4-mini", "5.4-nano"], Model { limits: V5_2.limits, ..V5_4 }),
    (&["5.3"], Model { limits: None, ..V5_2 }),
    (&["5.2"], V5_2),
    (&["5.1"], Model { efforts: &[Effort::None, Low, Medium, High], ..V5_2 }),
    (&["5", "5-mini", "5-nano"], V5),
    (&["o1", "o3-mini"], O_SERIES),
    (&["o3", "o4-mini"], Model { stop_sequences: false, ..O_SERIES }),
    (&["4.1", "4.1-mini", "4.1-nano"], V4_1),
    (&["4o", "4o-mini"], Model { limits: limits(128_000, None, 16_384), ..V4_1 }),
];

/// Models that have the limits of a listed one, and whose options are not known.
const SAME_LIMITS: &[(&[&str], Model)] = &[
    (&["5.5-pro", "5.4-pro"], V5_5),
    (&["5.2-pro", "5.3-codex", "5.2-codex", "5.1-codex", "5-codex"], V5_2),
];

fn find_in(table: &[(&[&str], Model)], id: &str) -> Option<Model> {
    let id = id.strip_prefix("gpt-").or(id.starts_with('o').then_some(id))?;
    let listed = table.iter().find(|(names, _)| names.iter().any(|name| is_model(id, name)));
    listed.map(|(_, model)| *model)
}

/// Whether this names a model that only OpenAI serves, listed or not.
pub fn is_own_model(id: &str) -> bool {
    let version = id.strip_prefix("gpt-").or_else(|| id.strip_prefix('o'));
    version.is_some_and(|version| version.starts_with(|c: char| c.is_ascii_digit()))
}

/// The major and minor version of a GPT model, listed or not.
fn version(id: &str) -> Option<(u8, u8)> {
    let version =
        id.strip_prefix("gpt-")?.split(|c: char| c != '.' && !c.is_ascii_digit()).next()?;
    let (major, minor) = version.split_once('.').unwrap_or((version, "0"));
    // Azure calls GPT-3.5 `gpt-35`.
    Some((major.parse().ok().filter(|major| *major != 35)?, minor.parse().ok()?))
}

/// Whether the model caches only a prefix that ends at a breakpoint, and charges for writing it.
pub fn has_breakpoints(id: &str) -> bool {
    version(id) >= Some((5, 6))
}

/// Describes a model with its known limits. A `window` that the user set replaces the known window
/// and the cap on the input.
pub fn describe(
    provider: &str,
    model: Option<&str>,
    ids: &ModelIds,
    window: Option<u64>,
) -> ProviderInfo {
    let id = model.map(|id| ids.vendor_id(id)).unwrap_or_default();
    let limits = Model::find(id).or(find_in(SAME_LIMITS, id)).and_then(|known| known.limits);
    let mut info = ProviderInfo::new(provider, model);
    info.context_window = window.or(limits.map(|limits| limits.window));
    info.max_input_tokens = limits.and_then(|limits| limits.input).filter(|_| window.is_none());
    info.max_output_tokens = limits.map(|limits| limits.output);
    let lifetime = Duration::from_mins(if has_breakpoints(id) { 30 } else { 5 });
    info.cache = is_own_model(id).then(|| PromptCache::new(lifetime, 1024));
    info
}

impl Model {
    /// The listed model of this id, or of which this is a dated snapshot.
    pub fn find(id: &str) -> Option<Self> {
        find_in(MODELS, id)
    }

    /// Checks an effort, and a temperature if the request is `sampled`.
    ///
    /// # Errors
    /// `Unsupported` for one that the model called `name` is known to refuse.
    pub fn check(self, name: &str, effort: Option<Effort>, sampled: bool) -> Result<()> {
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

    /// A model that cannot reason refuses every field about reasoning, even one that turns it off.
    pub fn can_reason(self) -> bool {
        self.efforts != [Effort::None]
    }
}
