//! A list of messages that is cheap to clone and to extend.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{
    block::Block, block::BlockKind, block::Native, message::Mark, message::Message, message::Role,
    message::SENT_BACK, message::ToolResult,
};

/// Messages per shared chunk: the most that a push to a shared history copies.
const CHUNK: usize = 32;

/// Marks a result that the caller added, and that no `after_tool` hook has seen.
pub(crate) const UNCHECKED_FORMAT: &str = "agentkit.unchecked";

type Chunk = Arc<Vec<Arc<Message>>>;

/// A list of messages. Clones share their messages, so cloning and pushing take constant time.
///
/// ```
/// use agentkit_core::{History, Message};
///
/// let earlier = History::from([Message::user("Hi"), Message::assistant("Hello.")]);
/// let mut later = earlier.clone();
/// later.push(Message::user("How are you?"));
/// assert_eq!((earlier.len(), later.len()), (2, 3));
/// ```
#[derive(Clone, Default)]
pub struct History {
    // Each part is allocated when it is first needed, since every `QueryOptions` holds a history.
    shared: Option<Arc<Shared>>,
    tail: Option<Chunk>,
}

/// The part of a history that few pushes change.
#[derive(Clone, Default)]
struct Shared {
    full: Vec<Chunk>,
    /// The positions of the replies that are refusals, so that no request has to search for them.
    refusals: Vec<usize>,
}

impl History {
    /// An empty history.
    pub fn new() -> Self {
        Self::default()
    }

    fn shared(&self) -> &Shared {
        static EMPTY: Shared = Shared { full: Vec::new(), refusals: Vec::new() };
        self.shared.as_deref().unwrap_or(&EMPTY)
    }

    fn shared_mut(&mut self) -> &mut Shared {
        Arc::make_mut(self.shared.get_or_insert_default())
    }

    fn tail(&self) -> &[Arc<Message>] {
        self.tail.as_deref().map_or(&[], Vec::as_slice)
    }

    /// The number of messages.
    pub fn len(&self) -> usize {
        self.shared().full.len() * CHUNK + self.tail().len()
    }

    /// Whether there are no messages.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The message at `index`.
    pub fn get(&self, index: usize) -> Option<&Arc<Message>> {
        match self.shared().full.get(index / CHUNK) {
            Some(chunk) => chunk.get(index % CHUNK),
            None => self.tail().get(index - self.shared().full.len() * CHUNK),
        }
    }

    /// The newest message.
    pub fn last(&self) -> Option<&Arc<Message>> {
        self.get(self.len().checked_sub(1)?)
    }

    /// The messages, oldest first. Collecting clones of them makes a history that shares them.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Arc<Message>> + Clone {
        self.shared().full.iter().chain(&self.tail).flat_map(|chunk| chunk.iter())
    }

    /// Appends a message.
    pub fn push(&mut self, message: impl Into<Arc<Message>>) {
        let (message, index) = (message.into(), self.len());
        if message.is_refusal() {
            self.shared_mut().refusals.push(index);
        }
        Arc::make_mut(self.tail.get_or_insert_default()).push(message);
        if let Some(full) = self.tail.take_if(|tail| tail.len() == CHUNK) {
            self.shared_mut().full.push(full);
        }
    }

    /// Adds the result of one of the last reply's calls, to the message that holds its other results.
    /// A stateless turn passes it through its `after_tool` hooks each time that it is sent.
    pub fn push_result(&mut self, result: ToolResult) {
        let earlier = self.last().filter(|last| last.tool_results().next().is_some()).cloned();
        let mut results = Message::new(Role::User, []);
        if let Some(earlier) = earlier {
            *self = self.first(self.len() - 1);
            results = Arc::unwrap_or_clone(earlier);
        }
        self.push(
            results
                .with(Block::tool_result(result).with_native(Native::new(UNCHECKED_FORMAT, "{}"))),
        );
    }

    /// The positions of the replies that a hook or typed output sent back, in order.
    pub fn rejected_replies(&self) -> Vec<usize> {
        let (mut rejected, mut reply) = (Vec::new(), Vec::new());
        for (at, message) in self.iter().enumerate() {
            let mut results = message.tool_results().peekable();
            if message.role == Role::Assistant {
                reply.push(at);
            } else if message.has_mark(Mark::Private) {
                // Only feedback directly follows a reply, or the results that say it was sent back.
                rejected.append(&mut reply);
            } else if results.peek().is_none() || results.any(|result| result.text() != SENT_BACK) {
                reply.clear();
            }
        }
        rejected
    }

    /// The first `len` messages. It shares the chunks before the cut, and so is cheap near the end.
    pub(crate) fn first(&self, len: usize) -> Self {
        let kept = len.min(self.len()) / CHUNK;
        let mut first = Self { shared: self.shared.clone(), tail: None };
        if kept < self.shared().full.len()
            || self.refusals().last().is_some_and(|at| *at >= kept * CHUNK)
        {
            let shared = first.shared_mut();
            shared.full.truncate(kept);
            shared.refusals.retain(|at| *at < kept * CHUNK);
        }
        first.extend(self.iter_from(kept * CHUNK).take(len - kept * CHUNK).cloned());
        first
    }

    /// The messages from `start` on, without walking the earlier ones.
    pub(crate) fn iter_from(&self, start: usize) -> impl Iterator<Item = &Arc<Message>> {
        (start..self.len()).filter_map(|index| self.get(index))
    }

    pub(crate) fn refusals(&self) -> &[usize] {
        &self.shared().refusals
    }

    pub(crate) fn starts_with(&self, prefix: &History) -> bool {
        let chunks = self.shared().full.iter().zip(prefix.shared().full.iter());
        let shared = chunks.take_while(|(ours, theirs)| Arc::ptr_eq(ours, theirs)).count() * CHUNK;
        let mut rest = self.iter_from(shared).zip(prefix.iter_from(shared));
        prefix.len() <= self.len() && rest.all(|(a, b)| Arc::ptr_eq(a, b) || a == b)
    }

    /// Checks that a request can have these messages, which a hook or a truncator has chosen.
    pub(crate) fn check_view(&self) -> Result<(), String> {
        if self.is_empty() { Err("there are none".into()) } else { self.check_pairing() }
    }

    /// Checks what every protocol demands: the message after a call begins with its result.
    pub(crate) fn check_pairing(&self) -> Result<(), String> {
        let mut open: Vec<&str> = Vec::new();
        for (index, message) in self.iter().enumerate() {
            for result in message.tool_results() {
                let id = result.tool_use_id.as_str();
                match open.iter().position(|open| *open == id) {
                    Some(at) if message.role == Role::User => drop(open.remove(at)),
                    _ => {
                        return Err(format!("message {index} has a result for `{id}` but no call"));
                    }
                }
            }
            if let Some(id) = open.first() {
                return Err(format!("message {index} lacks the result of the call `{id}`"));
            }
            let is_result = |kind: &BlockKind| matches!(kind, BlockKind::ToolResult { .. });
            if message.content.iter().map(|b| &b.kind).skip_while(|k| is_result(k)).any(is_result) {
                return Err(format!("message {index} has other blocks before its tool results"));
            }
            open.extend(message.tool_uses().map(|call| call.id.as_str()));
            if !open.is_empty() && message.role != Role::Assistant {
                return Err(format!("message {index} is the user's but calls a tool"));
            }
        }
        open.first().map_or(Ok(()), |id| Err(format!("the last call, `{id}`, has no result")))
    }
}

impl PartialEq for History {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.starts_with(other)
    }
}

debug_as!(History, |history, f| f.debug_list().entries(history.iter()).finish());

impl<M: Into<Arc<Message>>> Extend<M> for History {
    fn extend<I: IntoIterator<Item = M>>(&mut self, messages: I) {
        messages.into_iter().for_each(|message| self.push(message));
    }
}

impl<M: Into<Arc<Message>>> FromIterator<M> for History {
    fn from_iter<I: IntoIterator<Item = M>>(messages: I) -> Self {
        let mut history = Self::new();
        history.extend(messages);
        history
    }
}

impl From<Vec<Message>> for History {
    fn from(messages: Vec<Message>) -> Self {
        messages.into_iter().collect()
    }
}

impl<const N: usize> From<[Message; N]> for History {
    fn from(messages: [Message; N]) -> Self {
        messages.into_iter().collect()
    }
}

impl Serialize for History {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeSeq;
        let mut list = serializer.serialize_seq(Some(self.len()))?;
        self.iter().try_for_each(|message| list.serialize_element(message))?;
        list.end()
    }
}

impl<'de> Deserialize<'de> for History {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::<Message>::deserialize(deserializer).map(Self::from)
    }
}
