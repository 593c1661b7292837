//! A turn that has begun. The other files of this folder each add one job to it.

use std::sync::Arc;

use super::{
    config::AgentConfig, recorder::Recorder, slot::EventSlot, view_state::ViewState,
    watch::Reporter,
};
use crate::data::error::Result;
use crate::event::Event;
use crate::hook::{chain::Hooks, step::ViewEdit};
use crate::provider::{ProviderInfo, Request};
use crate::state::{next::Rules, open_call::Started, step::Step, turn_state::TurnState};
use crate::tool::{context::ToolContext, scope::Scope, set::ToolSet};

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
    /// The final reply's `MessageStop` and the events that follow it, which wait for the commit.
    pub(super) after_commit: Vec<Event>,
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
}

impl Turn {
    pub(super) fn reporter(&self) -> Reporter {
        Reporter { agent: self.agent.clone(), scope: self.scope.clone() }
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
