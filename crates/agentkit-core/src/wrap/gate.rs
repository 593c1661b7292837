//! What a budget and a limiter have in common: each attempt of a call, retries included, needs a
//! permit before it starts and is settled when it ends.

use std::{future::poll_fn, sync::Arc, sync::Mutex, task::Context, task::Poll, time::Duration};

use futures::{FutureExt, StreamExt, stream};
use tokio::{sync::oneshot, task::JoinSet, task::coop::unconstrained, time::Instant};

use crate::data::{billing::Attempt, error::Error, error::Result, usage::Usage};
use crate::provider::{Provider, ProviderEvent, ProviderInfo, ProviderStream, Request, Retry};
use crate::util::sync::lock;

/// How long a waiting call has to take its permit. After that its stream is evidently not
/// being polled, so the permit goes back and the call joins the end of the line when it is.
const PICKUP_TIME: Duration = Duration::from_secs(1);

pub(super) trait Gate: Clone + Send + Sync + 'static {
    type Permit: Send;

    /// Waits until an attempt may go. The provider gets the request after the first admission, so
    /// only that one may change it.
    fn admit(
        &self,
        request: &mut Request,
        to: &ProviderInfo,
        is_first: bool,
    ) -> impl Future<Output = Result<Self::Permit>> + Send;

    /// From here on, the attempt may have reached the server.
    fn mark_sent(_: &mut Self::Permit) {}

    /// Ends an attempt, and returns the permit if a retry should keep it. A permit that is dropped
    /// instead belongs to an attempt that was cancelled. `by_model` is the reply's `usage_by_model`.
    fn settle(
        &self,
        permit: Self::Permit,
        attempt: &Attempt<'_>,
        by_model: &[(String, Usage)],
    ) -> impl Future<Output = Option<Self::Permit>> + Send;
}

#[derive(Clone)]
pub(super) struct Gated<G> {
    pub(super) gate: G,
    pub(super) inner: Arc<dyn Provider>,
}

struct GatedCall<G: Gate> {
    gated: Gated<G>,
    request: Request,
    to: ProviderInfo,
    /// Made after the first admission, since a provider may start its call in `generate`.
    events: Option<ProviderStream>,
    permit: Option<G::Permit>,
    /// While the attempt is surely not sent: the end of the delay that its retry announced.
    unsent_until: Option<Instant>,
    usage: Usage,
    has_content: bool,
}

impl<G: Gate> Provider for Gated<G> {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        self.inner.describe(model)
    }

    fn generate(&self, request: Request) -> ProviderStream {
        let call = Box::new(GatedCall {
            gated: self.clone(),
            to: self.inner.describe(Some(&request.model)),
            request,
            events: None,
            permit: None,
            unsent_until: Some(Instant::now()),
            usage: Usage::default(),
            has_content: false,
        });
        let events = stream::unfold(Some(call), |call| async {
            let mut call = call?;
            let event = call.next().await?;
            let goes_on = !matches!(event, Err(_) | Ok(ProviderEvent::Done(_)));
            Some((event, goes_on.then_some(call)))
        });
        events.boxed()
    }
}

impl<G: Gate> GatedCall<G> {
    /// The boxes keep the state of admitting and settling out of every open stream.
    async fn next(&mut self) -> Option<Result<ProviderEvent>> {
        if self.permit.is_none() {
            let is_first = self.events.is_none();
            let _queued = self.request.mark_queued();
            match self.gated.gate.admit(&mut self.request, &self.to, is_first).boxed().await {
                Ok(permit) => self.permit = Some(permit),
                Err(error) => return Some(Err(error)),
            }
        }
        let event = poll_fn(|cx| self.poll_inner(cx)).await?;
        match &event {
            Ok(ProviderEvent::Usage(usage)) => self.usage.merge(**usage),
            Ok(ProviderEvent::Done(reply)) => {
                drop(self.settle(reply.usage, &reply.usage_by_model, None).boxed().await)
            }
            Ok(ProviderEvent::Retry(retry)) => self.prepare_retry(retry).boxed().await,
            Ok(_) => self.has_content = true,
            Err(error) => {
                drop(self.settle(error.usage().unwrap_or_default(), &[], Some(error)).boxed().await)
            }
        }
        Some(event)
    }

    fn poll_inner(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<ProviderEvent>>> {
        let inner = &self.gated.inner;
        let events = self.events.get_or_insert_with(|| inner.generate(self.request.clone()));
        let Some(unsent_until) = self.unsent_until else { return events.poll_next_unpin(cx) };
        let polled = events.poll_next_unpin(cx);
        let is_unsent =
            polled.is_pending() && (self.request.is_queued() || Instant::now() < unsent_until);
        if !is_unsent {
            self.unsent_until = None;
            self.permit.iter_mut().for_each(G::mark_sent);
        }
        polled
    }

    async fn prepare_retry(&mut self, retry: &Retry) {
        let kept =
            self.settle(retry.error.usage().unwrap_or_default(), &[], Some(&retry.error)).await;
        let now = Instant::now();
        self.unsent_until = Some(now.checked_add(retry.delay).unwrap_or(now));
        match &retry.next {
            Some(next) => self.to = next.clone(),
            None => self.permit = kept,
        }
    }

    async fn settle(
        &mut self,
        last: Usage,
        by_model: &[(String, Usage)],
        error: Option<&Error>,
    ) -> Option<G::Permit> {
        let mut usage = std::mem::take(&mut self.usage);
        usage.merge(last);
        let has_content = std::mem::take(&mut self.has_content);
        let attempt = Attempt { usage, error, has_content };
        self.gated.gate.settle(self.permit.take()?, &attempt, by_model).await
    }
}

/// Runs a wait in a line. A task does the waiting, since a stream that is not polled would block
/// the line. An outcome that is not picked up in time is dropped, and the wait starts over.
pub(super) async fn wait_in_task<F>(start: impl Fn() -> F) -> F::Output
where
    F: Future<Output: Send> + Send + 'static,
{
    loop {
        // The first poll takes the place in the line, before any task could overtake it.
        let mut wait = Box::pin(unconstrained(start()));
        if let Some(outcome) = wait.as_mut().now_or_never() {
            return outcome;
        }
        let (slot, mut task) = (Arc::new(Mutex::new(None)), JoinSet::new());
        let (announce, offered) = oneshot::channel();
        let weak_slot = Arc::downgrade(&slot);
        task.spawn(async move {
            let offer = |outcome| weak_slot.upgrade().map(|place| *lock(&place) = outcome);
            offer(Some(wait.await));
            let _ = announce.send(());
            tokio::time::sleep(PICKUP_TIME).await;
            offer(None);
        });
        let _ = offered.await;
        if let Some(outcome) = lock(&slot).take() {
            return outcome;
        }
    }
}
