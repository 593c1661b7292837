//! Prompts from standard input, when that is not a terminal.

use std::{
    io::{self, BufRead, IsTerminal, Read},
    time::Duration,
};

use agentkit::{Error, ErrorKind, Result};
use tokio::signal::unix::SignalKind;

use crate::{
    conversation::Conversation,
    received, stopped_by,
    terminal::{Style, notice, warn},
};

const MAX_PIPED_BYTES: u64 = 16 << 20;
/// After this long, the user is told what chat is waiting for.
const QUIET_WAIT: Duration = Duration::from_secs(3);

/// The prompts of the arguments, with all of the piped input after the first.
pub(crate) async fn with_piped_text(prompts: &[String]) -> Result<Vec<String>> {
    let mut prompts = prompts.to_vec();
    let Some(first) = prompts.first_mut().filter(|_| !io::stdin().is_terminal()) else {
        return Ok(prompts);
    };
    let mut reading = tokio::task::spawn_blocking(|| {
        let mut bytes = Vec::new();
        agentkit_examples::decoded(io::stdin())
            .take(MAX_PIPED_BYTES + 1)
            .read_to_end(&mut bytes)?;
        Ok(bytes)
    });
    let read = match tokio::time::timeout(QUIET_WAIT, &mut reading).await {
        Ok(read) => read,
        Err(_) => {
            notice(
                Style::Dim,
                "Waiting for standard input to end. If there is none, add </dev/null.",
            );
            reading.await
        }
    };
    let bytes = read.unwrap_or_else(|cause| Err(io::Error::other(cause))).map_err(unreadable)?;
    if bytes.len() as u64 > MAX_PIPED_BYTES {
        return Err(unreadable(io::Error::other("it is larger than 16 MiB")));
    }
    if bytes.contains(&0) {
        return Err(unreadable(io::Error::other("it holds a NUL character, as binary data does")));
    }
    // A diff can quote one file in another encoding, and the rest is still worth reading.
    if str::from_utf8(&bytes).is_err() {
        warn("standard input is not all UTF-8, so the model gets \u{FFFD} for some bytes");
    }
    if !bytes.trim_ascii().is_empty() {
        *first += &format!("\n\n{}", String::from_utf8_lossy(&bytes));
    }
    Ok(prompts)
}

pub(crate) async fn ask_each_line(conversation: &Conversation) -> Result<()> {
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
        match line.transpose().map_err(unreadable)? {
            Some(line) if line.trim().is_empty() => {}
            Some(line) => conversation.ask(&line).await?,
            None => return Ok(()),
        }
    }
}

fn unreadable(cause: io::Error) -> Error {
    let message = format!("cannot read standard input as UTF-8 text: {cause}");
    Error::new(ErrorKind::InvalidRequest, message)
}
