//! What the examples share: `.env`, text input in any common encoding, and printing a turn.

use std::{
    cell::Cell,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
};

use agentkit::{Environment, Event, EventStream, StopReason, TurnSummary};
use anyhow::{Context, Result, anyhow};

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));

const MAX_TEXT_BYTES: u64 = 1 << 20;

/// Reads UTF-8, or UTF-16 that begins with its mark, and drops the mark.
pub fn decoded(input: impl Read) -> impl BufRead {
    let mut builder = encoding_rs_io::DecodeReaderBytesBuilder::new();
    BufReader::new(builder.utf8_passthru(true).strip_bom(true).build(input))
}

/// A small file's text, [`decoded`] and with `\n` for every line end.
///
/// # Errors
/// If it cannot be read, is over 1 MiB or is in another encoding.
pub fn read_text(file: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    decoded(file).take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
    anyhow::ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "it is larger than 1 MiB");
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text =
        text.context("it is not UTF-8, or UTF-16 with a byte order mark; save it as UTF-8")?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The process's variables over those of `./.env`.
///
/// The process's own stay as they are, so nothing in the file reaches a tool's child process.
///
/// # Errors
/// If `.env` exists and cannot be read.
pub fn environment() -> Result<Environment> {
    let from_file = match File::open(".env") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        opened => opened.map_err(Into::into).and_then(variables).context("cannot read .env")?,
    };
    let unset = from_file.into_iter().filter(|(name, _)| std::env::var_os(name).is_none());
    Ok(unset.fold(Environment::from_process(), |all, (name, value)| all.with(name, value)))
}

fn variables(file: File) -> Result<Vec<(String, String)>> {
    let text = read_text(file)?;
    let unread = Cell::new(text.as_bytes());
    let (mut variables, mut good) = (Vec::new(), 0);
    for variable in dotenvy::from_read_iter(ByteByByte(&unread)) {
        // The parser's own message has no line number, and quotes the line, which can hold a key.
        variables.push(variable.map_err(|_| {
            let filler = |line: &&str| line.trim().is_empty() || line.trim().starts_with('#');
            let (before, after) = text.split_at_checked(good).unwrap_or_default();
            let number = before.lines().count() + after.lines().take_while(filler).count() + 1;
            anyhow!("line {number} is not NAME=value; put a value with spaces in quotes")
        })?);
        good = text.len() - unread.get().len();
    }
    Ok(variables)
}

/// Lets no buffer read ahead, so what is left tells how far a parser has come.
struct ByteByByte<'a>(&'a Cell<&'a [u8]>);

impl Read for ByteByByte<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut unread = self.0.get();
        let length = (&mut unread).take(1).read(buffer)?;
        self.0.set(unread);
        Ok(length)
    }
}

/// Prints the reply as it streams, and each tool call and result on a line of its own.
///
/// # Errors
/// The turn's, or that of standard output.
pub async fn print_turn(mut events: EventStream) -> Result<TurnSummary> {
    let mut out = io::stdout();
    let mut mid_line = false;
    while let Some(event) = events.next().await {
        let line = match event? {
            Event::TextDelta { text, .. } | Event::ToolProgress { text, .. } => {
                write!(out, "{}", printable(&text))?;
                out.flush()?;
                mid_line = !text.ends_with('\n');
                continue;
            }
            Event::ToolUse { tool_use: call, .. } => {
                format!("> {} {}\n", call.name, call.arguments)
            }
            Event::ToolResult { tool_result, .. } => format!("< {}\n", tool_result.text()),
            Event::TurnEnd { .. } => String::new(),
            _ => continue,
        };
        let newline = if std::mem::take(&mut mid_line) { "\n" } else { "" };
        write!(out, "{newline}{}", printable(&line))?;
    }
    let turn = events.finish().await?;
    if turn.stop_reason != StopReason::END_TURN {
        writeln!(out, "[stopped: {}]", printable(turn.stop_reason.as_str()))?;
    }
    Ok(turn)
}

/// Without the control characters through which a model could command the terminal.
pub fn printable(text: &str) -> String {
    text.chars().filter(|c| !c.is_control() || matches!(c, '\n' | '\t')).collect()
}
