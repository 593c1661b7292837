//! genai, which has no tool loop, with the least loop around it.

use anyhow::Result;
use common::{API_KEY, Args, Backend, Clients, PROMPT, Text, drive, tool};
use futures::StreamExt;
use genai::adapter::AdapterKind;
use genai::chat::{ChatMessage, ChatOptions, ChatRequest, ChatStreamEvent, Tool, ToolResponse};
use genai::resolver::{AuthData, Endpoint};
use genai::{Client, ModelIden, ServiceTarget};

fn main() -> Result<()> {
    common::run(client)
}

async fn client(args: Args) -> Result<()> {
    let adapter = match args.backend {
        Backend::Claude => AdapterKind::Anthropic,
        Backend::Openai => AdapterKind::OpenAIResp,
        Backend::OpenaiChat => AdapterKind::OpenAI,
    };
    let target = ServiceTarget {
        endpoint: Endpoint::from_owned(format!("{}/v1/", args.base_url)),
        auth: AuthData::from_single(API_KEY),
        model: ModelIden::new(adapter, args.backend.model()),
    };
    let clients = Clients::new(&args, || Ok(Client::new()?))?;
    drive(&args, || converse(clients.next(), target.clone())).await
}

async fn converse(client: Client, target: ServiceTarget) -> Result<Text> {
    let mut seen = Text::default();
    let options = ChatOptions::default()
        .with_capture_content(true)
        .with_capture_tool_calls(true)
        .with_capture_usage(true)
        .with_max_tokens(1024);
    let read =
        Tool::new(tool::NAME).with_description(tool::DESCRIPTION).with_schema(tool::schema());
    let mut request = ChatRequest::from_user(PROMPT).with_tools([read]);
    loop {
        // The API takes the request by value, hence the clone.
        let mut stream =
            client.exec_chat_stream(target.clone(), request.clone(), Some(&options)).await?.stream;
        let mut calls = Vec::new();
        while let Some(event) = stream.next().await {
            match event? {
                ChatStreamEvent::Chunk(chunk) => seen.add(&chunk.content),
                ChatStreamEvent::End(end) => {
                    calls = end.captured_into_tool_calls().unwrap_or_default();
                }
                _ => {}
            }
        }
        let Some(call) = calls.first() else { return Ok(seen) };
        let path = call.fn_arguments["path"].as_str().unwrap_or_default();
        let result = ToolResponse::new(call.call_id.clone(), tool::call(path));
        request = request.append_message(ChatMessage::from(calls)).append_message(result);
    }
}
