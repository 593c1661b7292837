//! The routes for axum, over HTTP. `cargo xtask outside` sends signals to `ui::serve`.

use agentkit::{
    ErrorKind, json,
    testing::{ScriptedProvider, ScriptedReply},
    ui::{self, ai_sdk},
};
use axum::{Extension, Router};
use tokio::net::TcpListener;

use crate::{agent, client::said};

#[tokio::test]
async fn only_a_message_creates_a_chat_and_it_may_carry_a_long_history() {
    let model = ScriptedProvider::new([ScriptedReply::text("Hello.")]);
    let agent = agent(&model).build().unwrap().for_owner("ann");
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/api/chat", listener.local_addr().unwrap());
    let routes = ai_sdk::routes().layer(Extension(agent.clone()));
    tokio::spawn(axum::serve(listener, routes).into_future());
    let client = eventsource_reqwest::Client::builder().no_proxy().build().unwrap();
    let send = async |request: eventsource_reqwest::RequestBuilder| {
        let response = request.header("content-type", "application/json").send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    };

    assert_eq!(send(client.get(format!("{url}/c"))).await, (200, "[]".into()));
    assert_eq!(send(client.get(format!("{url}/c/stream"))).await.0, 204);
    let stop = send(client.post(format!("{url}/c/stop"))).await;
    assert_eq!(stop, (404, "This chat does not exist.".into()));
    assert!(agent.list_sessions(None, 1).await.unwrap().is_empty());

    let body = json!({"id": "c", "messages": [said("1", &"a".repeat(3 << 20)), said("2", "Hi.")]});
    assert!(send(client.post(&url).body(body.to_string())).await.1.ends_with("[DONE]\n\n"));
    assert!(send(client.get(format!("{url}/c"))).await.1.contains("Hello."));
}

#[tokio::test]
async fn an_address_that_is_taken_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let agent = agent(&ScriptedProvider::new([])).build().unwrap();
    let error = ui::serve(&agent, &address, Router::new()).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Config && error.message().contains(&address), "{error}");
}
