//! A session as a front end shows it: a row of turns, each a prompt and its answer.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use agentkit_core::kit::stable_hash;
use serde::{Deserialize, Serialize};

use super::{
    failure::{invalid, refusal},
    public_messages,
    update::{Encoder, Translator, Update},
};
use crate::{
    Block, ErrorKind, Mail, Message, Native, PendingTurn, Result, Role, Session, StopReason, Usage,
};

const LABEL_FORMAT: &str = "agentkit.ui";
const MAX_ID_BYTES: usize = 512;

/// What the client knows a prompt by. It is stored in the message's native slot, which no provider
/// sends, so that an edit can name the prompt on any replica and after any reload.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Label {
    pub(super) id: String,
    /// The names of the attached files, by the position of their blocks.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) files: BTreeMap<usize, Option<String>>,
}

impl Label {
    pub(super) fn of(message: &Message) -> Option<Self> {
        let native = message.native.as_ref().filter(|native| native.format == LABEL_FORMAT)?;
        serde_json::from_str(&native.json).ok()
    }

    /// The user message with this label. It is checked before anything is rewound to make room.
    pub(super) fn prompt(self, blocks: Vec<Block>) -> Result<Message> {
        if blocks.iter().all(|block| block.as_text().is_some_and(|text| text.trim().is_empty())) {
            return Err(invalid("the message is empty"));
        }
        if self.id.len() > MAX_ID_BYTES {
            return Err(invalid(format!("a message's id has at most {MAX_ID_BYTES} bytes")));
        }
        let mut message = Message::new(Role::User, blocks);
        message.native = Some(Native::new(LABEL_FORMAT, serde_json::json!(self).to_string()));
        Ok(message)
    }
}

pub(super) struct Turn {
    /// `None` for a turn that the session was forked or created with.
    pub(super) id: Option<u64>,
    /// The id of the answer in the front end.
    pub(super) name: String,
    pub(super) label: Label,
    pub(super) prompt: Arc<Message>,
    /// What the client may see of the answer.
    pub(super) output: Vec<Arc<Message>>,
    ending: Option<(StopReason, Usage)>,
    /// The keys of the messages that it has taken.
    keys: Vec<String>,
}

impl Turn {
    fn new(id: Option<u64>, name: String, prompt: &Arc<Message>) -> Self {
        let mut label = Label::of(prompt).unwrap_or_default();
        if label.id.is_empty() {
            label.id = format!("{name}-prompt");
        }
        let (output, keys) = Default::default();
        Self { id, name, label, prompt: prompt.clone(), output, ending: None, keys }
    }
}

pub(super) fn turn_name(turn_id: u64) -> String {
    format!("turn-{turn_id}")
}

pub(super) struct Conversation {
    /// The turns that the model sees, and last the pending one.
    pub(super) turns: Vec<Turn>,
    pub(super) pending: Option<PendingTurn>,
    /// The client's messages that wait in the inbox. The application's own are not shown.
    pub(super) unread: Vec<Mail>,
    /// The keys of the messages that a rewind has dropped.
    dropped_keys: Vec<String>,
}

impl Conversation {
    pub(super) async fn load(session: &Session) -> Result<Self> {
        // In this order, a turn that commits in between is read twice rather than not at all.
        let (mut unread, history) = (session.unread().await?, session.history().await?);
        let (pending, mut records) = (session.pending().await?, session.turns().await?);
        let pending =
            pending.filter(|pending| records.iter().all(|turn| turn.turn_id < pending.turn_id));
        let rewound = records.extract_if(.., |record| record.rewound);
        let dropped_keys = rewound.flat_map(|record| record.keys).collect();

        let mut turns: Vec<Turn> = Vec::new();
        let own_messages: usize = records.iter().map(|record| 1 + record.output.len()).sum();
        for message in history.iter().take(history.len().saturating_sub(own_messages)) {
            if message.is_prompt() {
                turns.push(Turn::new(None, format!("inherited-{}", turns.len()), message));
            } else if let Some(turn) = turns.last_mut() {
                turn.output.push(message.clone());
            }
        }
        for turn in &mut turns {
            turn.output = public_messages(&turn.output, Some(&StopReason::END_TURN));
        }
        let own = |id, prompt| Turn::new(Some(id), turn_name(id), prompt);
        turns.extend(records.iter().map(|record| Turn {
            output: public_messages(&record.output, Some(&record.stop_reason)),
            ending: Some((record.stop_reason.clone(), record.usage)),
            keys: record.keys.clone(),
            ..own(record.turn_id, &record.input)
        }));
        if let Some(pending) = &pending
            && let Some(prompt) = pending.messages.get(0)
        {
            let output = public_messages(pending.messages.iter().skip(1), None);
            turns.push(Turn { output, keys: pending.keys.clone(), ..own(pending.turn_id, prompt) });
        }
        unread.retain(|mail| {
            Label::of(&mail.message).is_some()
                && turns.iter().all(|turn| !turn.keys.contains(&mail.key))
        });
        Ok(Self { turns, pending, unread, dropped_keys })
    }

    /// A client's message with its key for the session, which a repeat of it has too. The content
    /// counts as well as the id, since some clients reuse ids.
    pub(super) fn mail(&self, prompt: Message) -> Mail {
        let mut hash = stable_hash(0, serde_json::json!(prompt).to_string().as_bytes());
        // Without an id, nothing tells a repeat from the same words said again.
        if Label::of(&prompt).is_none_or(|label| label.id.is_empty()) {
            hash = stable_hash(hash, format!("{:?}", SystemTime::now()).as_bytes());
        }
        // A message can be sent anew once a rewind has dropped it.
        while self.dropped_keys.contains(&format!("ui-{hash:016x}")) {
            hash = stable_hash(hash, b"again");
        }
        Mail::new(format!("ui-{hash:016x}"), prompt)
    }

    /// The turn that has taken this message, as its prompt or on its way. An edit, a fork's own
    /// history and an earlier release's turns have no keys.
    pub(super) fn turn_with(&self, Mail { key, message, .. }: &Mail) -> Option<&Turn> {
        let id = Label::of(message).unwrap_or_default().id;
        self.turns.iter().rfind(|turn| {
            turn.keys.contains(key)
                || (turn.label.id == id && turn.prompt.content == message.content)
        })
    }

    pub(super) fn is_unread(&self, mail: &Mail) -> bool {
        self.unread.iter().any(|unread| unread.key == mail.key)
    }

    /// The unread messages that no turn holds up, each as a turn that has yet to begin.
    pub(super) fn unstarted(&self) -> Vec<Turn> {
        let unread = self.unread.iter().filter(|_| self.pending.is_none());
        unread
            .map(|mail| Turn::new(None, mail.key.clone(), &Arc::new(mail.message.clone())))
            .collect()
    }

    /// The unfinished turn, if `turn` is that one.
    pub(super) fn pending_of(&self, turn: &Turn) -> Option<&PendingTurn> {
        self.pending.as_ref().filter(|pending| Some(pending.turn_id) == turn.id)
    }

    /// The unfinished turn, if it waits for no answer. It has failed, unless it is still running.
    pub(super) fn interrupted(&self) -> Option<&PendingTurn> {
        self.pending.as_ref().filter(|turn| turn.approval.is_none() && turn.deferred.is_empty())
    }

    /// Fails if the chat waits for a decision or a result that only the application may give.
    pub(super) fn require_no_wait_for_others(&self) -> Result<()> {
        let Some(turn) = &self.pending else { return Ok(()) };
        let message = if turn.approval.as_ref().is_some_and(|call| !call.user_may_decide) {
            "this chat waits for someone else's decision"
        } else if turn.deferred.iter().any(|call| !call.user_may_answer) {
            "this chat waits for a tool to finish"
        } else {
            return Ok(());
        };
        Err(refusal(ErrorKind::TurnPending, message))
    }

    /// A translator that has seen the turns before this one, and so gives its calls new ids.
    pub(super) fn translator_before(&self, turn_id: u64) -> Translator {
        let earlier = self.turns.iter().filter(|turn| turn.id.is_none_or(|id| id < turn_id));
        Translator::after(earlier.flat_map(|turn| &turn.output))
    }

    /// Tells `encoder` all that a stream of `turn` has told its client.
    pub(super) fn replay(
        &self,
        turn: &Turn,
        translator: &mut Translator,
        encoder: &mut impl Encoder,
    ) {
        translator.replay(&turn.output, encoder);
        let pending = self.pending_of(turn);
        if let Some((stop_reason, usage)) = &turn.ending {
            encoder.update(Update::End { stop_reason: Some(stop_reason), usage: *usage });
        } else if let Some(pending) = pending.filter(|pending| pending.leased_for.is_none()) {
            translator.replay_questions(pending, encoder);
        }
    }

    /// As [`replay`](Self::replay), and then the unread messages, where they will join the turn.
    pub(super) fn replay_with_unread(
        &self,
        turn: &Turn,
        translator: &mut Translator,
        encoder: &mut impl Encoder,
    ) {
        self.replay(turn, translator, encoder);
        if self.pending_of(turn).is_some() {
            self.unread.iter().for_each(|mail| encoder.update(Update::Input(&mail.message)));
        }
    }

    /// Tells `encoder` the pending turn so far, and returns the translator for the rest of it.
    pub(super) fn catch_up(&self, pending: &PendingTurn, encoder: &mut impl Encoder) -> Translator {
        let mut translator = self.translator_before(pending.turn_id);
        translator.replay(self.turns.last().into_iter().flat_map(|turn| &turn.output), encoder);
        translator.replay_questions(pending, encoder);
        translator.shown_inputs = self.unread.iter().map(|mail| mail.message.text()).collect();
        translator
    }
}
