//! A turn that has begun. The other files of this folder each add one job to it.

use std::{collections::VecDeque, sync::Arc};

use super::{
    config::AgentConfig, recorder::Journaling, recorder::Recorder, slot::EventSlot,
    view_state::ViewState, watch::Reporter,
};
use crate::data::error::Result;
use crate::event::Event;
use crate::hook::{chain::Hooks, step::ViewEdit};
use crate::provider::{ProviderInfo, Request};
use crate::state::{next::Rules, open_call::Started, step::Step, turn_state::TurnState};
use crate::tool::{context::ToolContext, scope::Scope, set::ToolSet};
use crate::util::sync::lock;

pub(super) struct Turn {
    pub(super) agent: Arc<AgentConfig>,
    pub(super) slot: Arc<EventSlot>,
    pub(super) scope: Arc<Scope>,
    pub(super) span: tracing::Span,
    pub(super) provider: ProviderInfo,
    /// The template for each request. The messages are added for each model call.
    pub(super) request: Request,
    pub(super) rules: Rules,
    pub(super) state: TurnState,
    /// What hooks change for each step. A turn without hooks has none.
    pub(super) hooked: Option<Box<Hooked>>,
    /// The call that runs this turn as a sub-agent.
    pub(super) caller: Option<ToolContext>,
    /// Writes the session. A stateless turn has none.
    pub(super) recorder: Option<Recorder>,
    pub(super) view: ViewState,
    /// The events of steps that are recorded and not yet reported. Those of a final reply wait here
    /// for the commit, and a turn that is stopped between a step and its events still reports them.
    pub(super) unreported: VecDeque<Event>,
    /// Whether a reply has been asked for and is not recorded yet.
    pub(super) is_streaming: bool,
    /// How many ledger rows were reported to telemetry before the turn was resumed.
    pub(super) reported_rows: usize,
    /// True from the turn's beginning until it is committed or suspended.
    pub(super) is_under_way: bool,
}

pub(super) struct Hooked {
    pub(super) hooks: Arc<Hooks>,
    /// The request and the tools before any hook has changed them. Each step starts from these.
    pub(super) request: Request,
    pub(super) tools: ToolSet,
    /// The edits that hooks have made to this step's view.
    pub(super) view_edits: Vec<ViewEdit>,
    /// The position in the history from which the latest request had every message.
    pub(super) hidden_messages: usize,
}

impl Turn {
    pub(super) fn reporter(&self) -> Reporter {
        Reporter { agent: self.agent.clone(), scope: self.scope.clone() }
    }

    /// Records steps, and then reports `events`. A final reply's events wait for the commit.
    pub(super) async fn record_and_report(
        &mut self,
        steps: Vec<Step>,
        events: Vec<Event>,
    ) -> Result<()> {
        self.unreported.extend(events);
        self.record_taken(steps).await?;
        if !self.state.is_answered {
            self.report().await;
        }
        Ok(())
    }

    pub(super) async fn report(&mut self) {
        while let Some(event) = self.unreported.pop_front() {
            self.slot.emit(event).await;
        }
        self.unreported.shrink_to_fit();
    }

    /// Records steps that may hold messages from the inbox. A journal write finishes even if the turn
    /// is dropped, so those messages count as sent from its start, unless it fails.
    async fn record_taken(&mut self, steps: Vec<Step>) -> Result<()> {
        let is_written = self
            .recorder
            .as_ref()
            .is_some_and(|recorder| recorder.journaling == Journaling::EachStep);
        let taken = is_written.then(|| std::mem::take(&mut lock(&self.slot.inbox).unconfirmed));
        let recorded = self.record(steps).await;
        if recorded.is_err() {
            lock(&self.slot.inbox).unconfirmed.extend(taken.into_iter().flatten());
        }
        recorded
    }

    /// Applies steps to the state, and journals those that must be durable by now. A final reply is
    /// stored only by the commit.
    pub(super) async fn record(&mut self, steps: impl IntoIterator<Item = Step>) -> Result<()> {
        let mut starts = None;
        for step in steps {
            if let Step::ToolStart(start) = &step {
                starts = starts.max(Some(Started::new(start.read_only)));
            }
            self.recorder.iter_mut().for_each(|recorder| recorder.remember(&step));
            self.state.apply(step);
        }
        match &mut self.recorder {
            Some(recorder) if !self.state.is_answered => {
                recorder.after_steps(starts, &self.state, &self.scope).await
            }
            _ => Ok(()),
        }
    }
}

/// A turn that failed or was cancelled leaves its spend in the journal, and its messages for its error.
impl Drop for Turn {
    fn drop(&mut self) {
        if !self.is_under_way {
            return;
        }
        self.recorder.iter_mut().for_each(|recorder| recorder.save_last_spend(&self.scope));
        self.state.interrupt();
        let _ = self.slot.messages.set(self.state.messages());
    }
}
