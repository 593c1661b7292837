//! The scripted session, for the generator that recorded it and the test that replays it.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use agentkit::{
    Agent, Block, Claude, Effort, FunctionTool, Message, OpenAi, OpenAiChat, Provider,
    QueryOptions, json, openai_chat::Server,
};
use agentkit_mock::Mock;
use schemars::JsonSchema;
use serde::Deserialize;

/// The three protocols, with Chat Completions both for a generic server and for OpenAI's.
pub const BACKENDS: [&str; 4] = ["claude", "openai", "openai-chat", "openai-chat-hosted"];

/// A valid image of one pixel.
const PNG: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0\0\x01\x08\0\0\0\0\x3a\x7e\x9b\x55\
    \0\0\0\nIDAT\x78\x9c\x63\x60\0\0\0\x02\0\x01\x48\xaf\xa4\x71\0\0\0\0IEND\xae\x42\x60\x82";

#[derive(Deserialize, JsonSchema)]
struct Place {
    /// The name of a city.
    city: String,
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
struct Forecast {
    city: String,
    /// In degrees Celsius.
    temperature: i32,
    warning: Option<String>,
}

/// The fixture with a backend's request bodies or its replies, one on each line.
pub fn fixture(backend: &str, part: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/release/0.1.0");
    folder.join(format!("{backend}.{part}.jsonl"))
}

fn provider(backend: &str, mock: &Mock) -> Arc<dyn Provider> {
    macro_rules! build {
        ($builder:expr, $model:expr) => {
            Arc::new($builder.base_url(mock.url()).api_key("key").model($model).build().unwrap())
        };
    }
    match backend {
        "claude" => build!(Claude::builder(), "claude-sonnet-5-6"),
        "openai" => build!(OpenAi::builder(), "gpt-6.2-sol"),
        "openai-chat" => build!(OpenAiChat::builder(), "local-model"),
        _ => build!(OpenAiChat::builder().server(Server::openai()), "gpt-5.1"),
    }
}

/// Runs two turns of two requests each, and returns the requests' bodies.
pub async fn run(backend: &str, mock: &Mock) -> Vec<String> {
    let weather =
        FunctionTool::typed("weather", "Tells the weather.", |place: Place, _| async move {
            Ok(format!("It is 7 °C in {}.\n\"Rain\" later.", place.city))
        });
    let no_input = json!({"type": "object", "properties": {}});
    let camera = FunctionTool::raw("camera", "Takes a picture.", no_input, |_, _| async {
        Ok(Block::image_data("image/png", PNG))
    });
    let agent = Agent::builder().id("pinned").provider(provider(backend, mock));
    let agent = agent.instructions("Be brief.").tools([weather.strict(), camera]).build().unwrap();
    let options = QueryOptions::new().max_tokens(4000).effort(Effort::Low);
    let session = agent.open_session("one", options).await.unwrap();

    let prompt = Message::user("Where is this? é 🦀").with(Block::image_data("image/png", PNG));
    assert_eq!(session.stream(prompt).finish().await.unwrap().text, "It is Oslo.");
    let forecast = session.stream("And Bergen?").output::<Forecast>().await.unwrap();
    assert_eq!(forecast.value, Forecast { city: "Bergen".into(), temperature: 7, warning: None });
    mock.assert_valid();
    mock.requests().iter().map(|request| request.body.clone()).collect()
}
