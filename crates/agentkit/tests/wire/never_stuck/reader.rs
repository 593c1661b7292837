//! The user of a turn, who reads it or follows it, and steers or cancels it on the way.

use agentkit::{
    Event, EventStream, Mail, Message, Outcome, OutputSchema, Result, Session, StopReason,
    TurnHandle, TurnSummary, json,
};
use futures::{Stream, StreamExt};

use super::inbox::deliver;
use crate::rig::soon;

#[derive(Clone, Default)]
pub struct Reader {
    pub wants_typed_output: bool,
    pub detaches: bool,
    /// Each action, with the number of events after which it comes.
    pub actions: Vec<(usize, Action)>,
}

#[derive(Clone)]
pub enum Action {
    Steer(Message),
    Queue(Message),
    Send(Mail),
    Cancel,
}

/// How a turn that did not fail was reported.
pub struct Report {
    pub outcome: Outcome,
    pub stop_reason: StopReason,
    pub text: String,
}

/// What became of the messages that a turn accepted.
#[derive(Default)]
pub struct Messages {
    pub accepted: Vec<Message>,
    pub unsent: Vec<Message>,
    /// Those that went to the inbox instead.
    pub sent: Vec<Mail>,
}

impl Report {
    pub fn suspended() -> Self {
        Self { outcome: Outcome::Suspended, stop_reason: StopReason::TOOL_USE, text: String::new() }
    }
}

impl From<TurnSummary> for Report {
    fn from(TurnSummary { outcome, stop_reason, text, .. }: TurnSummary) -> Self {
        Self { outcome, stop_reason, text }
    }
}

impl Reader {
    pub async fn run(
        &self,
        session: &Session,
        mut stream: EventStream,
    ) -> (Result<Report>, Messages) {
        let (handle, mut mail) = (stream.handle(), Messages::default());
        let ended = if self.detaches {
            self.follow(session, stream, &mut mail).await
        } else if self.wants_typed_output {
            let schema = OutputSchema::new(json!({"type": "object"})).unwrap();
            let mut stream = stream.output_json_stream(&schema);
            self.read(&mut stream, &handle, session, &mut mail).await;
            stream.finish().await.map(|output| output.turn.into())
        } else {
            self.read(&mut stream, &handle, session, &mut mail).await;
            stream.finish_partial().await.map(Report::from)
        };
        mail.unsent = handle.unsent();
        (ended, mail)
    }

    /// A follower learns how the turn ended from its events alone.
    async fn follow(
        &self,
        session: &Session,
        turn: EventStream,
        mail: &mut Messages,
    ) -> Result<Report> {
        let handle = soon(turn.detach()).await?;
        let events = handle.follow().unwrap().map(|item| item.map(|(_, event)| event));
        let events = self.read(events, &handle, session, mail).await;
        let (mut stop_reason, mut text, mut unsent) = (StopReason::STOPPED, String::new(), 0);
        for event in events {
            match event? {
                Event::MessageStop { message, stop_reason: reason, .. } => {
                    (stop_reason, text) = (reason, message.text());
                }
                // If no reply follows these, a hook has stopped the turn.
                Event::Input { .. } => stop_reason = StopReason::STOPPED,
                Event::ToolResult { .. } if stop_reason == StopReason::TOOL_USE => {
                    stop_reason = StopReason::STOPPED;
                }
                Event::Unsent { .. } => unsent += 1,
                Event::TurnEnd { outcome, .. } => {
                    assert_eq!(unsent, handle.unsent().len());
                    return Ok(Report { outcome, stop_reason, text });
                }
                _ => {}
            }
        }
        panic!("the events ended with neither `turn_end` nor an error");
    }

    /// Reads every event, and acts between them. A detached turn is cancelled through its session.
    async fn read(
        &self,
        mut stream: impl Stream<Item = Result<Event>> + Unpin,
        handle: &TurnHandle,
        session: &Session,
        mail: &mut Messages,
    ) -> Vec<Result<Event>> {
        let mut events = Vec::new();
        loop {
            for (_, action) in self.actions.iter().filter(|(after, _)| *after == events.len()) {
                let accepted = match (action.clone(), self.detaches) {
                    (Action::Send(sent), _) => {
                        deliver(session, &sent).await.unwrap();
                        mail.sent.push(sent);
                        continue;
                    }
                    (Action::Steer(message), _) => handle.steer(message.clone()).map(|()| message),
                    (Action::Queue(message), _) => handle.queue(message.clone()).map(|()| message),
                    // This fails if the turn has ended, or the store is away.
                    (Action::Cancel, true) => {
                        let _ = soon(session.cancel_turn()).await;
                        continue;
                    }
                    (Action::Cancel, false) => {
                        handle.cancel();
                        continue;
                    }
                };
                mail.accepted.extend(accepted.ok());
            }
            let Some(event) = soon(stream.next()).await else { return events };
            events.push(event);
        }
    }
}
