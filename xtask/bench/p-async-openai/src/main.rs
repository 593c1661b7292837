//! async-openai, which has no tool loop, with the least loop around it. Its API takes each request
//! by value, hence the clones.

use anyhow::{Result, bail};
use async_openai::config::OpenAIConfig;
use async_openai::types::chat::CreateChatCompletionRequest;
use async_openai::types::responses::{
    CreateResponse, InputItem, InputParam, Item, OutputItem, ResponseStreamEvent,
};
use common::{API_KEY, Args, Backend, Clients, PROMPT, Text, drive, tool};
use futures::StreamExt;
use serde_json::{from_value, json};

type Client = async_openai::Client<OpenAIConfig>;

fn main() -> Result<()> {
    common::run(client)
}

async fn client(args: Args) -> Result<()> {
    let base = format!("{}/v1", args.base_url);
    let config = OpenAIConfig::new().with_api_key(API_KEY).with_api_base(base);
    let clients = Clients::new(&args, || Ok(Client::with_config(config.clone())))?;
    match args.backend {
        Backend::Claude => bail!("async-openai has no client for Anthropic's protocol"),
        Backend::Openai => drive(&args, || responses(clients.next())).await,
        Backend::OpenaiChat => drive(&args, || chat(clients.next())).await,
    }
}

fn call_tool(arguments: &str) -> Result<String> {
    Ok(tool::call(&serde_json::from_str::<tool::Input>(arguments)?.path))
}

async fn chat(client: Client) -> Result<Text> {
    let mut seen = Text::default();
    let mut request: CreateChatCompletionRequest = from_value(json!({
        "model": Backend::OpenaiChat.model(),
        "messages": [{"role": "user", "content": PROMPT}],
        "tools": [{"type": "function", "function": {
            "name": tool::NAME, "description": tool::DESCRIPTION, "parameters": tool::schema(),
        }}],
    }))?;
    loop {
        let mut stream = client.chat().create_stream(request.clone()).await?;
        let (mut call_id, mut arguments, mut text) = (None, String::new(), String::new());
        while let Some(chunk) = stream.next().await {
            for choice in chunk?.choices {
                if let Some(piece) = choice.delta.content {
                    seen.add(&piece);
                    text.push_str(&piece);
                }
                for call in choice.delta.tool_calls.into_iter().flatten() {
                    call_id = call_id.or(call.id);
                    arguments.extend(call.function.and_then(|function| function.arguments));
                }
            }
        }
        let Some(id) = call_id else { return Ok(seen) };
        request.messages.push(from_value(json!({"role": "assistant", "tool_calls": [
            {"id": id, "type": "function", "function": {"name": tool::NAME, "arguments": arguments}},
        ]}))?);
        let result = json!({"role": "tool", "tool_call_id": id, "content": call_tool(&arguments)?});
        request.messages.push(from_value(result)?);
    }
}

async fn responses(client: Client) -> Result<Text> {
    let mut seen = Text::default();
    let mut request: CreateResponse = from_value(json!({
        "model": Backend::Openai.model(),
        "input": [{"type": "message", "role": "user", "content": PROMPT}],
        "tools": [{
            "type": "function", "name": tool::NAME, "description": tool::DESCRIPTION,
            "parameters": tool::schema(),
        }],
    }))?;
    loop {
        let mut stream = client.responses().create_stream(request.clone()).await?;
        let mut call = None;
        while let Some(event) = stream.next().await {
            match event? {
                ResponseStreamEvent::ResponseOutputTextDelta(event) => seen.add(&event.delta),
                ResponseStreamEvent::ResponseOutputItemDone(event) => {
                    if let OutputItem::FunctionCall(done) = event.item {
                        call = Some(done);
                    }
                }
                _ => {}
            }
        }
        let Some(call) = call else { return Ok(seen) };
        let InputParam::Items(items) = &mut request.input else { bail!("the input is not a list") };
        let result = json!({"call_id": call.call_id, "output": call_tool(&call.arguments)?});
        items.push(InputItem::Item(Item::FunctionCall(call)));
        items.push(InputItem::Item(Item::FunctionCallOutput(from_value(result)?)));
    }
}
