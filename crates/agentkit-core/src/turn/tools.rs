//! Answers a batch of calls: runs them side by side, and records each result as it comes.

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::Instant;
use tracing::Instrument;

use super::{job::Job, job::Work, review::Reviewed, running::Turn, watch::ToolWatch};
use crate::data::{
    approval::PendingApproval, approval::Wait, error::Error, error::ErrorKind, error::Result,
};
use crate::event::Event;
use crate::hook::chain::Hooks;
use crate::state::{step::Step, step::Suspended, step::ToolStart};
use crate::tool::{context::ToolContext, notes::Note};
use crate::util::{ids, sync::lock};

impl Turn {
    /// Answers the calls at these positions, up to the first that must wait for a decision.
    pub(super) async fn run_tools(&mut self, batch: Vec<usize>) -> Result<()> {
        let mut jobs = Vec::new();
        for index in batch {
            let Some(call) = self.state.calls.get(index).cloned() else { continue };
            match self.review(index, call).await? {
                Reviewed::Ready(job) => jobs.push(job),
                Reviewed::NeedsDecision(job) => {
                    self.run_jobs(jobs).await?;
                    return self.ask_for_decision(job).await;
                }
            }
        }
        self.run_jobs(jobs).await
    }

    async fn ask_for_decision(
        &mut self,
        Job { index, call, input_changed, .. }: Job,
    ) -> Result<()> {
        self.require_storage("the approver")?;
        let approval = PendingApproval {
            id: ids::ulid(),
            tool_use: call.tool_use,
            agent_path: self.scope.sub_agent_path(),
        };
        self.record([Step::Suspend(Box::new(Suspended { call: index, approval, input_changed }))])
            .await
    }

    /// A stateless turn can wait for results, which its caller adds to the history. Anything else
    /// needs a session, or a calling turn that stores it.
    fn require_storage(&self, asker: &str) -> Result<()> {
        if self.recorder.is_some() || self.scope.parent.is_some() {
            return Ok(());
        }
        let message =
            format!("{asker} suspended a stateless turn, which nothing can store; use a session");
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    async fn run_jobs(&mut self, jobs: Vec<Job>) -> Result<()> {
        let running = jobs.iter().filter(|job| matches!(job.work, Work::Run(..)));
        let starts: Vec<_> = running
            .map(|job| {
                Step::ToolStart(ToolStart { call: job.index, read_only: job.call.read_only })
            })
            .collect();
        if !starts.is_empty() {
            self.record(starts).await?;
        }
        let contexts: Vec<_> =
            jobs.iter().map(|job| (job.index, job.call.context.clone())).collect();
        let (mut waiting, mut running) = (jobs.into_iter(), FuturesUnordered::new());
        loop {
            let free = self.agent.settings.max_parallel_tools - running.len();
            for job in waiting.by_ref().take(free) {
                let watch =
                    ToolWatch::start(self.reporter(), &self.span, &job.reported, &job.call.context);
                let span = watch.span.clone();
                running.push(job.run(watch).instrument(span));
            }
            let finished = tokio::select! {
                biased;
                finished = running.next() => match finished {
                    Some(finished) => Some(finished),
                    None => return Ok(()),
                },
                () = self.scope.notes.on_push.notified() => None,
            };
            let stalled_at = Instant::now();
            let result = match finished {
                Some(Ok(step)) => self.record_end_of_call(step).await,
                Some(Err(error)) => Err(error),
                None => Ok(()),
            };
            // A call's last notes come before its result, and before the error that it ends the turn with.
            self.emit_notes(&contexts).await?;
            result?;
            self.report().await;
            *lock(&self.scope.stalled) += stalled_at.elapsed();
        }
    }

    /// A deferral has no event until the turn is suspended.
    async fn record_end_of_call(&mut self, step: Step) -> Result<()> {
        match &step {
            Step::ToolResult(answered) => self.unreported.push_back(Event::ToolResult {
                turn_id: self.scope.turn_id,
                tool_result: answered.result.clone(),
            }),
            Step::Defer(deferred) if matches!(deferred.wait, Wait::Child(_)) => {
                self.require_storage("a sub-agent")?
            }
            _ => {}
        }
        self.record([step]).await
    }

    async fn emit_notes(&self, contexts: &[(usize, ToolContext)]) -> Result<()> {
        let turn_id = self.scope.turn_id;
        for (index, note) in self.scope.notes.take() {
            let Ok(at) = contexts.binary_search_by_key(&index, |(index, _)| *index) else {
                continue;
            };
            let context = &contexts[at].1;
            let tool_use_id = context.tool_use_id().to_owned();
            let event = match note {
                Note::ChildEvent(agent_path, event) => {
                    Event::Nested { turn_id, tool_use_id, agent_path, event }
                }
                Note::Progress(mut text) | Note::ChildText(mut text) => {
                    if let Some(hooks) = Hooks::of(&self.scope).filter(|_| !text.is_empty()) {
                        hooks.edit_progress(&mut text, context)?;
                        if text.is_empty() {
                            continue;
                        }
                    }
                    Event::ToolProgress { turn_id, tool_use_id, text }
                }
            };
            self.slot.emit(event).await;
        }
        Ok(())
    }
}
