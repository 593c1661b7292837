//! What a budget and a limiter have in common: each attempt of a call, retries included, needs a
//! pass before it starts and is settled when it ends.

use std::sync::Arc;

use futures::{StreamExt, stream};

use crate::data::{billing::Attempt, error::Error, error::Result, usage::Usage};
use crate::provider::{Provider, ProviderEvent, ProviderInfo, ProviderStream, Request};

pub(super) trait Gate: Clone + Send + Sync + 'static {
    type Pass: Send;

    fn admit(
        &self,
        request: &Request,
        to: &ProviderInfo,
    ) -> impl Future<Output = Result<Self::Pass>> + Send;

    /// A pass that is dropped instead belongs to an attempt that was cancelled.
    fn settle(&self, pass: Self::Pass, attempt: &Attempt<'_>);
}

#[derive(Clone)]
pub(super) struct Gated<G> {
    pub(super) gate: G,
    pub(super) inner: Arc<dyn Provider>,
}

struct GatedCall<G: Gate> {
    gate: G,
    request: Request,
    to: ProviderInfo,
    events: ProviderStream,
    pass: Option<G::Pass>,
    usage: Usage,
    has_content: bool,
}

impl<G: Gate> Provider for Gated<G> {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        self.inner.describe(model)
    }

    fn generate(&self, request: Request) -> ProviderStream {
        let inner = self.inner.clone();
        let call = Box::new(GatedCall {
            gate: self.gate.clone(),
            to: inner.describe(Some(&request.model)),
            request: request.clone(),
            // Even a provider that starts in `generate` must wait for its pass.
            events: stream::once(async move { inner.generate(request) }).flatten().boxed(),
            pass: None,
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
            match self.gate.admit(&self.request, &self.to).await {
                Ok(pass) => self.pass = Some(pass),
                Err(error) => return Some(Err(error)),
            }
        }
        let event = self.events.next().await?;
        match &event {
            Ok(ProviderEvent::Usage(usage)) => self.usage.merge(**usage),
            Ok(ProviderEvent::Done(reply)) => self.settle(reply.usage, None),
            Ok(ProviderEvent::Retry(retry)) => {
                self.settle(retry.error.usage().unwrap_or_default(), Some(&retry.error));
                self.to = retry.next.clone().unwrap_or_else(|| self.to.clone());
            }
            Ok(_) => self.has_content = true,
            Err(error) => self.settle(error.usage().unwrap_or_default(), Some(error)),
        }
        Some(event)
    }

    fn settle(&mut self, last: Usage, error: Option<&Error>) {
        let mut usage = std::mem::take(&mut self.usage);
        usage.merge(last);
        let has_content = std::mem::take(&mut self.has_content);
        if let Some(pass) = self.pass.take() {
            self.gate.settle(pass, &Attempt { usage, error, has_content });
        }
    }
}
