//! Checks the support backend over HTTP, with the requests that `useChat` sends.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use agentkit_mock::{End, Mock, Reply, Usage};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::program::{Program, WAIT_LIMIT};
use super::project::Project;
use super::{require_contains, require_valid};

/// The tenants' bearer tokens.
const ACME: &str = "token-a";
const GLOBEX: &str = "token-g";
const ACME_STAFF: &str = "staff-a";
const GLOBEX_STAFF: &str = "staff-g";

pub(super) fn check(project: &Project, database_url: &str) -> Result<()> {
    let mock = Mock::script([]);
    let start = || Backend::start(project, &mock, database_url);
    check_refund(&mock, start)?;
    let backend = start()?;
    check_tenants_are_apart(&mock, &backend)?;
    check_stop(&mock, &backend)?;

    // At 3 for a million tokens, this reply uses up the cap of 20.
    let usage = Usage { input: 7_000_000, output: 10, ..Usage::default() };
    mock.push([Reply::new().text("That was long.").usage(usage)]);
    backend.ask(ACME, "long", "Read every order.")?.chunk("finish")?;
    check_only_acme_is_refused(&mock, &backend, "before-restart")?;
    let printed = backend.program.stop();
    let logged = printed.iter().filter(|line| line.contains("BudgetExceeded"));
    ensure!(logged.count() == 1, "the failure's cause is not logged once: {printed:?}");
    check_only_acme_is_refused(&mock, &start()?, "after-restart")?;
    require_valid(&mock)
}

/// One turn waits for the browser and then for the staff's approval, which another process takes.
fn check_refund(mock: &Mock, start: impl Fn() -> Result<Backend>) -> Result<()> {
    let backend = start()?;
    let prompt = user_message("Refund this order.");
    mock.push([Reply::new().call("open_order", json!({}))]);
    let response = backend.submit(ACME, "refund", &[&prompt])?;
    let id = response.chunk("start")?["messageId"].clone();
    let answer = |parts: &[&Value]| json!({"id": id, "role": "assistant", "parts": parts});
    // `useChat` gives the page only a call that is not marked as the server's.
    let call =
        response.chunks("tool-input-available").find(|call| call["providerExecuted"] != true);
    let call = call.with_context(|| format!("no call for the page in {}", response.body))?;
    ensure!(call["toolName"] == "open_order", "got {call}");

    let output = json!({
        "type": "tool-open_order", "toolCallId": call["toolCallId"], "input": {},
        "state": "output-available", "output": "Order 1042, 19.99",
    });
    mock.push([Reply::new().call("refund", json!({"order": 1042, "cents": 1999}))]);
    let response = backend.submit(ACME, "refund", &[&prompt, &answer(&[&output])])?;
    let waiting = response.chunk("finish")?["messageMetadata"]["waiting"].take();
    ensure!(waiting["toolName"] == "refund", "got {}", response.body);
    require_contains(&mock.last().results().concat(), "Order 1042, 19.99")?;
    let printed = backend.program.stop();
    ensure!(printed.is_empty(), "the refund ran with no approval: {printed:?}");

    let backend = start()?;
    let question = backend.send(ACME_STAFF, "GET /staff/chat/refund", "")?.body;
    let approval_id = serde_json::from_str::<Value>(&question)?["id"].take();
    let approval = json!({
        "type": "tool-refund", "toolCallId": waiting["toolCallId"], "state": "approval-responded",
        "approval": {"id": approval_id, "approved": true},
    });
    let messages = [&prompt, &answer(&[&output, &approval])];
    ensure!(backend.submit(ACME, "refund", &messages)?.status == 409, "the page could approve");
    let allow = json!([approval_id, "allow"]).to_string();
    let decide = |token| backend.send(token, "POST /staff/chat/refund", &allow);
    ensure!(decide(ACME)?.status == 401, "a chat's token passed for the staff's");
    ensure!(decide(GLOBEX_STAFF)?.status == 404, "another tenant's staff found the chat");

    mock.push([Reply::new().text("It is refunded.").delay(Duration::from_secs(2))]);
    ensure!(decide(ACME_STAFF)?.status == 202);
    let rest = backend.send(ACME, "GET /api/chat/refund/stream", "")?;
    require_contains(&rest.text(), "It is refunded.")?;
    require_contains(&mock.last().results().concat(), "Refunded.")?;
    let mut printed = backend.program.stop();
    printed.retain(|line| line.contains("cents"));
    ensure!(printed == ["acme refunds 1999 cents of order 1042"], "got {printed:?}");
    Ok(())
}

fn check_tenants_are_apart(mock: &Mock, backend: &Backend) -> Result<()> {
    mock.push([Reply::new().text("Noted."), Reply::new().text("Hello.")]);
    backend.ask(ACME, "same-id", "Our margin is 40%.")?.chunk("finish")?;
    let history = |token| backend.send(token, "GET /api/chat/same-id", "");
    require_contains(&history(ACME)?.body, "Our margin")?;
    ensure!(history(GLOBEX)?.body == "[]", "one tenant can read another's chat");
    ensure!(history("no-such-token")?.status == 401);

    require_contains(&backend.ask(GLOBEX, "same-id", "Hi.")?.text(), "Hello.")?;
    ensure!(!mock.last().body.contains("Our margin"), "one tenant's chat was sent for another");
    let own = history(GLOBEX)?.body;
    ensure!(own.contains("Hello.") && !own.contains("Our margin"), "got {own}");
    Ok(())
}

/// A page that is loaded during an answer follows it, and stops it.
fn check_stop(mock: &Mock, backend: &Backend) -> Result<()> {
    ensure!(backend.send(ACME, "GET /api/chat/slow/stream", "")?.status == 204);
    mock.push([Reply::new().text("Thinking aloud").until("aloud").end(End::Stall)]);
    let body = json!({"id": "slow", "messages": [user_message("Go on.")]}).to_string();
    read_until(&mut backend.open(ACME, "POST /api/chat", &body)?, "aloud")?;
    let mut follower = backend.open(ACME, "GET /api/chat/slow/stream", "")?;
    read_until(&mut follower, "aloud")?;
    ensure!(backend.send(GLOBEX, "POST /api/chat/slow/stop", "")?.status == 400);
    ensure!(backend.send(ACME, "POST /api/chat/slow/stop", "")?.status == 204);
    read_until(&mut follower, "[DONE]")?;
    ensure!(backend.send(ACME, "GET /api/chat/slow/stream", "")?.status == 204);
    Ok(())
}

fn check_only_acme_is_refused(mock: &Mock, backend: &Backend, chat: &str) -> Result<()> {
    let calls = mock.requests().len();
    mock.push([Reply::new().text("Still here.")]);
    let refusal = backend.ask(ACME, chat, "One more.")?.chunk("error")?;
    require_contains(&refusal["errorText"].to_string(), "spending limit")?;
    ensure!(mock.requests().len() == calls, "a call went out beyond the cap");
    require_contains(&backend.ask(GLOBEX, chat, "One more.")?.text(), "Still here.")
}

fn user_message(text: &str) -> Value {
    json!({"id": "question", "role": "user", "parts": [{"type": "text", "text": text}]})
}

fn read_until(socket: &mut TcpStream, wanted: &str) -> Result<()> {
    let mut read = Vec::new();
    while !read.ends_with(wanted.as_bytes()) {
        let mut byte = [0];
        let context = || format!("expected {wanted:?} in {:?}", String::from_utf8_lossy(&read));
        socket.read_exact(&mut byte).with_context(context)?;
        read.extend(byte);
    }
    Ok(())
}

struct Backend {
    program: Program,
    address: String,
}

impl Backend {
    fn start(project: &Project, mock: &Mock, database_url: &str) -> Result<Self> {
        let mut command = project.command("support", mock);
        command.env("DATABASE_URL", database_url).env("ADDRESS", "127.0.0.1:0");
        command.env("TENANTS", json!({ACME: "acme", GLOBEX: "globex"}).to_string());
        command.env("STAFF", json!({ACME_STAFF: "acme", GLOBEX_STAFF: "globex"}).to_string());
        let program = Program::start(command)?;
        Ok(Self { address: program.expect("listening on ")?, program })
    }

    fn ask(&self, token: &str, chat: &str, text: &str) -> Result<Response> {
        self.submit(token, chat, &[&user_message(text)])
    }

    fn submit(&self, token: &str, chat: &str, messages: &[&Value]) -> Result<Response> {
        let mut body = json!({"id": chat, "messages": messages, "trigger": "submit-message"});
        if let Some(answer) = messages.last().filter(|last| last["role"] == "assistant") {
            body["messageId"] = answer["id"].clone();
        }
        self.send(token, "POST /api/chat", &body.to_string())
    }

    fn send(&self, token: &str, route: &str, body: &str) -> Result<Response> {
        let mut text = String::new();
        self.open(token, route, body)?.read_to_string(&mut text)?;
        let (head, body) = text.split_once("\r\n\r\n").context("the response has no body")?;
        let status = head.split(' ').nth(1).context("the response has no status")?.parse()?;
        Ok(Response { status, body: body.to_owned() })
    }

    /// Sends a request in HTTP/1.0, so that the response's body comes without chunks.
    fn open(&self, token: &str, route: &str, body: &str) -> Result<TcpStream> {
        let mut socket = TcpStream::connect(&self.address)?;
        socket.set_read_timeout(Some(WAIT_LIMIT))?;
        let head = format!(
            "{route} HTTP/1.0\r\nauthorization: Bearer {token}\r\n\
             content-type: application/json\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        socket.write_all((head + body).as_bytes())?;
        Ok(socket)
    }
}

struct Response {
    status: u16,
    body: String,
}

impl Response {
    fn chunks(&self, kind: &str) -> impl Iterator<Item = Value> {
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: "));
        let chunks = data.filter_map(|data| serde_json::from_str::<Value>(data).ok());
        chunks.filter(move |chunk| chunk["type"] == kind)
    }

    fn chunk(&self, kind: &str) -> Result<Value> {
        let chunk = self.chunks(kind).next();
        chunk.with_context(|| format!("no {kind} in the response: {} {}", self.status, self.body))
    }

    fn text(&self) -> String {
        self.chunks("text-delta")
            .filter_map(|chunk| chunk["delta"].as_str().map(str::to_owned))
            .collect()
    }
}
