//! Prices, and what a run has used and come to.

use std::collections::HashMap;

use agentkit::{
    Error, ErrorKind, Event, ModelCall, Price, Prices, Result, ToolUse, TurnSummary, Usage, Value,
    json,
};

use crate::options::Options;

/// The prices of `--prices` and `--price`, if either is given.
pub(crate) fn prices(options: &Options) -> Result<Option<Prices>> {
    let table = options.prices.as_ref().map(|file| {
        let read = std::fs::File::open(file)
            .and_then(|file| std::io::read_to_string(agentkit_examples::decoded(file)));
        let fault = |cause| format!("the prices in `{}` cannot be read: {cause}", file.display());
        Prices::from_litellm(&read.map_err(|cause| Error::new(ErrorKind::Config, fault(cause)))?)
    });
    let table = table.transpose()?;
    let named = options.price.iter().cloned();
    let are_given = table.is_some() || !options.price.is_empty();
    Ok(are_given.then(|| table.into_iter().flatten().chain(named).collect()))
}

/// Reads `MODEL=INPUT,OUTPUT[,CACHE_READ[,CACHE_WRITE]]`.
pub(crate) fn parse_price(text: &str) -> Result<(String, Price), &'static str> {
    let form = "write MODEL=INPUT,OUTPUT[,CACHE_READ[,CACHE_WRITE]], per million tokens";
    let (model, rates) = text.rsplit_once('=').ok_or(form)?;
    let rate = |text: &str| text.trim().parse().ok().filter(|n: &f64| n.is_finite() && *n >= 0.0);
    let price = match rates.split(',').map(rate).collect::<Option<Vec<_>>>().ok_or(form)?[..] {
        [input, output] => Price::per_million(input, output),
        [input, output, read] => Price::per_million(input, output).cache_read(read),
        [input, output, read, write] => {
            Price::per_million(input, output).cache_read(read).cache_write(write)
        }
        _ => return Err(form),
    };
    Ok((model.into(), price))
}

pub(crate) fn usage_of<'a>(ledger: impl IntoIterator<Item = &'a ModelCall>) -> Usage {
    let mut usage = Usage::default();
    ledger.into_iter().for_each(|call| usage.accumulate(call.usage));
    usage
}

/// The totals of a run, over all its turns and sub-agents.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) ledger: Vec<ModelCall>,
    last_turn: Option<TurnSummary>,
    /// The calls that have no result yet, by the id of the task that made them and their own.
    open_calls: HashMap<(String, String), ToolUse>,
    denied: Vec<Value>,
}

impl Tally {
    pub(crate) fn add_event(&mut self, event: &Event) {
        let (task, event) = match event {
            Event::Nested { tool_use_id, event, .. } => (tool_use_id.as_str(), &**event),
            own => ("", own),
        };
        match event {
            Event::ToolUse { tool_use, .. } => {
                self.open_calls.insert((task.into(), tool_use.id.clone()), tool_use.clone());
            }
            Event::ToolResult { tool_result: result, .. } => {
                let call = self.open_calls.remove(&(task.into(), result.tool_use_id.clone()));
                if result.is_denied() {
                    let input = call.and_then(|call| call.input().ok());
                    self.denied.push(
                        json!({"name": result.name, "input": input, "reason": result.text()}),
                    );
                }
            }
            _ => {}
        }
    }

    pub(crate) fn add_turn(&mut self, turn: Result<TurnSummary>) {
        self.add_calls(turn.as_ref().map_or_else(Error::ledger, |turn| &turn.ledger));
        self.last_turn = turn.ok();
    }

    /// A resumed turn's ledger lists its earlier calls again.
    pub(crate) fn add_calls(&mut self, ledger: &[ModelCall]) {
        self.ledger.retain(|old| old.id.is_none() || ledger.iter().all(|new| new.id != old.id));
        self.ledger.extend_from_slice(ledger);
    }

    /// The last line of `--json`. `cost` is null if the cost of any call is unknown.
    pub(crate) fn result(&self, session_id: &str, prices: Option<&Prices>) -> Value {
        let turn = self.last_turn.as_ref();
        let mut result = json!({
            "type": "result",
            "session_id": session_id,
            "text": turn.map_or("", |turn| &turn.text),
            "stop_reason": turn.map(|turn| turn.stop_reason.as_str()),
            "usage": usage_of(&self.ledger),
            "denied_calls": self.denied,
        });
        if let Some(prices) = prices {
            result["cost"] = prices.cost(&self.ledger).total().into();
        }
        result
    }
}
