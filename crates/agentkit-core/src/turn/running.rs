//! A turn that has begun. The other files of this folder each add one job to it.

use std::sync::Arc;

use super::{
    config::AgentConfig, recorder::Recorder, slot::EventSlot, view::ViewState, watch::Reporter,
};
use crate::data::error::Result;
use crate::event::Event;
use crate::provider::{ProviderInfo, Request};
use crate::state::{next::Rules, step::Step, turn_state::TurnState};
use crate::tool::scope::Scope;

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
    /// Whether the turn's calls need approval. It stays true through a resume by any agent.
    pub(super) reviewed: bool,
    /// Writes the session. A stateless turn has none.
    pub(super) recorder: Option<Recorder>,
    pub(super) view: ViewState,
    /// The final reply's `MessageStop` and the events that follow it, which wait for the commit.
    pub(super) after_commit: Vec<Event>,
    /// How many ledger rows were reported to telemetry before the turn was resumed.
    pub(super) reported_rows: usize,
    /// Whether the turn was committed or suspended.
    pub(super) succeeded: bool,
}

impl Turn {
    pub(super) fn reporter(&self) -> Reporter {
        Reporter { agent: self.agent.clone(), scope: self.scope.clone() }
    }

    /// Applies steps to the state, and journals them if the turn journals each step. A final reply
    /// is stored only by the commit.
    pub(super) async fn record(&mut self, steps: impl IntoIterator<Item = Step>) -> Result<()> {
        for step in steps {
            self.recorder.iter_mut().for_each(|recorder| recorder.remember(&step));
            self.state.apply(step);
        }
        match &mut self.recorder {
            Some(recorder) if !self.state.is_answered => recorder.after_step(&self.scope).await,
            _ => Ok(()),
        }
    }
}

/// A turn that failed or was cancelled leaves its spend in the journal, and its messages for its error.
impl Drop for Turn {
    fn drop(&mut self) {
        if self.succeeded {
            return;
        }
        self.recorder.iter_mut().for_each(|recorder| recorder.save_last_spend(&self.scope));
        self.state.interrupt();
        let _ = self.slot.messages.set(self.state.messages());
    }
}
