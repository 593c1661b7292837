//! Moves a turn to a task of its own, where it runs to its end with no reader.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use tokio::sync::oneshot;

use super::{control::TurnHandle, start::Driver, stream::EventStream};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::event::Event;
use crate::persist::{
    live::control, live::entries::ControlAction, live::entries::Run, live::feed::Feed,
    live::publisher::Publisher, live::registry::Admission, side, stored_session::StoredSession,
};
use crate::storage::SessionKey;
use crate::telemetry::spans::log_failure;

impl EventStream {
    /// Runs a session's turn on a task, so that it goes on when no one reads it. Any process can then
    /// [follow](crate::Session::follow), [steer](crate::Session::steer) or
    /// [cancel](crate::Session::cancel_turn) it. It logs the cause of each failure, retry and tool error.
    ///
    /// It returns once the turn holds the session's lease. The turn goes on even if this future is
    /// dropped. Before the process exits, call [`drain`](crate::SessionManager::drain).
    ///
    /// ```
    /// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
    /// use agentkit_core::{Agent, Event};
    ///
    /// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
    /// let provider = ScriptedProvider::new([ScriptedReply::text("Hello.")]);
    /// let session = Agent::builder().provider(provider).build()?.default_session();
    /// session.stream("Hi").detach().await?;
    ///
    /// let (mut follower, mut answer) = (session.follow(None).await?.expect("a recent turn"), String::new());
    /// while let Some(item) = follower.next().await {
    ///     if let (_cursor, Event::TextDelta { text, .. }) = item? {
    ///         answer += &text;
    ///     }
    /// }
    /// assert_eq!(answer, "Hello.");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The error that refuses the turn, such as `TurnInProgress`. `Config` for a stateless turn or a
    /// stream that has been polled, and `Overloaded` once the manager is draining.
    pub async fn detach(mut self) -> Result<TurnHandle> {
        let launch = self.unstarted.as_mut().ok_or_else(|| {
            Error::config("a turn must be detached before its first event is read")
        })?;
        let session = launch.session.clone().ok_or_else(|| {
            Error::config(
                "only a session's turn can be detached; move a stateless one to a task yourself",
            )
        })?;
        let key = side::key(side::EVENTS, &session.key)?;
        let admission = session.manager.detached.admit()?;
        let ((on_lease, leased), (on_start, started)) = (oneshot::channel(), oneshot::channel());
        if launch.driver == Driver::Reader {
            launch.driver = Driver::Task;
        }
        launch.on_lease =
            Some(Box::new(|leased, state| _ = on_lease.send(Run::new(leased, state))));
        let task = self.run_detached(Detached { session, key, admission, leased, on_start });
        tokio::spawn(tracing::Instrument::in_current_span(task));
        started.await.unwrap_or_else(|_| Err(task_stopped()))
    }

    async fn run_detached(
        mut self,
        Detached { session, key, mut admission, mut leased, on_start }: Detached,
    ) {
        // The turn sends its run as soon as it has the lease, and so before any event.
        let (run, first) = tokio::select! {
            biased;
            Ok(run) = &mut leased => (run, None),
            first = self.next() => match (leased.try_recv(), first) {
                (Ok(run), first) => (run, first),
                (Err(_), refusal) => return drop(on_start.send(Err(refusal.and_then(Result::err).unwrap_or_else(task_stopped)))),
            },
        };
        let feed = EndsOnDrop(Arc::new(Feed::new(run)));
        admission.list(&session.key, &feed.0);
        let mut publisher = Publisher::new(&session.manager, key, feed.0.clone());
        let handle = TurnHandle { feed: Some(feed.0.clone()), ..self.handle() };
        tokio::spawn(async move {
            // Once `detach` has returned, other replicas can find the turn. A failure is retried.
            let _ = publisher.announce().await;
            let _ = on_start.send(Ok(handle));
            publisher.serve(admission).await;
        });
        let last = self.fill(&session.key.session_id, &feed.0, first).await;
        // A turn that a shutdown has parked has not failed.
        if let Err(error) = &last
            && !(error.kind() == ErrorKind::Cancelled && self.slot.must_park())
        {
            log_failure(&session.key.session_id, Err(error));
        }
        let (turn_id, mut unsent, slot) =
            (feed.0.run.turn_id, self.handle().unsent(), self.slot.clone());
        // Followers learn of the end only when the session is free for the next prompt.
        drop(self);
        session.settled().await;
        // A message that joined a turn which then failed has had its `Input` event.
        let joined = slot.messages.get().cloned().unwrap_or_default();
        let steered = control::take_back(&session, None).await.unwrap_or_default();
        unsent.extend(
            steered
                .into_iter()
                .filter(|message| joined.iter().all(|other| other.content != message.content)),
        );
        let mut events: Vec<_> = unsent
            .into_iter()
            .map(|message| Event::Unsent { turn_id, message: Arc::new(message) })
            .collect();
        let error = last.map(|turn_end| events.push(turn_end)).err();
        feed.0.end(events, error);
    }

    /// Moves events to the feed and obeys requests, and returns the turn's last event or its error.
    async fn fill(
        &mut self,
        session_id: &str,
        feed: &Feed,
        mut item: Option<Result<Event>>,
    ) -> Result<Event> {
        loop {
            match item.take().transpose()? {
                Some(last @ Event::TurnEnd { .. }) => return Ok(last),
                Some(event) => {
                    log_failure(session_id, Ok(&event));
                    feed.push(event);
                }
                None => {}
            }
            // A provider that is always ready must not keep the other tasks from running.
            tokio::task::consume_budget().await;
            tokio::select! {
                biased;
                () = feed.on_control.notified() => self.obey(feed),
                next = self.next() => item = Some(next.unwrap_or_else(|| Err(task_stopped()))),
            }
        }
    }

    fn obey(&self, feed: &Feed) {
        while let Some(control) = feed.next_control() {
            match control.action {
                ControlAction::Park => self.slot.park.store(true, SeqCst),
                ControlAction::Stop => _ = self.slot.stop.set(feed.partial_text()),
                ControlAction::Abandon => self.handle().cancel(),
            }
        }
    }
}

struct Detached {
    session: Arc<StoredSession>,
    /// The key of the session's `events` record.
    key: SessionKey,
    admission: Admission,
    leased: oneshot::Receiver<Run>,
    on_start: oneshot::Sender<Result<TurnHandle>>,
}

/// Tells followers if the turn's task ends early, as when its runtime shuts down.
struct EndsOnDrop(Arc<Feed>);

impl Drop for EndsOnDrop {
    fn drop(&mut self) {
        self.0.end(Vec::new(), Some(task_stopped()));
    }
}

fn task_stopped() -> Error {
    Error::new(ErrorKind::Cancelled, "the task that ran the turn has stopped")
}
