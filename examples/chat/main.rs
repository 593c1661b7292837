//! A coding agent for the terminal, on agentkit's public API. Its manual is `README.md`.
//!
//! `cargo run --example chat -- --root .`

mod approval;
mod conversation;
mod cost;
mod editor;
mod input;
mod interactive;
mod keyboard;
mod memory;
mod options;
mod project;
mod setup;
mod sign_in;
mod terminal;
mod transcript;

use std::io::{self, IsTerminal};

use agentkit::{Error, ErrorKind, Result};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    conversation::Conversation,
    options::Options,
    terminal::{Style, notice, write_json},
};

/// The exit status of a script in which an answer was cut off or refused.
const PARTIAL_ANSWER: i32 = 3;

#[tokio::main]
async fn main() {
    let json = std::env::args_os().take_while(|arg| arg != "--").any(|arg| arg == "--json");
    let outcome = match Options::try_parse() {
        Ok(options) => run(options).await,
        Err(usage) if json && usage.use_stderr() => Err(Error::new(
            ErrorKind::Config,
            usage.to_string().trim_start_matches("error: ").trim(),
        )),
        Err(usage) => usage.exit(),
    };
    if let Err(error) = &outcome {
        report(error, json);
    }
    // Returning would wait for a thread that may still be reading standard input.
    std::process::exit(outcome.unwrap_or(1));
}

fn report(error: &Error, json: bool) {
    #[derive(serde::Serialize)]
    #[serde(tag = "type", rename = "error")]
    struct Line<'a> {
        #[serde(flatten)]
        error: &'a Error,
    }
    if json {
        let _ = write_json(&Line { error });
    } else if !terminal::is_closed_pipe(error) {
        notice(Style::Red, &format!("error: {error}"));
    }
}

/// Returns the exit status.
async fn run(options: Options) -> Result<i32> {
    if options.acp {
        return editor::serve(options).await.map(|()| 0);
    }
    let prompts = input::with_piped_text(&options.prompts).await?;
    let mut conversation = Conversation::open(&options).await?;
    let work = async {
        if options.is_interactive() {
            return interactive::run(&mut conversation, &options).await;
        }
        if options.resume {
            conversation.resume().await?;
        }
        if prompts.is_empty() {
            return input::ask_each_line(&conversation).await;
        }
        for prompt in &prompts {
            conversation.ask(prompt).await?;
        }
        Ok(())
    };
    // Dropping the work kills a running command, which dying of the signal would leave behind.
    let outcome = tokio::select! {
        outcome = work => outcome,
        () = received(SignalKind::terminate()) => Err(stopped_by("SIGTERM")),
        () = received(SignalKind::hangup()), if io::stdin().is_terminal() => Err(stopped_by("SIGHUP")),
    };
    let is_partial = conversation.has_partial_answer.get() && !options.is_interactive();
    let result = conversation.result();
    conversation.close().await;
    outcome?;
    if options.json {
        write_json(&result)?;
    }
    Ok(if is_partial { PARTIAL_ANSWER } else { 0 })
}

/// Waits for a signal. If it cannot be caught, it keeps its usual effect.
async fn received(kind: SignalKind) {
    match signal(kind) {
        Ok(mut signal) => drop(signal.recv().await),
        Err(_) => std::future::pending().await,
    }
}

fn stopped_by(cause: &str) -> Error {
    Error::new(ErrorKind::Cancelled, format!("stopped by {cause}"))
}
