//! The `server` example's page in headless Chromium: `cargo xtask browser`.
#![cfg(unix)]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

mod page {
    mod answers;
    mod chats;
    mod decisions;
    mod failures;
    mod recovery;
}
#[path = "../support/program.rs"]
mod program;
mod replica;
mod webdriver;

use agentkit_mock::{End, Mock, Reply};
use serde_json::{Value, json};

use self::{
    replica::{Replica, until},
    webdriver::Browser,
};

/// Everything in the log, in order.
const LOG: &str = ".turn > *";

async fn open(model: &Mock) -> (Replica, Browser) {
    open_with(model, &[]).await
}

async fn open_with(model: &Mock, arguments: &[&str]) -> (Replica, Browser) {
    let (server, page) = tokio::join!(Replica::start(model, arguments), Browser::start());
    page.visit(&server.url).await;
    page.reaches("idle").await;
    (server, page)
}

impl Browser {
    async fn reaches(&self, state: &str) {
        self.wait_for(&format!("body[data-state={state}]")).await;
    }

    async fn reload(&self, state: &str) {
        self.post("/refresh", json!({})).await;
        self.reaches(state).await;
    }

    async fn send(&self, text: &str, state: &str) {
        self.enter(text).await;
        self.reaches(state).await;
    }

    /// Waits until the elements that match have these texts.
    async fn shows(&self, selector: &str, expected: &[&str]) {
        let is_shown = async || {
            self.texts(selector).await.iter().map(|text| text.trim()).eq(expected.iter().copied())
        };
        until(&format!("{expected:?} in {selector}"), is_shown).await;
    }

    /// Opens the same chat in another tab and goes there. Returns both tabs, the first one first.
    async fn second_tab(&self) -> [Value; 2] {
        let first = self.command(eventsource_reqwest::Method::GET, "/window", Value::Null).await;
        let address = self.evaluate("location.href").await;
        let second = self.post("/window/new", json!({"type": "window"})).await["handle"].take();
        self.switch_to(&second).await;
        self.visit(address.as_str().unwrap()).await;
        [first, second]
    }

    async fn switch_to(&self, tab: &Value) {
        self.post("/window", json!({"handle": tab})).await;
    }

    /// Returns a function that clicks where this button is now, as the nth click of a series.
    async fn aim_at(&self, label: &str) -> impl AsyncFn(u32) {
        let path = format!("{}/rect", self.control(label).await);
        let area = self.command(eventsource_reqwest::Method::GET, &path, Value::Null).await;
        let middle = |from: &str, size: &str| {
            area[from].as_f64().unwrap() + area[size].as_f64().unwrap() / 2.0
        };
        let (x, y) = (middle("x", "width"), middle("y", "height"));
        async move |count| {
            for kind in ["mousePressed", "mouseReleased"] {
                let event =
                    json!({"type": kind, "x": x, "y": y, "button": "left", "clickCount": count});
                self.devtools("Input.dispatchMouseEvent", event).await;
            }
        }
    }
}

fn stalled() -> Reply {
    Reply::new().text("Once upon a time").until("Once").end(End::Stall)
}

fn save(text: &str) -> Reply {
    Reply::new().call("save_note", json!({"text": text}))
}
