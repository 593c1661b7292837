//! What needs a clock that a test can set, or a look at the open shares.

use std::{cell::Cell, time::Duration};

use futures::{FutureExt, StreamExt};
use tokio::time::sleep;

use super::{SharedBudget, period::Period};
use crate::data::{
    error::ErrorKind, message::Message, message::StopReason, options::QueryOptions, usage::Usage,
};
use crate::provider::{Provider, ProviderEvent, ProviderInfo, ProviderStream, Request};
use crate::storage::memory::MemoryStore;
use crate::wrap::budget::Budget;

/// 2027-01-01T00:00:00Z, a Friday.
const NEW_YEAR: u64 = 1_798_761_600;

thread_local!(static NOW: Cell<u64> = const { Cell::new(NEW_YEAR - 1) });

/// Answers after five seconds, at 600 tokens.
struct SlowModel;

impl Provider for SlowModel {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        ProviderInfo::new("slow", model)
    }

    fn generate(&self, _: Request) -> ProviderStream {
        let reply = ProviderEvent::done(
            Message::assistant("ok"),
            Usage::new(10, 590),
            StopReason::END_TURN,
        );
        sleep(Duration::from_secs(5)).map(|()| Ok(reply)).into_stream().boxed()
    }
}

#[test]
fn periods_follow_the_calendar() {
    let labels =
        |at| [Period::Day, Period::Week, Period::Month].map(|p| p.label(Duration::from_secs(at)));
    assert_eq!(labels(NEW_YEAR - 1), ["2026-12-31", "2026-W53", "2026-12"]);
    assert_eq!(labels(NEW_YEAR), ["2027-01-01", "2026-W53", "2027-01"]);
    assert_eq!(labels(NEW_YEAR + 3 * 86_400), ["2027-01-04", "2027-W01", "2027-01"]);
}

#[tokio::test(start_paused = true)]
async fn a_call_in_flight_stays_in_its_period_and_a_waiting_one_moves_on() {
    let budget = Budget::tokens(1000).shared(MemoryStore::new(), "cap").per(Period::Month);
    let budget = SharedBudget { since_epoch: || Duration::from_secs(NOW.get()), ..budget };
    let provider = budget.wrap(SlowModel);
    let call = async || {
        let mut request = Request::new("model", vec![Message::user("hi")]);
        request.options = QueryOptions::new().max_tokens(600).into();
        let last = provider.generate(request).collect::<Vec<_>>().await.pop();
        last.and_then(Result::err).map(|error| error.kind())
    };
    let midnight = async {
        sleep(Duration::from_secs(1)).await;
        NOW.set(NEW_YEAR);
    };
    assert_eq!(tokio::join!(call(), call(), midnight), (None, None, ()));
    assert_eq!(call().await, Some(ErrorKind::BudgetExceeded));

    sleep(Duration::from_secs(21)).await;
    assert_eq!(budget.shares.all().len(), 0);
    for now in [NEW_YEAR - 1, NEW_YEAR] {
        NOW.set(now);
        assert_eq!(budget.spent().await.ok(), Some(600.0));
        assert_eq!(budget.remaining().await.ok(), Some(400.0));
    }
}
