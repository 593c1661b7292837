//! Two replicas of the support backend, with their model and their payment service.

use std::collections::BTreeMap;
use std::mem;

use agentkit_mock::{Item, Mock, Options, Reply, Request, Usage};
use anyhow::Result;
use serde_json::{Value, json};

use crate::command::outside::backend::{Backend, Exchange};
use crate::command::outside::gate::Gate;
use crate::command::outside::program::eventually;
use crate::command::outside::project::Project;

/// The bearer tokens of two shops' staff, and of their customers. Each shop has an Ann.
pub(super) const ACME: &str = "staff-1";
pub(super) const GLOBEX: &str = "staff-2";
pub(super) const ANN: &str = "customer-1";
pub(super) const BOB: &str = "customer-2";
pub(super) const GLOBEX_ANN: &str = "customer-3";

/// What [`USAGE`] costs at the product's prices.
pub(super) const CALL_COST: f64 = 0.0045;
const USAGE: Usage = Usage { input: 1000, output: 100, cache_read: 0, cache_write: 0 };

pub(super) struct Site<'a> {
    pub(super) replicas: [Backend; 2],
    pub(super) services: Services<'a>,
}

pub(super) struct Services<'a> {
    project: &'a Project,
    database_url: &'a str,
    pub(super) model: Mock,
    pub(super) model_gate: Gate,
    pub(super) payments: Mock,
    /// Holds the answer to a refund, which has been paid by then.
    pub(super) refund_gate: Gate,
    /// For the replicas that start from now on.
    pub(super) approval_seconds: u32,
}

impl Services<'_> {
    fn start_replica(&self) -> Result<Backend> {
        let customers =
            json!({ANN: ["acme", "ann"], BOB: ["acme", "bob"], GLOBEX_ANN: ["globex", "ann"]});
        let mut command = self.project.command("support", &self.model);
        command.env("CUSTOMERS", customers.to_string());
        command.env("STAFF", json!({ACME: ["acme"], GLOBEX: ["globex"]}).to_string());
        command.env("PAYMENTS_URL", self.payments.url());
        command.env("APPROVAL_SECONDS", self.approval_seconds.to_string());
        Backend::start(command, self.database_url)
    }

    /// The bodies that were posted to a path of the payment service, repeats included.
    pub(super) fn posted(&self, path: &str) -> Vec<Value> {
        let requests = self.payments.requests().into_iter();
        requests.filter(|request| request.target == path).map(|sent| sent.json.clone()).collect()
    }

    /// What the payment service acts on: one body for each key.
    pub(super) fn booked(&self, path: &str) -> Vec<Value> {
        let by_key = self.posted(path).into_iter().map(|body| (body["key"].to_string(), body));
        by_key.collect::<BTreeMap<_, _>>().into_values().collect()
    }
}

impl<'a> Site<'a> {
    pub(super) fn start(project: &'a Project, database_url: &'a str) -> Result<Self> {
        let (model_gate, refund_gate) = (Gate::default(), Gate::default());
        let gates = (model_gate.clone(), refund_gate.clone());
        let model = Mock::answer(move |request| {
            gates.0.pass();
            reply_to(request).usage(USAGE)
        });
        let payments = Options::default().unchecked().answer(move |request| {
            if request.target == "/refunds" {
                gates.1.pass();
            }
            Reply::raw(200, "{}")
        });
        let approval_seconds = 3600;
        let services = Services {
            project,
            database_url,
            model,
            model_gate,
            payments,
            refund_gate,
            approval_seconds,
        };
        Ok(Self { replicas: [services.start_replica()?, services.start_replica()?], services })
    }

    /// Replaces a replica after SIGKILL.
    pub(super) fn crash(&mut self, replica: usize) -> Result<()> {
        self.replicas[replica].program.kill();
        self.replicas[replica] = self.services.start_replica()?;
        Ok(())
    }

    /// Replaces a replica in order. The calls that wait at a gate go on once it has had SIGTERM.
    pub(super) fn deploy(&mut self, replica: usize) -> Result<()> {
        let mut old = mem::replace(&mut self.replicas[replica], self.services.start_replica()?);
        old.program.terminate();
        old.program.expect("shutting down")?;
        self.services.model_gate.open();
        self.services.refund_gate.open();
        old.program.finish()
    }

    /// Posts a message as `useChat` does. Its text is its id, so the same text is a repeat.
    pub(super) fn say(
        &self,
        replica: usize,
        token: &str,
        chat: &str,
        text: &str,
    ) -> Result<Exchange> {
        let message =
            json!({"id": text, "role": "user", "parts": [{"type": "text", "text": text}]});
        let body = json!({"id": chat, "messages": [message], "trigger": "submit-message"});
        self.replicas[replica].open(token, "POST /api/chat", &body.to_string())
    }

    /// The texts of a chat's history, and whether more is on its way.
    pub(super) fn history(&self, token: &str, chat: &str) -> Result<(Vec<String>, bool)> {
        let messages =
            self.replicas[1].send(token, &format!("GET /api/chat/{chat}"), "")?.json()?;
        let parts = list(&messages).iter().flat_map(|message| list(&message["parts"]));
        let texts =
            parts.filter_map(|part| part["text"].as_str().or(part["data"]["text"].as_str()));
        let is_open =
            list(&messages).iter().any(|message| message["metadata"]["unfinished"] == true);
        Ok((texts.map(str::to_owned).collect(), is_open))
    }

    /// The texts of a chat, once it has come to rest on one that has `part`.
    pub(super) fn wait_for(&self, token: &str, chat: &str, part: &str) -> Result<Vec<String>> {
        let mut seen = Vec::new();
        let outcome = eventually(part, || {
            let (texts, is_open) = self.history(token, chat)?;
            seen = texts;
            Ok((!is_open && seen.last().is_some_and(|text| text.contains(part))).then_some(()))
        });
        outcome.map_err(|error| error.context(format!("the chat {chat} has {seen:?}")))?;
        Ok(seen)
    }

    pub(super) fn approvals(&self, staff: &str) -> Result<Vec<Value>> {
        Ok(list(&self.replicas[0].send(staff, "GET /shop/approvals", "")?.json()?).to_vec())
    }
}

fn reply_to(request: &Request) -> Reply {
    let prompt = request.prompt();
    let order = prompt.strip_prefix("Refund order ").and_then(|order| order.parse::<u32>().ok());
    match (request.items().last(), order) {
        (Some(Item::Result { text, .. }), _) => Reply::new().text(format!("Outcome: {text}")),
        (_, Some(order)) => Reply::new().call("refund", json!({"order": order, "cents": 1999})),
        _ => Reply::new().text(format!("Re: {prompt}")),
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
