//! What both vendors' batch APIs share: the batches, their list, and how their requests are run.

mod anthropic;
mod openai;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, MutexGuard, PoisonError};

use serde_json::{Value, json};

use crate::render::{errors, whole};
use crate::reply::{Body, Fault, Reply};
use crate::request::{Protocol, Request};
use crate::rules::Dialect;
use crate::server::{Mock, Shared};

/// How a call to a batch API goes wrong.
pub enum Mishap {
    /// The server does nothing, and gives this reply.
    Refused(Reply),
    /// The server does what was asked, but gives this reply in place of its own.
    ReplyLost(Reply),
}

type Interference = Box<dyn FnMut(&Request) -> Option<Mishap> + Send>;

#[derive(Default)]
pub(crate) struct Batches {
    all: Vec<Batch>,
    files: HashMap<String, String>,
    uploads: usize,
    calls: Vec<Arc<Request>>,
    is_held: bool,
    interference: Option<Interference>,
}

struct Batch {
    id: String,
    protocol: Protocol,
    /// What the call that created it had.
    headers: Vec<(String, String)>,
    settings: Value,
    size: usize,
    /// Each request's `custom_id` and body, until the batch ends.
    requests: Vec<(String, Value)>,
    is_cancelled: bool,
    /// How each request ended, the last one first.
    endings: Option<Vec<(String, Ending)>>,
}

enum Ending {
    Answered(u16, Value),
    Expired,
    Cancelled,
}

/// A call's reply, or the status and message of its refusal. A 400 is a violation.
type Served = Result<String, (u16, String)>;

fn require(condition: bool, message: &str) -> Result<(), (u16, String)> {
    if condition { Ok(()) } else { Err((400, message.into())) }
}

fn not_found(what: &str) -> (u16, String) {
    (404, format!("{what} does not exist"))
}

impl Mock {
    /// Keeps batches from ending, or lets them end. One that was cancelled ends either way, having
    /// finished only its first request.
    pub fn hold_batches(&self, is_held: bool) {
        self.0.batches().is_held = is_held;
    }

    /// How many requests each batch that was created has, the oldest first.
    pub fn batch_sizes(&self) -> Vec<usize> {
        self.0.batches().all.iter().map(|batch| batch.size).collect()
    }

    /// Every call to a batch or files API so far.
    pub fn batch_calls(&self) -> Vec<Arc<Request>> {
        self.0.batches().calls.clone()
    }

    /// Shows `interfere` each call to a batch or files API. It must not use this server.
    pub fn disturb_batches(
        &self,
        interfere: impl FnMut(&Request) -> Option<Mishap> + Send + 'static,
    ) {
        self.0.batches().interference = Some(Box::new(interfere));
    }
}

impl Request {
    /// Whether this is the call that creates a batch.
    pub fn creates_batch(&self) -> bool {
        self.method == "POST" && self.target.ends_with("/batches")
    }
}

impl Shared {
    fn batches(&self) -> MutexGuard<'_, Batches> {
        self.batches.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The protocol in whose words a batch API at `target` fails, if there is one.
pub(crate) fn protocol_of(target: &str) -> Option<Protocol> {
    if target.starts_with("/v1/messages/batches") {
        return Some(Protocol::Claude);
    }
    ["/v1/batches", "/v1/files"].iter().any(|api| target.starts_with(api)).then_some(Protocol::Chat)
}

pub(crate) fn serve(server: &Shared, request: Request) -> (Arc<Request>, Reply) {
    let mut batches = server.batches();
    let request = Arc::new(Request { index: batches.calls.len(), ..request });
    batches.calls.push(Arc::clone(&request));
    let lost = match batches.interference.as_mut().and_then(|interfere| interfere(&request)) {
        Some(Mishap::Refused(reply)) => return (request, reply),
        Some(Mishap::ReplyLost(reply)) => Some(reply),
        None => None,
    };
    if server.options.request_limit.is_some_and(|limit| request.body.len() > limit) {
        return (request, Reply::error(Fault::TooLarge));
    }
    let path = request.target.split('?').next().unwrap_or_default();
    let path: Vec<&str> = path.split('/').skip(2).collect();
    let served = match request.protocol {
        Protocol::Claude => anthropic::serve(server, &mut batches, &request, &path[1..]),
        _ => openai::serve(server, &mut batches, &request, &path),
    };
    let reply = match served {
        Ok(body) => Reply::raw(200, body).header("content-type", "application/json"),
        Err((status, message)) => {
            let body = errors::invalid(request.protocol, Dialect::OpenAi, &message);
            if status == 400 {
                server.note_violation(format!("{} {}: {message}", request.method, request.target));
            }
            Reply::raw(status, body.to_string())
        }
    };
    (request, lost.unwrap_or(reply))
}

impl Batches {
    fn create(
        &mut self,
        call: &Request,
        protocol: Protocol,
        requests: Vec<(String, Value)>,
        most: usize,
    ) -> Result<&Batch, (u16, String)> {
        require(
            (1..=most).contains(&requests.len()),
            "the batch is empty or has too many requests",
        )?;
        let ids: HashSet<_> = requests.iter().map(|(id, _)| id).collect();
        require(ids.len() == requests.len(), "a custom_id is repeated")?;
        let streams =
            |body: &Value| ["stream", "stream_options"].iter().any(|k| !body[k].is_null());
        require(!requests.iter().any(|(_, body)| streams(body)), "a batch cannot stream")?;
        Ok(self.all.push_mut(Batch {
            id: format!("batch_{}", self.all.len()),
            protocol,
            headers: call.headers.clone(),
            settings: if protocol == Protocol::Claude { Value::Null } else { call.json.clone() },
            size: requests.len(),
            requests,
            is_cancelled: false,
            endings: None,
        }))
    }

    fn find(&mut self, id: &str) -> Result<&mut Batch, (u16, String)> {
        self.all.iter_mut().find(|batch| batch.id == id).ok_or_else(|| not_found(id))
    }

    /// The batch, which ends now unless it is held.
    fn advance(&mut self, server: &Shared, id: &str) -> Result<&Batch, (u16, String)> {
        let is_held = self.is_held;
        let batch = self.find(id)?;
        if batch.endings.is_none() && (batch.is_cancelled || !is_held) {
            let requests = std::mem::take(&mut batch.requests).into_iter().enumerate();
            let ending = |(at, (id, body))| {
                let is_cut = batch.is_cancelled && at > 0;
                (id, if is_cut { Ending::Cancelled } else { run(server, batch, body) })
            };
            let mut endings: Vec<_> = requests.map(ending).collect();
            endings.reverse();
            batch.endings = Some(endings);
        }
        Ok(batch)
    }

    fn cancel(&mut self, id: &str) -> Result<&Batch, (u16, String)> {
        let batch = self.find(id)?;
        if batch.endings.is_some() {
            return Err((409, "the batch has ended".into()));
        }
        batch.is_cancelled = true;
        Ok(batch)
    }

    fn page(&self, call: &Request, cursor: &str, most: usize, view: fn(&Batch) -> Value) -> Served {
        let query = call.target.split_once('?').unwrap_or_default().1;
        let query: HashMap<_, _> = query.split('&').filter_map(|p| p.split_once('=')).collect();
        require(query.keys().all(|name| ["limit", cursor].contains(name)), "unknown parameter")?;
        let limit = query.get("limit").map_or(20, |limit| limit.parse().unwrap_or(0));
        require((1..=most).contains(&limit), "the limit is out of range")?;
        let is_claude = |protocol| protocol == Protocol::Claude;
        let mut rest =
            self.all.iter().rev().filter(|b| is_claude(b.protocol) == is_claude(call.protocol));
        if let Some(after) = query.get(cursor) {
            rest.find(|batch| batch.id == *after).ok_or_else(|| not_found(after))?;
        }
        let data: Vec<Value> = rest.by_ref().take(limit).map(view).collect();
        let last_id = data.last().map(|last| last["id"].clone());
        Ok(json!({"data": data, "has_more": rest.next().is_some(), "last_id": last_id}).to_string())
    }
}

impl Batch {
    fn count(&self, counts: impl Fn(&Ending) -> bool) -> usize {
        self.endings.iter().flatten().filter(|(_, ending)| counts(ending)).count()
    }
}

/// Judges and answers a request as if it had been streamed.
fn run(server: &Shared, batch: &Batch, mut body: Value) -> Ending {
    body["stream"] = true.into();
    if batch.protocol == Protocol::Chat {
        body["stream_options"] = json!({"include_usage": true});
    }
    let headers = batch.headers.clone();
    let request = server.keep(Request { headers, ..Request::new(batch.protocol, body) });
    let reply = server.reply_to(&request);
    let (status, body) = match &reply.body {
        Body::Message => (200, whole::reply(batch.protocol, &server.events(&request, &reply))),
        Body::Error(fault) => errors::http(batch.protocol, *fault),
        Body::Raw(status, body) => (*status, serde_json::from_slice(body).unwrap_or_default()),
        Body::HangUp | Body::Expired => return Ending::Expired,
    };
    Ending::Answered(status, body)
}
