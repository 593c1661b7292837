//! A batched call outlives its process. It leaves a receipt for its reservation in the store, and
//! the process that collects its result counts the real cost in place of that.
//!
//! A receipt never shows more than its account counts for the call, so redeeming it cannot overspend.

use futures::{FutureExt, StreamExt, stream};

use super::record::{BudgetEntry, Receipt};
use super::share::{finish_in_task, warn_if_failed};
use super::{SharedBudget, SharedHold};
use crate::data::{billing::Attempt, error::ErrorKind, error::Result};
use crate::persist::side;
use crate::provider::{Provider, ProviderEvent, ProviderInfo, ProviderStream, Request};
use crate::storage::{Edit, Expect, SessionKey, Write};
use crate::util::ids::stable_hash;
use crate::wrap::gate::Gated;

/// A provider under a shared budget. A result that a batch already has needs no reservation.
pub(super) struct SharedGated(pub(super) Gated<SharedBudget>);

impl Provider for SharedGated {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        self.0.describe(model)
    }

    fn generate(&self, request: Request) -> ProviderStream {
        let gated = self.0.clone();
        if !gated.describe(Some(&request.model)).is_batched {
            return gated.generate(request);
        }
        let events = async move {
            match collect(&gated, &request).await {
                Some(events) => stream::iter(events).boxed(),
                None => gated.generate(request),
            }
        };
        events.boxed().flatten_stream().boxed()
    }
}

/// The events of a request that was submitted before, or `None` if it has to be sent.
async fn collect(
    gated: &Gated<SharedBudget>,
    request: &Request,
) -> Option<Vec<Result<ProviderEvent>>> {
    let (budget, to) = (&gated.gate, gated.describe(Some(&request.model)));
    // A request that the budget refuses gets its error on the usual path.
    let (quote, key) =
        (budget.tariff.quote(request, &to, true).ok()?, receipt_key(budget, request)?);
    let mut asked = request.clone();
    quote.bound(&mut asked, &to);
    asked.collect_only = true;
    let (mut stream, mut events) = (gated.inner.generate(asked), Vec::new());
    while let Some(event) = stream.next().await {
        match &event {
            Ok(ProviderEvent::Retry(_)) => return None,
            Err(error) if error.kind() == ErrorKind::Cancelled && error.is_unsent() => return None,
            Ok(ProviderEvent::Done(reply)) => {
                let attempt = Attempt { usage: reply.usage, error: None, has_content: true };
                let cost = quote.charge(&attempt, &reply.usage_by_model);
                finish_in_task(redeem(budget.clone(), key.clone(), cost)).await;
            }
            _ => {}
        }
        events.push(event);
    }
    Some(events)
}

/// A result that has no receipt was paid for when it was first collected.
async fn redeem(budget: SharedBudget, key: SessionKey, cost: u64) -> Result<()> {
    let (store, mut found) = (&*budget.shares.settings.store, None);
    // Of two calls that find the receipt, only one can empty its record.
    let emptied = side::update(store, &key, None, |stored| {
        found = BudgetEntry::of(stored.as_ref())?;
        Ok(found.is_some().then_some((Edit::Replace(Vec::new()), Edit::Keep)))
    });
    emptied.await?;
    let Some(BudgetEntry::Receipt(receipt)) = found else { return Ok(()) };
    let share = budget.shares.open(&SessionKey::new(&key.agent_id, &receipt.account));
    share.redeem(receipt, cost).await?;
    store.delete(&key).await
}

/// A call whose receipt is lost stays charged at its worst case if its process ends.
pub(super) async fn leave_receipt(budget: &SharedBudget, held: &mut SharedHold, request: &Request) {
    held.hold.mark_sent();
    held.receipt = receipt_key(budget, request);
    warn_if_failed(write_receipt(budget, held, held.hold.quote.claim().most).await);
}

/// Brings the receipt in line with what the attempt will be charged. If this returns false, the
/// receipt may still show the worst case, and so that must be charged.
pub(super) async fn update_receipt(
    budget: &SharedBudget,
    held: &SharedHold,
    attempt: &Attempt<'_>,
) -> bool {
    let Some(key) = &held.receipt else { return true };
    let may_be_collected_later =
        attempt.usage.is_zero() && attempt.error.is_some_and(|error| !error.is_unsent());
    match (may_be_collected_later, attempt.may_be_billed()) {
        (true, true) => false,
        (true, false) => warn_if_failed(write_receipt(budget, held, 0).await),
        (false, _) => warn_if_failed(budget.shares.settings.store.delete(key).await),
    }
}

async fn write_receipt(budget: &SharedBudget, held: &SharedHold, amount: u64) -> Result<()> {
    let Some(key) = &held.receipt else { return Ok(()) };
    let (account, holder) = (held.share.key.session_id.clone(), held.share.id.clone());
    let log = BudgetEntry::Receipt(Receipt { account, holder, amount }).to_edit()?;
    budget.shares.settings.store.write(key, Write::new(Expect::Any).log(log)).await.map(drop)
}

/// Names a request within its owner's accounts, whatever the period.
fn receipt_key(budget: &SharedBudget, request: &Request) -> Option<SessionKey> {
    let account = SharedBudget { period: None, ..budget.clone() }.key(Some(request)).ok()?;
    let Request { model, instructions, messages, options, cache_key, .. } = request;
    let call = (&account.session_id, model, instructions, messages, &options.tags, cache_key);
    let hash = stable_hash(0, &serde_json::to_vec(&call).ok()?);
    Some(SessionKey::new(account.agent_id, format!("receipt:{hash:016x}")))
}
