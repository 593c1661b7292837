//! What a budget and a limiter have in common: each attempt of a call, retries included, needs a
//! pass before it starts and is settled when it ends.

use std::{future::poll_fn, sync::Arc, task::Context, task::Poll};

use futures::{FutureExt, StreamExt, stream};
use tokio::time::Instant;

use crate::data::{billing::Attempt, error::Error, error::Result, usage::Usage};
use crate::provider::{Provider, ProviderEvent, ProviderInfo, ProviderStream, Request, Retry};

pub(super) trait Gate: Clone + Send + Sync + 'static {
    type Pass: Send;

    /// Waits until an attempt may go. The provider gets the request after the first admission, so
    /// only that one may change it.
    fn admit(
        &self,
        request: &mut Request,
        to: &ProviderInfo,
        is_first: bool,
    ) -> impl Future<Output = Result<Self::Pass>> + Send;

    /// From here on, the attempt may have reached the server.
    fn mark_sent(_: &mut Self::Pass) {}

    /// Ends an attempt, and returns the pass if a retry should keep it. A pass that is dropped
    /// instead belongs to an attempt that was cancelled.
    fn settle(&self, pass: Self::Pass, attempt: &Attempt<'_>) -> Option<Self::Pass>;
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
    pass: Option<G::Pass>,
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
            pass: None,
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
    async fn next(&mut self) -> Option<Result<ProviderEvent>> {
        if self.pass.is_none() {
            // The box keeps the admission's state out of every open stream.
            let is_first = self.events.is_none();
            let _queued = self.request.mark_queued();
            match self.gated.gate.admit(&mut self.request, &self.to, is_first).boxed().await {
                Ok(pass) => self.pass = Some(pass),
                Err(error) => return Some(Err(error)),
            }
        }
        let event = poll_fn(|cx| self.poll_inner(cx)).await?;
        match &event {
            Ok(ProviderEvent::Usage(usage)) => self.usage.merge(**usage),
            Ok(ProviderEvent::Done(reply)) => drop(self.settle(reply.usage, None)),
            Ok(ProviderEvent::Retry(retry)) => self.prepare_retry(retry),
            Ok(_) => self.has_content = true,
            Err(error) => drop(self.settle(error.usage().unwrap_or_default(), Some(error))),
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
            self.pass.iter_mut().for_each(G::mark_sent);
        }
        polled
    }

    fn prepare_retry(&mut self, retry: &Retry) {
        let kept = self.settle(retry.error.usage().unwrap_or_default(), Some(&retry.error));
        let now = Instant::now();
        self.unsent_until = Some(now.checked_add(retry.delay).unwrap_or(now));
        match &retry.next {
            Some(next) => self.to = next.clone(),
            None => self.pass = kept,
        }
    }

    fn settle(&mut self, last: Usage, error: Option<&Error>) -> Option<G::Pass> {
        let mut usage = std::mem::take(&mut self.usage);
        usage.merge(last);
        let has_content = std::mem::take(&mut self.has_content);
        self.gated.gate.settle(self.pass.take()?, &Attempt { usage, error, has_content })
    }
}
