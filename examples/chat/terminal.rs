//! All that chat reads from a keyboard or prints, so that no text can command the terminal.

use std::{
    env,
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use agentkit::{Error, ErrorKind, Result};
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};

const CLOSED_PIPE: &str = "standard output was closed";

/// The values are the terminal's codes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Style {
    Plain = 0,
    Bold = 1,
    Dim = 2,
    Thinking = 3,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

/// Control characters, and those that reorder text on the screen.
fn is_unsafe(c: char) -> bool {
    (c.is_control() && c != '\n' && c != '\t')
        || matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

fn styled(style: Style, text: &str, to: &impl IsTerminal) -> String {
    // They are shown, not dropped: the user must see all of a command to approve it.
    let picture =
        |c| char::from_u32(0x2400 + u32::from(c)).filter(|_| c < ' ').unwrap_or('\u{FFFD}');
    let text: String = text.chars().map(|c| if is_unsafe(c) { picture(c) } else { c }).collect();
    let colour = to.is_terminal()
        && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && env::var_os("TERM").is_none_or(|name| name != "dumb");
    if colour && style != Style::Plain {
        format!("\x1b[{}m{text}\x1b[0m", style as u8)
    } else {
        text
    }
}

fn write_out(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).map_err(|cause| match cause.kind() {
        io::ErrorKind::BrokenPipe => Error::new(ErrorKind::Cancelled, CLOSED_PIPE),
        _ => Error::new(ErrorKind::Config, format!("cannot write to standard output: {cause}")),
    })
}

pub(crate) fn is_closed_pipe(error: &Error) -> bool {
    error.message() == CLOSED_PIPE
}

/// Prints to standard output.
pub(crate) fn write(style: Style, text: &str) -> Result<()> {
    write_out(&styled(style, text, &io::stdout()))
}

/// Blanks the first `columns` of the cursor's line.
pub(crate) fn erase(columns: usize) -> Result<()> {
    write_out(&format!("\r{:columns$}\r", ""))
}

pub(crate) fn write_json(value: &impl serde::Serialize) -> Result<()> {
    let json =
        serde_json::to_string(value).map_err(|e| Error::new(ErrorKind::Protocol, e.to_string()))?;
    let mut line = String::new();
    for c in json.chars() {
        // JSON itself escapes only the control characters below the space.
        if is_unsafe(c) { line += &format!("\\u{:04x}", u32::from(c)) } else { line.push(c) }
    }
    write_out(&(line + "\n"))
}

/// Prints a line that is no part of the conversation to standard error, if that is open.
pub(crate) fn notice(style: Style, text: &str) {
    let _ = writeln!(io::stderr(), "{}", styled(style, text, &io::stderr()));
}

pub(crate) fn warn(what: impl Display) {
    notice(Style::Yellow, &format!("warning: {what}"));
}

/// The start of the first line, at most `limit` characters.
pub(crate) fn glance(text: &str, limit: usize) -> String {
    let start: String = text.lines().next().unwrap_or_default().chars().take(limit).collect();
    if start.len() < text.trim_end().len() { start + "…" } else { start }
}

/// Whether a person can see a question and answer it.
pub(crate) fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

pub(crate) enum Typed {
    Line(String),
    CtrlC,
    End,
}

/// Reads a line from the terminal, with editing. It starts as `draft`, and `history` is on the
/// arrow keys.
pub(crate) async fn read_line(
    prompt: String,
    draft: String,
    history: Vec<String>,
) -> Result<Typed> {
    let read = move || {
        let config = Config::builder().behavior(Behavior::PreferTerm).max_history_size(1000)?;
        let mut editor = DefaultEditor::with_config(config.build())?;
        for line in history.iter().filter(|line| !line.chars().any(is_unsafe)) {
            editor.add_history_entry(line)?;
        }
        editor.readline_with_initial(&prompt, (&draft.replace(is_unsafe, ""), ""))
    };
    match tokio::task::spawn_blocking(read)
        .await
        .unwrap_or_else(|e| Err(io::Error::other(e).into()))
    {
        Ok(line) => Ok(Typed::Line(line)),
        Err(ReadlineError::Interrupted) => Ok(Typed::CtrlC),
        Err(ReadlineError::Eof) => Ok(Typed::End),
        Err(cause) => {
            Err(Error::new(ErrorKind::Config, format!("cannot read the terminal: {cause}")))
        }
    }
}

/// The lines that the user has ended with Enter and that nothing has read. It never waits.
pub(crate) fn take_finished_lines() -> String {
    let (mut bytes, mut buffer) = (Vec::new(), [0; 4096]);
    while rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|waiting| waiting > 0)
        && let Ok(length @ 1..) = rustix::io::read(io::stdin(), &mut buffer)
    {
        bytes.extend(&buffer[..length]);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The line that the user is typing. A terminal hands it over only while its line editing is off.
pub(crate) fn take_unfinished_line() -> String {
    let Ok(usual) = tcgetattr(io::stdin()) else { return String::new() };
    let mut unedited = usual.clone();
    unedited.local_modes.remove(LocalModes::ICANON);
    let _ = tcsetattr(io::stdin(), OptionalActions::Now, &unedited);
    let text = take_finished_lines();
    let _ = tcsetattr(io::stdin(), OptionalActions::Now, &usual);
    text
}
