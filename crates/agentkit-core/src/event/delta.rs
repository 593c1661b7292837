//! Joining and cutting the events that carry pieces of a text.

use super::Event;

impl Event {
    /// The text of a delta, a sub-agent's included.
    pub(crate) fn delta_text(&self) -> Option<&str> {
        match self {
            Self::TextDelta { text, .. }
            | Self::ThinkingDelta { text, .. }
            | Self::ToolInputDelta { text, .. } => Some(text),
            Self::Nested { event, .. } => event.delta_text(),
            _ => None,
        }
    }

    /// Appends `next` to this delta if it is more of the same text. Returns whether it was.
    pub(crate) fn absorb(&mut self, next: &Self) -> bool {
        match (self, next) {
            (Self::TextDelta { text, .. }, Self::TextDelta { text: more, .. })
            | (Self::ThinkingDelta { text, .. }, Self::ThinkingDelta { text: more, .. }) => {
                text.push_str(more)
            }
            (
                Self::ToolInputDelta { tool_use_id, text, .. },
                Self::ToolInputDelta { tool_use_id: id, text: more, .. },
            ) if tool_use_id == id => text.push_str(more),
            (
                Self::Nested { tool_use_id, agent_path, event, .. },
                Self::Nested { tool_use_id: id, agent_path: path, event: more, .. },
            ) if tool_use_id == id && agent_path == path => return event.absorb(more),
            _ => return false,
        }
        true
    }

    /// This delta without its first `bytes`. Any other event is returned whole.
    pub(crate) fn after(&self, bytes: usize) -> Self {
        let rest =
            |text: &str| text.get(text.ceil_char_boundary(bytes)..).unwrap_or_default().to_owned();
        match *self {
            Self::TextDelta { turn_id, ref text } => Self::TextDelta { turn_id, text: rest(text) },
            Self::ThinkingDelta { turn_id, ref text } => {
                Self::ThinkingDelta { turn_id, text: rest(text) }
            }
            Self::ToolInputDelta { turn_id, ref tool_use_id, ref name, ref text } => {
                Self::ToolInputDelta {
                    turn_id,
                    tool_use_id: tool_use_id.clone(),
                    name: name.clone(),
                    text: rest(text),
                }
            }
            Self::Nested { turn_id, ref tool_use_id, ref agent_path, ref event } => Self::Nested {
                turn_id,
                tool_use_id: tool_use_id.clone(),
                agent_path: agent_path.clone(),
                event: Box::new(event.after(bytes)),
            },
            _ => self.clone(),
        }
    }
}
