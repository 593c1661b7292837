//! The cost of reading a reply: reqwest, memchr and a borrowed parse that keeps the text. The
//! history is serialised again each round.

use std::borrow::Cow;
use std::hint::black_box;

use anyhow::Result;
use common::{Args, Backend, Clients, Text, drive, tool};
use floor::Endpoint;
use serde::Deserialize;

fn main() -> Result<()> {
    common::run(client)
}

async fn client(args: Args) -> Result<()> {
    let endpoints = Clients::new(&args, || Endpoint::new(&args))?;
    drive(&args, || converse(endpoints.next(), args.backend)).await
}

async fn converse(endpoint: Endpoint, backend: Backend) -> Result<Text> {
    let mut seen = Text::default();
    let mut history = vec![floor::prompt()];
    loop {
        let mut response = endpoint.post(serde_json::to_vec(&history)?).await?;
        let (mut lines, mut text, mut arguments) = (Lines::default(), String::new(), String::new());
        while let Some(chunk) = response.chunk().await? {
            lines.feed(&chunk, |line| {
                let Some(data) = line.strip_prefix(b"data: ") else { return Ok(()) };
                match parse(backend, str::from_utf8(data)?)? {
                    Some(Delta::Text(Piece(piece))) => {
                        seen.add(&*piece);
                        text.push_str(&piece);
                    }
                    Some(Delta::Arguments(Piece(piece))) => arguments.push_str(&piece),
                    None => {}
                }
                Ok(())
            })?;
        }
        black_box(text);
        if arguments.is_empty() {
            return Ok(seen);
        }
        let input: tool::Input = serde_json::from_str(&arguments)?;
        history.extend(floor::tool_round(&input.path));
    }
}

/// Splits at LF, with no size limit. It never rescans, and copies only lines that span chunks.
#[derive(Default)]
struct Lines {
    unfinished: Vec<u8>,
}

impl Lines {
    fn feed(&mut self, mut chunk: &[u8], mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        while let Some(end) = memchr::memchr(b'\n', chunk) {
            if self.unfinished.is_empty() {
                visit(&chunk[..end])?;
            } else {
                self.unfinished.extend_from_slice(&chunk[..end]);
                visit(&self.unfinished)?;
                self.unfinished.clear();
            }
            chunk = &chunk[end + 1..];
        }
        self.unfinished.extend_from_slice(chunk);
        Ok(())
    }
}

enum Delta<'a> {
    Text(Piece<'a>),
    Arguments(Piece<'a>),
}

fn parse(backend: Backend, data: &str) -> serde_json::Result<Option<Delta<'_>>> {
    Ok(match backend {
        Backend::Claude => serde_json::from_str::<ClaudeEvent>(data)?.delta.and_then(|delta| {
            delta.text.map(Delta::Text).or(delta.partial_json.map(Delta::Arguments))
        }),
        Backend::Openai => {
            let event: ResponsesEvent = serde_json::from_str(data)?;
            match event.r#type {
                "response.output_text.delta" => event.delta.map(Delta::Text),
                _ => event.delta.map(Delta::Arguments),
            }
        }
        Backend::OpenaiChat if data == "[DONE]" => None,
        Backend::OpenaiChat => serde_json::from_str::<ChatChunk>(data)?.choices.pop().and_then(
            |ChatChoice { delta }| {
                let call = delta.tool_calls.and_then(|mut calls| calls.pop());
                let arguments = call.map(|call| Delta::Arguments(call.function.arguments));
                delta.content.map(Delta::Text).or(arguments)
            },
        ),
    })
}

/// serde borrows a `Cow` only where it is a whole field, not inside an `Option`.
#[derive(Deserialize)]
struct Piece<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
struct ClaudeEvent<'a> {
    #[serde(borrow)]
    delta: Option<ClaudeDelta<'a>>,
}

#[derive(Deserialize)]
struct ClaudeDelta<'a> {
    #[serde(borrow)]
    text: Option<Piece<'a>>,
    partial_json: Option<Piece<'a>>,
}

#[derive(Deserialize)]
struct ResponsesEvent<'a> {
    r#type: &'a str,
    delta: Option<Piece<'a>>,
}

#[derive(Deserialize)]
struct ChatChunk<'a> {
    #[serde(borrow)]
    choices: Vec<ChatChoice<'a>>,
}

#[derive(Deserialize)]
struct ChatChoice<'a> {
    #[serde(borrow)]
    delta: ChatDelta<'a>,
}

#[derive(Deserialize)]
struct ChatDelta<'a> {
    #[serde(borrow)]
    content: Option<Piece<'a>>,
    tool_calls: Option<Vec<ChatCall<'a>>>,
}

#[derive(Deserialize)]
struct ChatCall<'a> {
    #[serde(borrow)]
    function: ChatFunction<'a>,
}

#[derive(Deserialize)]
struct ChatFunction<'a> {
    #[serde(borrow)]
    arguments: Piece<'a>,
}
