//! Senders, and the worker that answers them.

use std::time::Duration;

use agentkit::{Agent, ErrorKind, Mail, Result, Session, TurnStatus};

use super::reader::Report;
use crate::rig::soon;

/// Sends `mail` until the store has taken it, and then once more, as a webhook may.
pub async fn deliver(session: &Session, mail: &Mail) -> Result<()> {
    let mut accepted = 0;
    while accepted < 2 {
        match soon(session.send(mail.clone())).await {
            Ok(()) => accepted += 1,
            Err(error) if error.kind() == ErrorKind::Store => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Runs a worker until the turn for each key has ended or waits, and returns how the last one did.
/// `observer` is the session on a store that never fails.
pub async fn work(agent: Agent, observer: &Session, keys: &[&str]) -> Result<Report> {
    agent.worker().retries(2, Duration::ZERO).start().await.unwrap();
    let mut ends = Vec::new();
    for key in keys {
        ends.push(soon(end_of(observer, key)).await);
    }
    soon(agent.drain(Duration::from_secs(5))).await;
    ends.pop().unwrap()
}

async fn end_of(session: &Session, key: &str) -> Result<Report> {
    loop {
        match session.answer(key, Duration::from_millis(10)).await {
            Err(error) if error.kind() == ErrorKind::Timeout => {}
            Err(error) => return error.summary().cloned().map(Report::from).ok_or(error),
            Ok(turn) => return Ok(turn.into()),
        }
        if session.pending().await?.is_some_and(|turn| turn.status == TurnStatus::Suspended) {
            return Ok(Report::suspended());
        }
    }
}

/// Checks that one turn has taken each message and holds it once, unless that turn was discarded.
pub async fn expect_each_once(session: &Session, sent: &[Mail], discarded: &[String]) {
    let turns = session.turns().await.unwrap();
    for mail in sent {
        let takers = Vec::from_iter(turns.iter().filter(|turn| turn.keys.contains(&mail.key)));
        let messages = takers.iter().flat_map(|turn| turn.output.iter().chain([&turn.input]));
        let copies = messages.filter(|message| message.content == mail.message.content).count();
        let expected = usize::from(!discarded.contains(&mail.key));
        assert_eq!((takers.len(), copies), (expected, expected), "the message {}", mail.key);
    }
    assert!(session.unread().await.unwrap().is_empty());
}
