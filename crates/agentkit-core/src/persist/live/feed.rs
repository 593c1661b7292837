//! A running turn's events in memory. A reader holds only a position, so a slow one costs nothing.

use std::{collections::VecDeque, sync::Arc, sync::Mutex};

use tokio::sync::Notify;

use super::{
    entries::Batch, entries::Control, entries::ControlAction, entries::End, entries::Run,
    entries::width,
};
use crate::data::error::Error;
use crate::event::Event;
use crate::util::sync::lock;

/// Deltas are joined until they have this much text.
const MAX_JOINED_BYTES: usize = 16 << 10;
/// A turn's progress notes beyond this are left out. All its other events are about as large as its messages.
const MAX_PROGRESS_BYTES: usize = 64 << 20;

pub(crate) struct Feed {
    pub(crate) run: Arc<Run>,
    state: Mutex<State>,
    on_change: Notify,
    pub(crate) on_control: Notify,
    /// Wakes only at the end, for those who do not want to be woken by each event.
    pub(crate) ended: tokio_util::sync::CancellationToken,
}

#[derive(Default)]
struct State {
    /// Each event with the position before it.
    events: Vec<(u64, Event)>,
    position: u64,
    progress_bytes: usize,
    end: Option<End>,
    /// Each has a caller that waits for it, which bounds their number.
    controls: VecDeque<Control>,
}

impl Feed {
    pub(crate) fn new(run: Run) -> Self {
        let (state, on_change, on_control, ended) = Default::default();
        Self { run: Arc::new(run), state, on_change, on_control, ended }
    }

    pub(crate) fn push(&self, event: Event) {
        lock(&self.state).push(event);
        self.on_change.notify_waiters();
    }

    /// Adds the last events and the end in one move. Only the first end counts.
    pub(crate) fn end(&self, last_events: Vec<Event>, error: Option<Error>) {
        let mut state = lock(&self.state);
        last_events.into_iter().for_each(|event| state.push(event));
        state.end.get_or_insert(End { error });
        drop(state);
        self.ended.cancel();
        self.on_change.notify_waiters();
    }

    /// Up to `limit` events after `from`.
    pub(crate) fn batch(&self, from: u64, limit: usize) -> Batch {
        let state = lock(&self.state);
        let first = state.events.partition_point(|(at, event)| at + width(event) <= from);
        let unread = state.events.get(first..).unwrap_or_default();
        let events = unread
            .iter()
            .take(limit)
            .map(|(at, event)| event.after(from.saturating_sub(*at) as usize));
        Batch {
            run: self.run.id.clone(),
            from,
            events: events.collect(),
            at: None,
            end: state.end.clone().filter(|_| unread.len() <= limit),
        }
    }

    /// Waits until `look` finds something, looking again after each change.
    pub(crate) async fn wait_for<T>(&self, look: impl Fn(&Self) -> Option<T>) -> T {
        loop {
            let changed = self.on_change.notified();
            if let Some(found) = look(self) {
                return found;
            }
            changed.await;
        }
    }

    /// The text of the reply that is streaming, if one is.
    pub(crate) fn partial_text(&self) -> String {
        let state = lock(&self.state);
        let is_boundary = |event: &Event| {
            matches!(
                event,
                Event::MessageStart { .. } | Event::MessageStop { .. } | Event::Retry { .. }
            )
        };
        let start = state.events.iter().rposition(|(_, event)| is_boundary(event)).unwrap_or(0);
        let texts = state.events.iter().skip(start).filter_map(|(_, event)| match event {
            Event::TextDelta { text, .. } => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }

    pub(crate) fn send(&self, control: Control) {
        lock(&self.state).controls.push_back(control);
        self.on_control.notify_one();
    }

    /// Sends a request from this process.
    pub(super) fn ask(&self, action: ControlAction) {
        self.send(Control { run: self.run.id.clone(), id: String::new(), action });
    }

    /// Asks the turn to end as a drop of its stream would.
    pub(super) fn abandon(&self) {
        self.ask(ControlAction::Abandon);
    }

    pub(crate) fn next_control(&self) -> Option<Control> {
        lock(&self.state).controls.pop_front()
    }
}

impl State {
    fn push(&mut self, mut event: Event) {
        let own = match &mut event {
            Event::Nested { event, .. } => &mut **event,
            own => own,
        };
        if let Event::ToolStart { preview: Some(preview), .. } = own {
            self.progress_bytes = self.progress_bytes.saturating_add(preview.change_bytes());
            preview.changes.retain(|_| self.progress_bytes <= MAX_PROGRESS_BYTES);
        }
        if let Event::ToolProgress { text, .. } = own {
            self.progress_bytes =
                self.progress_bytes.saturating_add(text.len() + size_of::<Event>());
            if self.progress_bytes > MAX_PROGRESS_BYTES {
                return;
            }
        }
        let at = self.position;
        self.position += width(&event);
        let open = self.events.last_mut().filter(|(_, last)| width(last) < MAX_JOINED_BYTES as u64);
        if self.position > at && !open.is_some_and(|(_, last)| last.absorb(&event)) {
            self.events.push((at, event));
        }
    }
}

debug_as!(Feed, |feed, f| f.debug_tuple("Feed").field(&feed.run.id).finish());
