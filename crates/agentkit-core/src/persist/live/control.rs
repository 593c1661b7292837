//! Steering and cancelling a detached turn, from this process or another.

use std::{sync::Arc, time::Duration};

use super::{entries::Batch, entries::Control, entries::ControlAction, follower::Source};
use crate::data::{error::Error, error::ErrorKind, error::Result, message::Message};
use crate::persist::stored_session::StoredSession;
use crate::state::step::require_turn;
use crate::util::ids;

/// The longest wait for a turn that holds its lease but does not answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) async fn steer(
    session: &Arc<StoredSession>,
    meant: Option<&str>,
    message: Message,
) -> Result<()> {
    message.check_input()?;
    control(session, meant, ControlAction::Steer(message)).await.map(drop)
}

pub(crate) async fn cancel_turn(session: &Arc<StoredSession>, meant: Option<&str>) -> Result<()> {
    let turn_key = control(session, meant, ControlAction::Stop).await?;
    // The turn may have been suspended, or may have failed, just before the request reached it.
    match session.pending().await? {
        Some(turn) if turn.key == turn_key && turn.leased_for.is_none() => {
            session.keep_pending(Some(&turn_key)).await
        }
        _ => Ok(()),
    }
}

/// Sends a request and waits for its receipt, or for a stop for the run's end. Returns the turn's key.
async fn control(
    session: &Arc<StoredSession>,
    meant: Option<&str>,
    action: ControlAction,
) -> Result<String> {
    let none = || Error::invalid_request(format!("no detached turn is running on {}", session.key));
    let source = Source::find(session, None).await?.filter(Source::is_running).ok_or_else(none)?;
    let (run, id, is_stop) =
        (source.run().clone(), ids::ulid(), matches!(action, ControlAction::Stop));
    require_turn(meant, &run.turn_key)?;
    let answer = |batch: Batch| match batch.receipts.into_iter().find(|receipt| receipt.id == id) {
        Some(receipt) => Some(receipt.error.map_or(Ok(()), Err)),
        None => batch.end.map(|_| if is_stop { Ok(()) } else { Err(none()) }),
    };
    let control = Control { run: run.id.clone(), id: id.clone(), action };
    let answered = async {
        match source {
            Source::Local(feed) => {
                feed.send(control);
                feed.wait_for(|feed| answer(feed.batch(u64::MAX, 0, 0))).await
            }
            Source::Remote(mut remote) => {
                remote.send(control).await?;
                loop {
                    if let Some(answer) = answer(remote.next_batch().await?) {
                        return answer;
                    }
                }
            }
        }
    };
    let late = |_| {
        Error::new(
            ErrorKind::Timeout,
            "the turn did not answer within a minute, and may still act on the request",
        )
    };
    tokio::time::timeout(ANSWER_TIMEOUT, answered)
        .await
        .map_err(late)?
        .map(|()| run.turn_key.clone())
}
