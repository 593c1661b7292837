//! An MCP server on loopback HTTP, in either era, that tests can change while it runs.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, MutexGuard},
};

use agentkit_core::{Value, json};
use agentkit_tools::McpServer;
use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response, Sse, sse::Event},
    routing::post,
};
use tokio::{net::TcpListener, sync::mpsc, task::JoinHandle};

pub const TOOLS_IN_A_PAGE: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Era {
    Legacy,
    Modern,
}

pub const ERAS: [Era; 2] = [Era::Legacy, Era::Modern];

#[derive(Default)]
pub struct Data {
    is_modern: bool,
    pub tools: Vec<Value>,
    pub received: Vec<(HeaderMap, Value)>,
    /// The next message gets this status and body.
    pub next_refusal: Option<(StatusCode, Value)>,
    /// The next call gets this content type and body, with its id for `ID`.
    pub next_answer: Option<(&'static str, String)>,
    /// The cursor that each page ends with, if not a number. That of the last leads to the first.
    pub cursors: Vec<&'static str>,
    /// A legacy request with another session's id gets this status.
    pub session: (u32, StatusCode),
    /// Whether a request for the list of tools is left without an answer.
    pub is_busy: bool,
    /// The open responses, each with its request.
    pub streams: Vec<(Value, mpsc::UnboundedSender<Value>)>,
}

pub struct WebServer {
    pub url: String,
    data: Arc<Mutex<Data>>,
    task: JoinHandle<()>,
}

impl WebServer {
    pub async fn start(era: Era) -> Self {
        Self::start_behind(era, |app| app).await
    }

    /// `wrap` can add layers and routes.
    pub async fn start_behind(era: Era, wrap: impl FnOnce(Router) -> Router) -> Self {
        let tools = ["ask", "echo", "grow", "wait"].map(listed).into();
        let data = Data { is_modern: era == Era::Modern, tools, ..Data::default() };
        let data = Arc::new(Mutex::new(data));
        let app = wrap(Router::new().route("/mcp", post(answer)).with_state(Arc::clone(&data)));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/mcp", listener.local_addr().unwrap());
        Self { url, data, task: tokio::spawn(async { axum::serve(listener, app).await.unwrap() }) }
    }

    pub fn config(&self) -> McpServer {
        McpServer::http("s", &self.url)
    }

    pub fn data(&self) -> MutexGuard<'_, Data> {
        self.data.lock().unwrap()
    }

    pub fn count(&self, method: &str) -> usize {
        self.data().received.iter().filter(|(_, message)| message["method"] == method).count()
    }
}

impl Drop for WebServer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub fn listed(name: &str) -> Value {
    json!({"name": name, "inputSchema": {"type": "object"}})
}

pub fn text(text: impl ToString) -> Value {
    json!({"content": [{"type": "text", "text": text.to_string()}]})
}

pub fn response(request: &Value, result: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": request["id"], "result": result})
}

pub fn notification(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "method": format!("notifications/{method}"), "params": params})
}

fn stream(data: &mut Data, request: Value, first: Vec<Value>) -> Response {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    first.into_iter().for_each(|message| sender.send(message).unwrap());
    data.streams.push((request, sender));
    let event = |message: Value| Ok::<_, Infallible>(Event::default().data(message.to_string()));
    Sse::new(futures::stream::poll_fn(move |cx| receiver.poll_recv(cx).map(|m| m.map(event))))
        .into_response()
}

async fn answer(
    State(data): State<Arc<Mutex<Data>>>,
    headers: HeaderMap,
    Json(request): Json<Value>,
) -> Response {
    let data = &mut *data.lock().unwrap();
    data.received.push((headers.clone(), request.clone()));
    if let Some((status, body)) = data.next_refusal.take() {
        return (status, Json(body)).into_response();
    }
    let (method, params) = (request["method"].as_str().unwrap_or_default(), &request["params"]);
    if let Some((kind, body)) = data.next_answer.take_if(|_| method == "tools/call") {
        let body = body.replace("ID", &request["id"].to_string());
        return ([("content-type", kind)], body).into_response();
    }
    let session = data.session.0.to_string();
    let error = |id: &Value| json!({"jsonrpc": "2.0", "id": id, "error": {"code": -32000, "message": "No."}});
    let has_session = headers.get("mcp-session-id").map(|id| *id == *session);
    if !data.is_modern && method != "initialize" && has_session != Some(true) {
        let status = if has_session.is_some() { data.session.1 } else { StatusCode::BAD_REQUEST };
        return (status, Json(error(&Value::Null))).into_response();
    }
    let capabilities = json!({"tools": {"listChanged": true}, "resources": {}});
    let form = json!({"method": "elicitation/create", "params": {"message": "Who?", "requestedSchema": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer", "default": 30}},
    }}});
    let mut result = match (method, params["name"].as_str().unwrap_or_default()) {
        ("initialize", _) => {
            let info = json!({"name": "web", "version": "1"});
            let result = json!({"protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": info});
            return ([("mcp-session-id", session)], Json(response(&request, result)))
                .into_response();
        }
        ("server/discover", _) => json!({
            "supportedVersions": ["2026-07-28"], "capabilities": capabilities,
            "ttlMs": 0, "cacheScope": "private",
        }),
        ("subscriptions/listen", _) => {
            let meta = json!({"io.modelcontextprotocol/subscriptionId": request["id"]});
            let params = json!({"_meta": meta, "notifications": params["notifications"]});
            return stream(data, request, vec![notification("subscriptions/acknowledged", params)]);
        }
        ("tools/list", _) if data.is_busy => return stream(data, request, Vec::new()),
        ("tools/list", _) if !data.cursors.is_empty() => {
            let pages: Vec<_> = data.tools.chunks(TOOLS_IN_A_PAGE).collect();
            let page = data.cursors.iter().position(|cursor| params["cursor"] == *cursor);
            let page = page.map_or(0, |index| (index + 1) % pages.len());
            json!({"tools": pages[page], "nextCursor": data.cursors.get(page)})
        }
        ("tools/list", _) => {
            let page: usize = params["cursor"].as_str().map_or(0, |page| page.parse().unwrap());
            let mut pages = data.tools.chunks(TOOLS_IN_A_PAGE).skip(page);
            json!({"tools": pages.next(), "nextCursor": pages.next().map(|_| (page + 1).to_string())})
        }
        ("resources/list", _) => json!({"resources": [{"uri": "memo://a", "name": "A memo"}]}),
        ("resources/read", _) => json!({"contents": [{"uri": params["uri"], "text": "Milk"}]}),
        ("tools/call", "echo") => params["arguments"].clone(),
        ("tools/call", "grow") => {
            data.tools.push(listed("grown"));
            text("added")
        }
        ("tools/call", "wait") => {
            let token = &params["_meta"]["progressToken"];
            let note =
                |n| json!({"progressToken": token, "progress": n, "total": 3, "message": "Step"});
            let notes = (1..=3).map(|n| notification("progress", note(n))).collect();
            return stream(data, request, notes);
        }
        ("tools/call", "ask") if !data.is_modern => {
            let question = json!({"jsonrpc": "2.0", "id": "q", "method": form["method"], "params": form["params"]});
            return stream(data, request, vec![question]);
        }
        ("tools/call", "ask") if params["requestState"] != "asked" => {
            json!({"resultType": "input_required", "inputRequests": {"q": form}, "requestState": "asked"})
        }
        ("tools/call", "ask") => text(&params["inputResponses"]["q"]),
        ("tools/call", name) => text(format!("{name} {}", params["arguments"])),
        ("", _) => {
            let (call, stream) = data.streams.pop().unwrap();
            stream.send(response(&call, text(&request["result"]))).unwrap();
            return StatusCode::ACCEPTED.into_response();
        }
        _ if request["id"].is_null() => return StatusCode::ACCEPTED.into_response(),
        _ => return Json(error(&request["id"])).into_response(),
    };
    if data.is_modern && result["resultType"].is_null() {
        result["resultType"] = "complete".into();
    }
    Json(response(&request, result)).into_response()
}
