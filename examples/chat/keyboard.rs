//! What the user types while a turn runs: lines that steer it, and answers to its questions.
//!
//! During a turn the terminal itself echoes and edits the current line, and hands it over on Enter.

use std::{collections::VecDeque, time::Duration};

use agentkit::{Message, TurnHandle};
use tokio::sync::{Mutex, Notify};

use crate::{
    interactive::is_command,
    terminal::{Style, Typed, notice, read_line, take_finished_lines, take_unfinished_line},
};

/// A blocking read could not be cancelled when a question needs the keyboard, so lines are polled.
const POLL_INTERVAL: Duration = Duration::from_millis(30);

#[derive(Default)]
pub(crate) struct Keyboard {
    /// A question holds this lock, so its answer is never taken for a message.
    typing: Mutex<Typing>,
    /// Notified when the user presses Ctrl-C at a question.
    pub(crate) interrupt: Notify,
}

#[derive(Default)]
struct Typing {
    /// The turn that typed lines go to.
    turn: Option<TurnHandle>,
    /// Text that has been read, and that Enter has not ended.
    unfinished: String,
    /// Messages that the model never got.
    unsent: Vec<String>,
    /// Commands that wait for the turn to end.
    commands: VecDeque<String>,
}

impl Keyboard {
    /// Sends each typed line to `turn`. Drop the future when the turn ends, and call `end_turn`.
    pub(crate) async fn steer(&self, turn: TurnHandle) {
        self.typing.lock().await.turn = Some(turn);
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            self.typing.lock().await.send_finished_lines();
        }
    }

    pub(crate) async fn end_turn(&self) {
        let mut typing = self.typing.lock().await;
        typing.send_finished_lines();
        let unsent = typing.turn.take().map(|turn| turn.unsent()).unwrap_or_default();
        typing.unsent.splice(..0, unsent.iter().map(Message::text));
    }

    /// The oldest command that was typed during a turn.
    pub(crate) async fn take_command(&self) -> Option<String> {
        self.typing.lock().await.commands.pop_front()
    }

    /// The text with which the next prompt starts: all that was typed and did not reach the model.
    pub(crate) async fn take_draft(&self) -> String {
        let mut typing = self.typing.lock().await;
        let mut lines = std::mem::take(&mut typing.unsent);
        if !lines.is_empty() {
            notice(Style::Yellow, "The turn ended before the model got this. Enter sends it.");
        }
        lines.extend(Some(std::mem::take(&mut typing.unfinished)).filter(|text| !text.is_empty()));
        lines.join("\n")
    }

    /// Asks a question during a turn. Nothing that was typed before it can answer it.
    pub(crate) async fn ask(&self, question: &str) -> String {
        let mut typing = self.typing.lock().await;
        typing.send_finished_lines();
        if typing.turn.is_some() {
            typing.unfinished += &take_unfinished_line();
        }
        // The rest of a half-typed sentence would otherwise be read as the answer.
        let draft = std::mem::take(&mut typing.unfinished);
        if !draft.trim().is_empty() {
            notice(Style::Yellow, "A question is waiting. First finish your message, or erase it.");
            let message = self.read("> ", draft).await;
            typing.send(&message);
        }
        self.read(question, String::new()).await
    }

    /// After Ctrl-C this never returns, since the turn that waits for it is dropped.
    async fn read(&self, prompt: &str, draft: String) -> String {
        if let Ok(Typed::Line(line)) = read_line(prompt.into(), draft, Vec::new()).await {
            return line;
        }
        self.interrupt.notify_one();
        std::future::pending().await
    }
}

impl Typing {
    /// Lines that arrive together, as pasted ones do, are one message.
    fn send_finished_lines(&mut self) {
        if self.turn.is_none() {
            return;
        }
        self.unfinished += &take_finished_lines();
        if let Some(end) = self.unfinished.rfind('\n') {
            let lines: String = self.unfinished.drain(..=end).collect();
            self.send(&lines);
        }
    }

    fn send(&mut self, text: &str) {
        match text.trim() {
            "" => {}
            command if is_command(command) && !command.contains('\n') => {
                notice(Style::Dim, &format!("[{command} runs when the turn ends]"));
                self.commands.push_back(command.into());
            }
            text if self.turn.as_ref().is_some_and(|turn| turn.steer(text).is_ok()) => {
                notice(Style::Dim, "[the model gets this before its next step]");
            }
            text => self.unsent.push(text.into()),
        }
    }
}
