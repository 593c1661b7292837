//! Shows a turn's events to a person.

use std::io::{self, IsTerminal};

use agentkit::{Event, InputSource, Result, StopReason, ToolResult, ToolUse, Usage, Value};

use crate::terminal::{Style, erase, glance, write};

/// With any other stop reason, a reply was cut off or refused.
pub(crate) const WHOLE_REPLIES: [StopReason; 4] =
    [StopReason::END_TURN, StopReason::STOP_SEQUENCE, StopReason::TOOL_USE, StopReason::PAUSE_TURN];
const RESULT_LINES: usize = 4;
const WIDTH: usize = 72;
const INDENT: &str = "    ";

#[derive(Default)]
pub(crate) struct Transcript {
    /// The style of the text that has left the cursor inside a line.
    open_line: Option<Style>,
    /// The columns of a note that the next output replaces.
    status: usize,
    /// How many sub-agents down the latest event is from.
    depth: usize,
    /// The id of the task that it is from, which is empty for the agent itself.
    speaker: String,
    /// The calls of each speaker's latest reply.
    calls: Vec<(String, ToolUse)>,
}

impl Transcript {
    pub(crate) fn show(&mut self, event: &Event) -> Result<()> {
        let (depth, speaker, event) = match event {
            Event::Nested { agent_path, tool_use_id, event, .. } => {
                (agent_path.len() - 1, tool_use_id.as_str(), &**event)
            }
            own => (0, "", own),
        };
        // The words of tasks that run side by side would mix, so each reply is shown when it is whole.
        let own_calls = self.calls.iter().filter(|(owner, _)| owner.is_empty());
        let tasks: Vec<_> = own_calls.filter(|(_, call)| call.name == "Task").collect();
        let task = tasks.iter().find(|(_, call)| call.id == speaker).filter(|_| tasks.len() > 1);
        let heading = task.map(|(_, call)| format!("  {}", describe(call)));
        if heading.is_some() && !is_worth_a_heading(event) {
            return Ok(());
        }
        if self.speaker != speaker {
            self.end_line()?;
            (self.speaker, self.depth) = (speaker.into(), 0);
            heading.iter().try_for_each(|heading| self.line(Style::Dim, heading))?;
        }
        self.depth = depth;
        if let (Some(_), Event::MessageStop { message, .. }) = (&heading, event) {
            self.stream(Style::Plain, &message.text())?;
            self.calls.retain(|(owner, call)| {
                owner != speaker || message.tool_uses().any(|c| c.id == call.id)
            });
        }
        match event {
            Event::MessageStart { .. } => {
                self.calls.retain(|(owner, _)| owner != speaker && !speaker.is_empty());
                self.status("waiting for the model")
            }
            Event::TextDelta { text, .. } => self.stream(Style::Plain, text),
            Event::ThinkingDelta { text, .. } => self.stream(Style::Thinking, text),
            Event::ToolInputDelta { name, .. } => self.status(&format!("preparing {name}")),
            Event::ToolUse { tool_use, .. } => {
                self.calls.push((speaker.into(), tool_use.clone()));
                self.line(Style::Cyan, &format!("● {}", describe(tool_use)))
            }
            Event::ToolProgress { text, .. } => {
                self.status(text.trim_end().rsplit(['\n', '\r']).next().unwrap_or_default())
            }
            Event::ToolResult { tool_result, .. } => self.result(tool_result),
            Event::MessageStop { stop_reason: reason, .. } if !WHOLE_REPLIES.contains(reason) => {
                self.line(Style::Yellow, &format!("[the reply stopped: {reason}]"))
            }
            Event::Retry { delay, discard_partial, error, .. } => {
                let again =
                    if *discard_partial { "starting the reply again" } else { "trying again" };
                self.line(Style::Yellow, &format!("[{error}; {again} in {delay:.1?}]"))
            }
            Event::Compaction { summarized_messages: count, .. } => self
                .line(Style::Dim, &format!("[summarised {count} earlier messages to make room]")),
            Event::ApprovalRequest { tool_use, .. } => {
                let name = &tool_use.name;
                self.line(
                    Style::Yellow,
                    &format!("[{name} awaits approval in the program that began this turn]"),
                )
            }
            Event::Input { message, source: InputSource::User, .. } => {
                self.line(Style::Dim, &format!("» {}", glance(&message.text(), WIDTH)))
            }
            Event::Input { message, .. } => self
                .line(Style::Dim, &format!("[told the model: {}]", glance(&message.text(), WIDTH))),
            // The turn's own count includes its sub-agents.
            Event::TurnEnd { usage, .. } if depth == 0 => self.line(Style::Dim, &tokens(usage)),
            _ => self.end_line(),
        }
    }

    fn stream(&mut self, style: Style, text: &str) -> Result<()> {
        if self.open_line != Some(style) {
            self.end_line()?;
        }
        for piece in text.replace('\r', "").split_inclusive('\n') {
            let indent = INDENT.repeat(if self.open_line.is_none() { self.depth } else { 0 });
            self.open_line = (!piece.ends_with('\n')).then_some(style);
            write(style, &(indent + piece))?;
        }
        Ok(())
    }

    fn line(&mut self, style: Style, text: &str) -> Result<()> {
        self.end_line()?;
        write(style, &(INDENT.repeat(self.depth) + text))?;
        write(Style::Plain, "\n")
    }

    fn status(&mut self, text: &str) -> Result<()> {
        self.end_line()?;
        if !io::stdout().is_terminal() {
            return Ok(());
        }
        let text = glance(&text.replace('\t', " "), WIDTH / 2 - 2 * self.depth);
        let text = format!("{}  … {text}", INDENT.repeat(self.depth));
        // No character has more columns than bytes, and Ctrl-C echoes as two.
        self.status = (text.len() + 2).min(WIDTH + 6);
        write(Style::Dim, &text)
    }

    fn end_line(&mut self) -> Result<()> {
        if self.status > 0 {
            erase(std::mem::take(&mut self.status))?;
        }
        self.open_line.take().map_or(Ok(()), |_| write(Style::Plain, "\n"))
    }

    /// The first lines and the last, where tools put exit codes and notes.
    fn result(&mut self, result: &ToolResult) -> Result<()> {
        let calls = self.calls.iter().filter(|(owner, _)| *owner == self.speaker);
        let call = calls.clone().map(|(_, call)| call).find(|call| call.id == result.tool_use_id);
        if call.is_none() || calls.count() > 1 {
            self.line(Style::Dim, &format!("  {}", call.map_or(result.name.clone(), describe)))?;
        }
        let text = result.text();
        let mut lines: Vec<_> = text
            .lines()
            .map(|line| glance(line, if result.is_error { 3 * WIDTH } else { WIDTH }))
            .collect();
        if lines.len() > RESULT_LINES + 2 {
            let hidden = RESULT_LINES..lines.len() - 1;
            lines.splice(hidden.clone(), [format!("… {} more lines", hidden.len())]);
        }
        let style = if result.is_error { Style::Red } else { Style::Dim };
        lines
            .iter()
            .try_for_each(|line| self.line(style, &format!("  │ {}", line.replace('\t', "  "))))
    }
}

/// A turn that fails leaves the cursor at the start of a line too.
impl Drop for Transcript {
    fn drop(&mut self) {
        let _ = self.end_line();
    }
}

fn is_worth_a_heading(event: &Event) -> bool {
    matches!(
        event,
        Event::ToolUse { .. }
            | Event::ToolResult { .. }
            | Event::MessageStop { .. }
            | Event::Retry { .. }
    )
}

/// Such as `Grep fn main src`.
fn describe(call: &ToolUse) -> String {
    let input = call.input().unwrap_or_default();
    let subjects = ["command", "pattern", "path", "glob", "prompt"]
        .map(|name| input.get(name).and_then(Value::as_str));
    let subject = subjects.into_iter().flatten().collect::<Vec<_>>().join(" ");
    format!(
        "{} {}",
        call.name,
        glance(if subject.is_empty() { &call.arguments } else { &subject }, WIDTH)
    )
}

pub(crate) fn tokens(usage: &Usage) -> String {
    let counts = [
        (usage.input_tokens, "in"),
        (usage.cache_read_input_tokens, "of them from cache"),
        (usage.output_tokens, "out"),
    ];
    let parts: Vec<_> =
        counts.iter().filter_map(|(n, what)| Some(format!("{} {what}", (*n)?))).collect();
    format!("[tokens: {}]", if parts.is_empty() { "not reported".into() } else { parts.join(", ") })
}
