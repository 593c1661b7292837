//! A coding agent for the terminal, on agentkit's public API. Its manual is `README.md`.
//!
//! `cargo run --example chat -- --root .`

mod approval;
mod conversation;
mod interactive;
mod keyboard;
mod options;
mod project;
mod setup;
mod terminal;
mod toolbox;
mod transcript;

use std::io::{self, BufRead, IsTerminal};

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
    let mut conversation = Conversation::open(&options).await?;
    let work = async {
        if options.is_interactive() {
            return interactive::run(&mut conversation, &options).await;
        }
        if options.resume {
            conversation.resume().await?;
        }
        if options.prompts.is_empty() {
            return ask_each_line(&conversation).await;
        }
        for prompt in &options.prompts {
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
    conversation.close().await;
    outcome.map(|()| if is_partial { PARTIAL_ANSWER } else { 0 })
}

async fn ask_each_line(conversation: &Conversation) -> Result<()> {
    let (sender, mut lines) = tokio::sync::mpsc::channel(1);
    std::thread::spawn(move || {
        agentkit_examples::decoded(io::stdin())
            .lines()
            .try_for_each(|line| sender.blocking_send(line))
    });
    loop {
        let line = tokio::select! {
            line = lines.recv() => line,
            () = received(SignalKind::interrupt()) => return Err(stopped_by("Ctrl-C")),
        };
        match line {
            Some(Ok(line)) if line.trim().is_empty() => {}
            Some(Ok(line)) => conversation.ask(&line).await?,
            Some(Err(cause)) => {
                let message = format!("cannot read standard input as UTF-8 text: {cause}");
                return Err(Error::new(ErrorKind::InvalidRequest, message));
            }
            None => return Ok(()),
        }
    }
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
