//! What a worker does for one due session: reports its ended turns, runs the next one if any should
//! run, and notes when it is due again.
//!
//! A due time only says "look at this". All that follows is decided from the stored session and its
//! inbox, and every write is conditional, so looking twice, or from two workers at once, does no harm.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration, time::SystemTime};

use futures::FutureExt;

use super::{session::Session, worker::EndedTurn, worker::POLL, worker::Worker};
use crate::data::{
    approval::Decision, error::Error, error::ErrorKind, error::Result, query::Extensions,
    query::Query, summary::Outcome,
};
use crate::output::OutputCheck;
use crate::persist::record::{PendingTurn, TurnRecord, TurnStatus};
use crate::persist::side;
use crate::persist::{format::to_entries, inbox::Inbox, inbox::Mail, journal::Recovered};
use crate::state::step::{PauseCause, Step};
use crate::storage::{Edit, Expect, Revision, Write, work::Due};
use crate::turn::{
    resume::Resume, start::Driver, start::Input, start::Launch, stream::EventStream,
};
use crate::util::{clock::LONGEST_WAIT, text::panic_message};

const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(600);
/// A turn whose process has died this often may be the cause, and is left.
const MAX_CRASHES: u32 = 5;
/// How often a worker starts over because another writer came first, before it tries later.
const MAX_RACES: u32 = 100;
const CALLBACK_TIMEOUT: Duration = Duration::from_secs(300);
/// How long after a turn's end its callback is still tried.
const CALLBACK_PATIENCE: Duration = Duration::from_secs(3 * 24 * 3600);

/// A session and its inbox at one moment.
struct Seen {
    at: SystemTime,
    inbox: Inbox,
    revision: Revision,
    is_leased: bool,
    pending: Option<(PendingTurn, Recovered)>,
    /// The committed turns that the callback has yet to hear of, the oldest first.
    unreported: Vec<TurnRecord>,
}

enum Next {
    Start(Box<Mail>),
    Resume(Box<Resume>),
    /// Commit what a failed turn has done, to make way for a newer message.
    Keep(String),
    GiveUp(Error),
    /// Nothing, until this time or another change.
    Wait(Option<SystemTime>),
}

pub(super) async fn tend(worker: Arc<Worker>, session: Session) {
    let manager = &session.stored.manager;
    // A shutdown waits for this, so that the session is left due at once.
    let _admission = manager.detached.admit();
    let mut races = 0..MAX_RACES;
    loop {
        match Box::pin(step(&worker, &session)).await {
            Ok(true) => {}
            Ok(false) => return,
            Err(error)
                if [ErrorKind::Conflict, ErrorKind::TurnInProgress, ErrorKind::TurnPending]
                    .contains(&error.kind())
                    && races.next().is_some() => {}
            // The session was deleted just as a message arrived.
            Err(error) if error.kind() == ErrorKind::SessionNotFound => {
                return drop(side::delete_orphans(manager.store(), &session.stored.key).await);
            }
            // The claim runs out, and the session is then tried again.
            Err(error) => {
                return tracing::warn!(target: "agentkit", session = session.id(), %error, "a worker could not go on with a session");
            }
        }
    }
}

/// Does the next thing for the session, and returns whether there may be more.
async fn step(worker: &Worker, session: &Session) -> Result<bool> {
    let mut seen = look(session).await?;
    if seen.is_leased {
        // A resumable turn makes its session due when it ends. Any other has to be watched.
        let is_watched = seen.pending.is_none() && seen.inbox.due(&[]).next().is_some();
        let due = is_watched.then(|| SystemTime::now() + POLL).or_else(|| seen.next_timer());
        return seen
            .inbox
            .save(&session.stored, due.map_or(Due::Never, Due::At))
            .await
            .map(|()| false);
    }
    let notified = seen.inbox.notified.clone();
    let report_again = report(worker, session, &mut seen).await;
    let next = match seen.next(worker) {
        next @ Next::Wait(_) => next,
        _ if session.stored.manager.detached.is_draining() => Next::Wait(Some(SystemTime::now())),
        next => next,
    };
    let is_done = matches!(next, Next::Wait(_));
    if is_done || seen.inbox.notified != notified {
        let due = if is_done { seen.next_timer().map_or(Due::Never, Due::At) } else { Due::Keep };
        seen.inbox.save(&session.stored, due).await?;
    }
    let write = Write::new(Expect::At(seen.revision));
    let write = match next {
        Next::Start(mail) => {
            let query =
                Query { extensions: context(worker, session).await?, ..mail.message.into() };
            let mut launch = launch(session, Input::New(query));
            (launch.mail, launch.output_check) =
                (Some(mail.key), mail.output.map(OutputCheck::stored));
            return run(launch).await;
        }
        Next::Resume(mut resume) => {
            resume.extensions = context(worker, session).await?;
            resume.at = Some(seen.revision);
            return run(launch(session, Input::Resume(*resume))).await;
        }
        Next::Keep(key) => return session.for_turn(key).keep_pending().await.map(|()| true),
        Next::GiveUp(error) => {
            let pause =
                Step::pause(PauseCause::Failed { error, retryable: false }, SystemTime::now());
            write.journal(Edit::Append(to_entries([&pause])?))
        }
        Next::Wait(until) => {
            write.due(until.into_iter().chain(report_again).min().map_or(Due::Never, Due::At))
        }
    };
    session.stored.manager.store().write(&session.stored.key, write).await?;
    Ok(!is_done)
}

async fn look(session: &Session) -> Result<Seen> {
    let mut inbox = Inbox::stored(&session.stored).await?;
    let seen = session.stored.view(|log, journal| {
        inbox.mail.retain(|mail| !log.keys.contains_key(&mail.key));
        let leased_for = journal.held_for()?;
        let pending = journal
            .recover(log)?
            .map(|turn| (PendingTurn::new(log.next_turn_id(), &turn, leased_for), turn));
        let heard = log.turns.iter().rposition(|turn| inbox.notified.covers(turn));
        let new_turns = &log.turns[heard.map_or(0, |last| last + 1)..];
        let unreported = new_turns.iter().filter(|turn| turn.notifies).cloned().collect();
        Ok(Seen {
            at: SystemTime::now(),
            inbox,
            revision: log.revision,
            is_leased: leased_for.is_some(),
            pending,
            unreported,
        })
    });
    seen.await
}

impl Seen {
    fn next(&self, worker: &Worker) -> Next {
        let Some((turn, Recovered { state, .. })) = &self.pending else {
            return self
                .inbox
                .due(&[])
                .next()
                .map_or(Next::Wait(None), |mail| Next::Start(Box::new(mail.clone())));
        };
        let resume_at = |wait: Duration, resume: Resume| {
            let time = turn.since.map(|since| since + wait.min(LONGEST_WAIT));
            if time.is_some_and(|time| time > SystemTime::now()) {
                Next::Wait(time)
            } else {
                Next::Resume(Box::new(resume))
            }
        };
        match (turn.status, &turn.error) {
            (TurnStatus::Failed, _) if self.inbox.due(&turn.keys).next().is_some() => {
                Next::Keep(turn.key.clone())
            }
            // Asking again stores the suspension's time, which a crash or an earlier release left out.
            (TurnStatus::Suspended, _) if turn.since.is_none() => {
                let needs_time =
                    state.notifies || worker.approval_timeout.or(worker.result_timeout).is_some();
                if needs_time { Next::Resume(Box::default()) } else { Next::Wait(None) }
            }
            (TurnStatus::Suspended, _) => {
                let denial =
                    worker.approval_timeout.zip(turn.approval.as_ref()).map(|(limit, approval)| {
                        let decision = Decision::Deny(format!("no one decided within {limit:?}"));
                        (limit, Resume::new().decide(&approval.id, decision).decided_by("timeout"))
                    });
                let failures = worker.result_timeout.filter(|_| !turn.deferred.is_empty()).map(|limit| {
                    let late = format!("No result came within {limit:?}. The call may still have had its effect.");
                    (limit, turn.deferred.iter().fold(Resume::new(), |resume, call| resume.result(&call.id, Err(late.clone().into()))))
                });
                let first = denial.into_iter().chain(failures).min_by_key(|(limit, _)| *limit);
                first.map_or(Next::Wait(None), |(limit, resume)| resume_at(limit, resume))
            }
            (TurnStatus::Interrupted, Some(error)) if state.failures >= worker.max_attempts => {
                Next::GiveUp(error.clone())
            }
            (TurnStatus::Interrupted, Some(error)) => {
                let delay = worker
                    .first_retry_delay
                    .saturating_mul(1 << state.failures.saturating_sub(1).min(20));
                resume_at(
                    delay.min(LONGEST_RETRY_DELAY).max(error.retry_after().unwrap_or_default()),
                    Resume::new(),
                )
            }
            (TurnStatus::Interrupted, None)
                if state.pause.is_none() && state.crashes + 1 >= MAX_CRASHES =>
            {
                let message = format!(
                    "the process that ran the turn died {MAX_CRASHES} times, and the turn may be the cause"
                );
                Next::GiveUp(Error::new(ErrorKind::Cancelled, message))
            }
            (TurnStatus::Interrupted, None) => Next::Resume(Box::default()),
            _ => Next::Wait(None),
        }
    }

    /// The time of the first message that an unfinished turn does not hold up.
    fn next_timer(&self) -> Option<SystemTime> {
        let is_blocked = self.pending.is_some() || self.is_leased;
        self.inbox.mail.iter().find(|mail| !is_blocked || mail.at > self.at).map(|mail| mail.at)
    }
}

/// Tells the callback of the turns that have ended, in order. If it fails, returns when to try again.
async fn report(worker: &Worker, session: &Session, seen: &mut Seen) -> Option<SystemTime> {
    let callback = worker.on_end.as_ref();
    let tell = async |ended_at: SystemTime, turn: EndedTurn| {
        let age = ended_at.elapsed().unwrap_or_default();
        let callback = callback.filter(|_| age < CALLBACK_PATIENCE)?;
        let error = guarded(async { callback((session.clone(), turn)).await }).await.err()?;
        tracing::warn!(target: "agentkit", session = session.id(), %error, "a worker's `on_end` failed");
        Some(
            SystemTime::now()
                + age.clamp(worker.first_retry_delay.min(LONGEST_RETRY_DELAY), LONGEST_RETRY_DELAY),
        )
    };
    for turn in &seen.unreported {
        let ended =
            EndedTurn { turn_id: turn.turn_id, keys: turn.keys.clone(), result: turn.answer() };
        if let again @ Some(_) = tell(turn.committed_at, ended).await {
            return again;
        }
        seen.inbox.notified.add(turn);
    }
    let (turn, Recovered { state, ledger, .. }) =
        seen.pending.as_ref().filter(|(_, turn)| turn.state.notifies)?;
    let (since, pause) =
        turn.since.map(|since| (since, Some(format!("{}/{}", turn.key, nanos(since)))))?;
    let result = match (turn.status, turn.error.clone()) {
        _ if pause == seen.inbox.notified.pause => return None,
        (TurnStatus::Suspended, _) => {
            Ok(state.summary(turn.turn_id, Outcome::Suspended, ledger.clone()).with_text())
        }
        (TurnStatus::Failed, Some(error)) => {
            // Whoever ran the turn has logged the cause.
            tracing::error!(target: "agentkit", session = session.id(), kind = ?error.kind(), "a failed turn is left");
            Err(error.with_ledger(ledger.clone()))
        }
        _ => return None,
    };
    let again =
        tell(since, EndedTurn { turn_id: turn.turn_id, keys: turn.keys.clone(), result }).await;
    if again.is_none() {
        seen.inbox.notified.pause = pause;
    }
    again
}

fn nanos(time: SystemTime) -> u128 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos()
}

async fn context(worker: &Worker, session: &Session) -> Result<Extensions> {
    let mut values = Extensions::default();
    for supply in &worker.context {
        // The error's own kind must not pass for one of the session's.
        values.extend(guarded(async { supply(session.clone()).await }).await.map_err(Error::hook)?);
    }
    Ok(values)
}

/// Runs the application's code within a time limit, and with its panic caught.
async fn guarded<T>(callback: impl Future<Output = Result<T>>) -> Result<T> {
    let fault =
        match tokio::time::timeout(CALLBACK_TIMEOUT, AssertUnwindSafe(callback).catch_unwind())
            .await
        {
            Ok(Ok(result)) => return result,
            Ok(Err(panic)) => format!("panicked: {}", panic_message(&*panic)),
            Err(_) => "took over five minutes".into(),
        };
    Err(Error::new(ErrorKind::Hook, format!("a worker's callback {fault}")))
}

fn launch(session: &Session, input: Input) -> Launch {
    let mut launch = session.launch(input);
    launch.driver = Driver::Worker;
    launch
}

/// Runs a turn to its end. How it ended is read from the store, as after a crash.
async fn run(launch: Launch) -> Result<bool> {
    match EventStream::new(launch).detach().await {
        Ok(turn) => turn.ended().await,
        // The process has begun to shut down, as the next look finds.
        Err(error) if error.kind() == ErrorKind::Overloaded => {}
        Err(error) => return Err(error),
    }
    Ok(true)
}
