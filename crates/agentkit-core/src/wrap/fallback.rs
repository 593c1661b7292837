//! Another provider or model when one fails.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};

use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::provider::{Provider, ProviderEvent, ProviderInfo, ProviderStream, Request, Retry};

/// A provider that moves on to the next when one fails, after that one's own retries.
///
/// Each model call starts again with the first. The reader sees a `retry` event, the ledger names
/// the provider that answered, and reasoning returns only to the one that wrote it. The options go
/// to all unchanged, and context is sized for the first.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, Error, ErrorKind, Fallback};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> agentkit_core::Result<()> {
/// let overloaded = Error::new(ErrorKind::Overloaded, "try later");
/// let first = ScriptedProvider::new([ScriptedReply::error(overloaded)]);
/// let spare = ScriptedProvider::new([ScriptedReply::text("Hello")]);
/// let agent = Agent::builder().provider(Fallback::new(first).or(spare, "spare-model")).build()?;
///
/// let turn = agent.stream("Hi").finish().await?;
/// assert_eq!((turn.text.as_str(), turn.ledger[0].model.as_str()), ("Hello", "spare-model"));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Fallback {
    first: Arc<dyn Provider>,
    others: Vec<(Arc<dyn Provider>, String)>,
    kinds: Vec<ErrorKind>,
    after_content: bool,
}

impl Fallback {
    /// Starts with `provider`, and the model that the turn asks for.
    pub fn new(provider: impl Provider) -> Self {
        use ErrorKind::{Overloaded, Quota, RateLimited, Timeout, Transport};
        Self {
            first: Arc::new(provider),
            others: Vec::new(),
            kinds: vec![RateLimited, Overloaded, Quota, Timeout, Transport],
            after_content: false,
        }
    }

    /// Adds a provider and model to try next.
    pub fn or(mut self, provider: impl Provider, model: impl Into<String>) -> Self {
        self.others.push((Arc::new(provider), model.into()));
        self
    }

    /// The kinds of error that move on. By default `RateLimited`, `Overloaded`, `Quota`, `Timeout`
    /// and `Transport`.
    pub fn on(self, kinds: impl IntoIterator<Item = ErrorKind>) -> Self {
        Self { kinds: kinds.into_iter().collect(), ..self }
    }

    /// Also moves on after content has reached the reader, who must then obey the `retry` event's
    /// `discard_partial`. Off by default.
    pub fn retry_partial_replies(self, retry: bool) -> Self {
        Self { after_content: retry, ..self }
    }
}

impl Provider for Fallback {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        self.first.describe(model)
    }

    fn generate(&self, request: Request) -> ProviderStream {
        let mut first = request.clone();
        first.has_fallback |= !self.others.is_empty();
        let call = FallbackCall {
            events: self.first.generate(first),
            chain: self.clone(),
            tried: 0,
            has_content: false,
            request,
        };
        let events = stream::unfold(Box::new(call), |mut call| async {
            let event = call.events.next().await?;
            Some((call.pass_on(event), call))
        });
        events.boxed()
    }
}

struct FallbackCall {
    chain: Fallback,
    request: Request,
    events: ProviderStream,
    /// How many of the providers after the first have been tried.
    tried: usize,
    has_content: bool,
}

impl FallbackCall {
    fn pass_on(&mut self, event: Result<ProviderEvent>) -> Result<ProviderEvent> {
        match &event {
            Ok(ProviderEvent::Retry(_)) => self.has_content = false,
            Ok(event) => self.has_content |= event.delta_len().is_some(),
            Err(_) => {}
        }
        event.or_else(|error| self.move_on(error))
    }

    fn move_on(&mut self, error: Error) -> Result<ProviderEvent> {
        let allowed = self.chain.after_content || !self.has_content;
        let next = self.chain.others.get(self.tried).cloned();
        let Some((provider, model)) =
            next.filter(|_| allowed && self.chain.kinds.contains(&error.kind()))
        else {
            return Err(error);
        };
        let next = Some(provider.describe(Some(&model)));
        let mut request = self.request.clone();
        request.model = model;
        request.has_fallback |= self.tried + 1 < self.chain.others.len();
        self.events = stream::once(async move { provider.generate(request) }).flatten().boxed();
        (self.tried, self.has_content) = (self.tried + 1, false);
        Ok(ProviderEvent::Retry(Box::new(Retry { error, delay: Duration::ZERO, next })))
    }
}

debug_as!(Fallback, |fallback, f| {
    let models: Vec<&String> = fallback.others.iter().map(|(_, model)| model).collect();
    f.debug_struct("Fallback")
        .field("then", &models)
        .field("on", &fallback.kinds)
        .finish_non_exhaustive()
});
