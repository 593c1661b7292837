//! What the examples share: `.env`, text input in any common encoding, and printing a turn.

mod dot_env;

use std::io::{self, BufRead, BufReader, Read, Write};

use agentkit::{Event, EventStream, StopReason, TurnSummary};
use anyhow::{Context, Result, ensure};

pub use self::dot_env::{DotEnv, environment};

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));

const MAX_TEXT_BYTES: u64 = 1 << 20;
const NUL_FAULT: &str = "holds a NUL character (U+0000); remove it or, if the file is UTF-16 \
                         with no byte order mark, save it as UTF-8";

/// Reads UTF-8, or UTF-16 that begins with its mark, and drops the mark.
pub fn decoded(input: impl Read) -> impl BufRead {
    let mut builder = encoding_rs_io::DecodeReaderBytesBuilder::new();
    BufReader::new(builder.utf8_passthru(true).strip_bom(true).build(input))
}

/// A small file's text, [`decoded`] and with `\n` for every line end.
///
/// # Errors
/// If it cannot be read, is over 1 MiB, is in another encoding or holds a NUL.
pub fn read_text(file: impl Read) -> Result<String> {
    let text = String::from_utf8(read_small_file(file)?).ok();
    let text =
        text.context("it is not UTF-8, or UTF-16 with a byte order mark; save it as UTF-8")?;
    ensure!(!text.contains('\0'), "it {NUL_FAULT}");
    Ok(with_lf_endings(&text))
}

fn read_small_file(file: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    decoded(file).take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "it is larger than 1 MiB");
    Ok(bytes)
}

fn with_lf_endings(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Prints the reply as it streams, and each tool call and result on a line of its own. Those of
/// a sub-agent are printed too.
///
/// # Errors
/// The turn's, or that of standard output.
pub async fn print_turn(mut events: EventStream) -> Result<TurnSummary> {
    let mut out = io::stdout();
    let mut mid_line = false;
    while let Some(event) = events.next().await {
        let event = match event? {
            Event::Nested { event, .. } => *event,
            own => own,
        };
        let line = match event {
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
