//! Answers calls from a recording, and says where a request differs from it.

use std::{fmt::Display, fs, path::Path, path::PathBuf, sync::Arc, sync::Mutex};

use futures::{StreamExt, stream};
use serde_json::Value;

use super::recording::{
    Exchange, FORMAT, Head, Recorded, VERSION, VendorHashes, file_error, identity, vendor_hashes,
};
use crate::data::{error::Result, history::History};
use crate::provider::{Provider, ProviderInfo, ProviderStream, Request};
use crate::util::{sync::lock, text};

/// How much of two texts an error shows before their first difference, and in all.
const BYTES_BEFORE_DIFFERENCE: usize = 40;
const BYTES_SHOWN: usize = 200;

/// Answers from a file that [`RecordingProvider`](super::recording::RecordingProvider) wrote, at once
/// and with no network.
///
/// A request gets the first unused recording of the same request, so concurrent calls replay in
/// any order. One that was not recorded fails with `Config`, naming where it differs.
#[derive(Clone)]
pub struct ReplayProvider {
    tape: Arc<Tape>,
    /// The tape's requests, as they are stored, after the masks.
    requests: Arc<Vec<Value>>,
    masks: Vec<Mask>,
    ignored_options: Vec<String>,
}

type Mask = Arc<dyn Fn(&str) -> String + Send + Sync>;

struct Tape {
    path: PathBuf,
    head: Head,
    exchanges: Vec<Exchange>,
    /// For each message of each exchange, the exchange in which it is written out.
    origins: Vec<Vec<usize>>,
    used: Mutex<Vec<bool>>,
}

impl ReplayProvider {
    /// Reads a recording.
    ///
    /// # Errors
    /// `Config` if it cannot be read, naming the line that is damaged.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = fs::read_to_string(path).map_err(|fault| file_error(path, fault))?;
        let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
        let mut lines = lines.filter(|(line, _)| !line.trim().is_empty());
        let head = lines.next().and_then(|(line, _)| serde_json::from_str::<Head>(line).ok());
        let head =
            head.filter(|head| head.format == FORMAT && (1..=VERSION).contains(&head.version));
        let head = head
            .ok_or_else(|| file_error(path, "it is not an agentkit recording of version 1 or 2"))?;
        let (mut exchanges, mut origins) = (Vec::new(), Vec::<Vec<usize>>::new());
        for (line, number) in lines {
            let damaged = |fault: &dyn Display| file_error(path, format!("line {number}: {fault}"));
            let exchange: Exchange = serde_json::from_str(line).map_err(|fault| damaged(&fault))?;
            let origin = |(at, message): (usize, &Value)| match message {
                Value::Null => origins.last()?.get(at).copied(),
                _ => Some(exchanges.len()),
            };
            let own = messages(&exchange.request).iter().enumerate().map(origin);
            let own: Option<_> = own.collect();
            origins.push(own.ok_or_else(|| damaged(&"it repeats a message that no line has"))?);
            exchanges.push(exchange);
        }
        let used = Mutex::new(vec![false; exchanges.len()]);
        let requests = Arc::new(exchanges.iter().map(|one| one.request.clone()).collect());
        let tape = Arc::new(Tape { path: path.into(), head, exchanges, origins, used });
        Ok(Self { tape, requests, masks: Vec::new(), ignored_options: Vec::new() })
    }

    /// Passes each text of a request through `mask` before it is compared, the recorded one's too.
    /// Use it to blank out what changes between runs, such as a time in a tool's result.
    #[must_use]
    pub fn mask(mut self, mask: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        let mask: Mask = Arc::new(mask);
        Arc::make_mut(&mut self.requests).iter_mut().for_each(|request| apply(&mask, request));
        self.masks.push(mask);
        self
    }

    /// Lets a field of a provider's [vendor options](crate::QueryOptions::vendor) differ from the
    /// recording, as one with a key or a user's id will.
    #[must_use]
    pub fn ignore_vendor_option(mut self, provider: &str, field: &str) -> Self {
        self.ignored_options.push(format!("{provider}.{field}"));
        self
    }

    fn take(&self, request: &Request) -> Result<Vec<Recorded>> {
        let (mut asked, vendor) = (identity(request, &History::new()), vendor_hashes(request));
        self.masks.iter().for_each(|mask| apply(mask, &mut asked));
        let mut used = lock(&self.tape.used);
        let calls = self.tape.exchanges.iter().enumerate().zip(used.iter_mut());
        let mut others = Vec::new();
        for ((call, exchange), used) in calls.filter(|(_, used)| !**used) {
            if self.is_same(call, &asked) && self.changed_option(exchange, &vendor).is_none() {
                *used = true;
                return Ok(exchange.events.clone());
            }
            others.push((exchange, call));
        }
        // Concurrent calls are recorded in any order, so the next one may be another conversation's.
        let asked_text = asked.to_string();
        let closest = (others.into_iter().rev())
            .map(|(exchange, call)| (exchange, self.whole_request(call)))
            .max_by_key(|(_, recorded)| common_length(&recorded.to_string(), &asked_text));
        let why = match closest {
            None => "it has no call left".into(),
            Some((exchange, recorded)) => match self.changed_option(exchange, &vendor) {
                Some(name) if recorded == asked => {
                    format!("the vendor option `{name}` is not as it was recorded")
                }
                _ => difference("request", &recorded, &asked),
            },
        };
        Err(file_error(&self.tape.path, format!("{why}; record it again if the change is meant")))
    }

    fn recorded_messages(&self, call: usize) -> impl Iterator<Item = &Value> {
        let origins = self.tape.origins[call].iter().enumerate();
        origins.map(|(at, origin)| &self.requests[*origin]["messages"][at])
    }

    fn is_same(&self, call: usize, asked: &Value) -> bool {
        let mut fields = asked.as_object().into_iter().flatten();
        fields.all(|(name, value)| name == "messages" || self.requests[call][name] == *value)
            && self.recorded_messages(call).eq(messages(asked))
    }

    fn whole_request(&self, call: usize) -> Value {
        let mut request = self.requests[call].clone();
        if let Some(messages) = request.get_mut("messages") {
            *messages = self.recorded_messages(call).cloned().collect();
        }
        request
    }

    fn changed_option(&self, exchange: &Exchange, asked: &VendorHashes) -> Option<String> {
        let recorded = exchange.vendor.as_ref()?;
        let names = recorded.keys().chain(asked.keys());
        let mut compared = names.filter(|name| !self.ignored_options.contains(name));
        compared.find(|name| recorded.get(*name) != asked.get(*name)).cloned()
    }
}

fn messages(request: &Value) -> &[Value] {
    request["messages"].as_array().map_or(&[], Vec::as_slice)
}

fn apply(mask: &Mask, value: &mut Value) {
    match value {
        Value::String(text) => *text = mask(text),
        Value::Array(items) => items.iter_mut().for_each(|item| apply(mask, item)),
        Value::Object(fields) => fields.values_mut().for_each(|field| apply(mask, field)),
        _ => {}
    }
}

/// How many bytes two texts start with alike, up to a whole character.
fn common_length(first: &str, second: &str) -> usize {
    first.floor_char_boundary(first.bytes().zip(second.bytes()).take_while(|(a, b)| a == b).count())
}

fn difference(path: &str, recorded: &Value, asked: &Value) -> String {
    let inner = match (recorded, asked) {
        (Value::Object(ours), Value::Object(theirs)) => (ours.keys().chain(theirs.keys()))
            .find(|key| recorded[key] != asked[key])
            .map(|key| difference(&format!("{path}.{key}"), &recorded[key], &asked[key])),
        (Value::Array(ours), Value::Array(theirs)) => (0..ours.len().max(theirs.len()))
            .find(|at| recorded[at] != asked[at])
            .map(|at| difference(&format!("{path}[{at}]"), &recorded[at], &asked[at])),
        (Value::String(ours), Value::String(theirs)) => late_difference(path, ours, theirs),
        _ => None,
    };
    inner.unwrap_or_else(|| {
        format!("{path} is {}, but was recorded as {}", shown(asked), shown(recorded))
    })
}

/// The place where two texts part, unless their starts show it.
fn late_difference(path: &str, recorded: &str, asked: &str) -> Option<String> {
    let common = asked.get(..common_length(asked, recorded))?;
    let start = common.floor_char_boundary(common.len().checked_sub(BYTES_BEFORE_DIFFERENCE)?);
    let line = common.split('\n').count();
    let column = common.rsplit('\n').next()?.chars().count() + 1;
    Some(format!(
        "{path} at line {line}, column {column} is ...{}, but was recorded as ...{}",
        shown(&asked.get(start..)?.into()),
        shown(&recorded.get(start..)?.into())
    ))
}

fn shown(value: &Value) -> String {
    text::head(&value.to_string(), BYTES_SHOWN).into_owned()
}

impl Provider for ReplayProvider {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        let Tape { head, exchanges, .. } = &*self.tape;
        let model = model.or(head.default_model.as_deref());
        let sample = exchanges.iter().find(|exchange| exchange.request["model"].as_str() == model);
        ProviderInfo {
            context_window: sample.and_then(|exchange| exchange.context_window),
            max_input_tokens: sample.and_then(|exchange| exchange.max_input_tokens),
            max_output_tokens: sample.and_then(|exchange| exchange.max_output_tokens),
            ..ProviderInfo::new(&head.provider, model)
        }
    }

    fn generate(&self, request: Request) -> ProviderStream {
        let replay = self.clone();
        let events = async move {
            stream::iter(match replay.take(&request) {
                Ok(events) => events.into_iter().map(Recorded::into_event).collect(),
                Err(error) => vec![Err(error)],
            })
        };
        stream::once(events).flatten().boxed()
    }
}

debug_as!(ReplayProvider, |provider, f| f
    .debug_tuple("ReplayProvider")
    .field(&provider.tape.path)
    .finish());
