//! A client that shares no code with the server: reqwest-eventsource reads the events.

use eventsource_reqwest::{Client, Method, RequestBuilder};
use futures::StreamExt;
use reqwest_eventsource::{Error, Event, EventSource, retry::Never};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::replica::{PATIENCE, Replica, until};

impl Replica {
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let client = Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        client.request(method, format!("{}{path}", self.url))
    }

    pub fn post(&self, path: &str, body: Value) -> RequestBuilder {
        let request = self.request(Method::POST, &format!("/api/sessions/{path}"));
        request.header("content-type", "application/json").body(body.to_string())
    }

    pub fn turn(&self, session: &str, text: &str) -> RequestBuilder {
        self.post(&format!("{session}/turns"), json!({"text": text}))
    }

    pub async fn show(&self, session: &str) -> Value {
        answer(self.request(Method::GET, &format!("/api/sessions/{session}"))).await.1
    }

    /// Waits until the session is idle, with these prompts and replies.
    pub async fn says(&self, session: &str, expected: &[&str]) {
        let is_said = async || {
            let shown = self.show(session).await;
            let events = shown["events"].as_array().into_iter().flatten();
            let texts = events.filter_map(|event| Some(event["text"].as_str()?.trim()));
            shown["state"] == "idle" && texts.eq(expected.iter().copied())
        };
        until(&format!("{expected:?}"), is_said).await;
    }
}

/// The status, and the body if it is JSON.
pub async fn answer(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    let status = response.status().as_u16();
    (status, serde_json::from_str(&response.text().await.unwrap()).unwrap_or_default())
}

pub async fn refusal(request: RequestBuilder) -> (u16, String) {
    let (status, body) = answer(request).await;
    (status, body["kind"].as_str().unwrap_or_default().to_owned())
}

pub struct Events(EventSource);

impl Events {
    pub fn open(request: RequestBuilder) -> Self {
        let mut source = EventSource::new(request).unwrap();
        source.set_retry_policy(Box::new(Never));
        Self(source)
    }

    pub async fn next(&mut self) -> Option<Value> {
        loop {
            match timeout(PATIENCE, self.0.next()).await.unwrap()? {
                Ok(Event::Open) => {}
                Ok(Event::Message(event)) => {
                    return Some(serde_json::from_str(&event.data).unwrap());
                }
                Err(Error::StreamEnded) => return None,
                Err(error) => panic!("{error}"),
            }
        }
    }

    pub async fn all(request: RequestBuilder) -> Vec<Value> {
        let (mut source, mut events) = (Self::open(request), Vec::new());
        while let Some(event) = source.next().await {
            events.push(event);
        }
        events
    }
}

/// The first event of a type.
#[track_caller]
pub fn find<'a>(events: &'a [Value], kind: &str) -> &'a Value {
    events
        .iter()
        .find(|event| event["type"] == kind)
        .unwrap_or_else(|| panic!("no {kind}: {events:?}"))
}

pub fn text(events: &[Value]) -> String {
    let deltas = events.iter().filter(|event| event["type"] == "text_delta");
    deltas.map(|event| event["text"].as_str().unwrap()).collect()
}
