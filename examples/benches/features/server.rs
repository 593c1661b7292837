//! The `server` example's own routes, and those of its page.

use std::{io::BufRead, thread, time::Duration};

use agentkit_mock::Reply;
use anyhow::{Context, Result, ensure};
use eventsource_reqwest::{Client, Method};
use serde_json::{Value, json};

use crate::{
    Case,
    model::{self, END, Script},
    process::{Process, Usage},
    program,
    rig::Rig,
    text,
};

const FOLLOWERS: usize = 4;
const LOOKS: usize = 1000;

pub const CASES: &[Case] = &[
    Case { name: "turns, and a reload", size: 30, model: model::talks, run: turns },
    Case { name: "messages from the page", size: 30, model: model::talks, run: page },
    Case {
        name: "turns, and 1,000 idle looks of the page",
        size: 30,
        model: model::talks,
        run: idle,
    },
    Case { name: "approvals in a detached turn", size: 20, model: saves_notes, run: approvals },
    Case {
        name: "KB of one answer, followed four times and rendered",
        size: 30,
        model: model::long_answer,
        run: followers,
    },
    Case { name: "chats, listed and deleted", size: 60, model: model::talks, run: chats },
];

pub fn saves_notes(count: usize) -> Script {
    model::steps(count, |step| {
        let note = json!({"text": text::prose(step, 1000)});
        Reply::new().text(text::prose(step, 200)).call("save_note", note)
    })
}

pub struct Server<'a> {
    rig: &'a Rig<'a>,
    process: Process,
    client: Client,
    url: String,
}

impl<'a> Server<'a> {
    pub fn start(rig: &'a Rig) -> Result<Self> {
        let mut process = Process::start(rig.command(program::example("server")).arg("--port=0"))?;
        let line = (&mut process.output).lines().next().context("the server did not start")??;
        let url = line.strip_prefix("Listening on ").context("no address")?.to_owned();
        Ok(Self { rig, process, client: Client::builder().no_proxy().build()?, url })
    }

    pub fn stop(self) -> Result<Usage> {
        drop(self.client);
        self.process.terminate()
    }

    fn send(&self, method: Method, path: &str, body: Option<Value>) -> Result<String> {
        let mut request = self.client.request(method, format!("{}/api/{path}", self.url));
        if let Some(body) = body {
            request = request.header("content-type", "application/json").body(body.to_string());
        }
        self.rig.runtime.block_on(async {
            let response = request.send().await?;
            let (status, text) = (response.status(), response.text().await?);
            ensure!(status.is_success(), "{path}: {status}: {text}");
            Ok(text)
        })
    }

    /// `null` for an empty body.
    pub fn get(&self, path: &str) -> Result<Value> {
        let text = self.send(Method::GET, path, None)?;
        Ok(if text.is_empty() { Value::Null } else { serde_json::from_str(&text)? })
    }

    /// The events of the response.
    pub fn post(&self, path: &str, body: Value) -> Result<Vec<Value>> {
        Ok(events(&self.send(Method::POST, path, Some(body))?))
    }

    fn turn(&self, session: &str, number: usize) -> Result<()> {
        let prompt = json!({"text": text::prompt(number)});
        whole(&self.post(&format!("sessions/{session}/turns"), prompt)?, "text_delta", "text")?;
        Ok(())
    }
}

fn events(stream: &str) -> Vec<Value> {
    let data = stream.lines().filter_map(|line| line.strip_prefix("data:"));
    data.filter_map(|data| serde_json::from_str(data).ok()).collect()
}

pub fn first<'a>(events: &'a [Value], kind: &str) -> Result<&'a Value> {
    events.iter().find(|event| event["type"] == kind).with_context(|| format!("no {kind}"))
}

/// The text of the deltas, which must be a whole answer.
pub fn whole(events: &[Value], kind: &str, field: &str) -> Result<String> {
    let deltas = events.iter().filter(|event| event["type"] == kind);
    let text: String = deltas.filter_map(|delta| delta[field].as_str()).collect();
    ensure!(text.ends_with(END), "the answer is not whole: {:?}", events.last());
    Ok(text)
}

fn turns(rig: &Rig, count: usize) -> Result<Usage> {
    let server = Server::start(rig)?;
    (0..count).try_for_each(|number| server.turn("chat", number))?;
    let history = server.get("sessions/chat")?.to_string();
    ensure!(history.matches(END).count() == count, "the reload lost answers");
    server.stop()
}

/// The page sends a message to the inbox, and looks until the answer is there.
fn page(rig: &Rig, count: usize) -> Result<Usage> {
    let server = Server::start(rig)?;
    let mut view = json!({"version": ""});
    for number in 0..count {
        let message = json!({"id": number.to_string(), "text": text::prompt(number)});
        server.post("sessions/chat/messages", message)?;
        while view["turns"][number].is_null() {
            thread::sleep(Duration::from_millis(20));
            view = Some(look(&server, &view)?).filter(Value::is_object).unwrap_or(view);
        }
    }
    server.stop()
}

fn look(server: &Server, known: &Value) -> Result<Value> {
    server.get(&format!("page/chats/chat?version={}", known["version"].as_str().unwrap_or("")))
}

fn idle(rig: &Rig, count: usize) -> Result<Usage> {
    let server = Server::start(rig)?;
    (0..count).try_for_each(|number| server.turn("chat", number))?;
    let view = look(&server, &Value::Null)?;
    for _ in 0..LOOKS {
        ensure!(look(&server, &view)?.is_null(), "an idle chat has changed");
    }
    server.stop()
}

fn approvals(rig: &Rig, count: usize) -> Result<Usage> {
    let server = Server::start(rig)?;
    let prompt = json!({"text": text::prompt(0), "detach": true});
    let mut events = server.post("sessions/chat/turns", prompt)?;
    for _ in 0..count {
        let id = first(&events, "approval_request")?["approval_id"].as_str().context("no id")?;
        let path = format!("sessions/chat/approvals/{id}");
        events = server.post(&path, json!({"allow": true, "detach": true}))?;
    }
    whole(&events, "text_delta", "text")?;
    server.stop()
}

fn followers(rig: &Rig, _: usize) -> Result<Usage> {
    let server = Server::start(rig)?;
    server.post("sessions/chat/turns", json!({"text": text::prompt(0), "detach": true}))?;
    for _ in 0..FOLLOWERS {
        let followed = events(&server.send(Method::GET, "sessions/chat/events", None)?);
        server.post("page/markdown", json!([whole(&followed, "text_delta", "text")?]))?;
    }
    server.stop()
}

fn chats(rig: &Rig, count: usize) -> Result<Usage> {
    let server = Server::start(rig)?;
    (0..count).try_for_each(|number| server.turn(&number.to_string(), number))?;
    let (mut listed, mut path) = (0, Some("page/chats".to_owned()));
    while let Some(page) = path {
        let page = server.get(&page)?;
        listed += page["chats"].as_array().map_or(0, Vec::len);
        path = page["next"].as_str().map(|next| format!("page/chats?after={next}"));
    }
    ensure!(listed == count && server.get("unfinished")? == json!([]), "{listed} chats are listed");
    for number in 0..count {
        server.send(Method::DELETE, &format!("sessions/{number}"), None)?;
    }
    server.stop()
}
