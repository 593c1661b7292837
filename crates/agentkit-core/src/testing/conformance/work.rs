//! The checks of what a worker and an operator need: due times, claims and searches.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::future::join_all;

use super::{RACERS, Suite, Verdict, append, entries, refused, same};
use crate::data::{error::ErrorKind, error::Result};
use crate::storage::work::{Claim, Due, Search};
use crate::storage::{Edit, Expect, Fork, SessionKey, Write};

/// Of the year 9999, counted from 1970.
const LAST_SECOND: u64 = 253_402_300_799;

/// Takes what is due at `now`, and leaves it due then.
async fn due_at(suite: &Suite<'_>, now: SystemTime) -> Result<Vec<SessionKey>> {
    suite.store.claim_due(Claim::new(&suite.agent, now, now, usize::MAX)).await
}

async fn can_claim(suite: &Suite<'_>) -> bool {
    !due_at(suite, time(0)).await.is_err_and(|error| error.kind() == ErrorKind::Unsupported)
}

pub(super) async fn due_times(suite: &Suite<'_>) -> Verdict {
    if !can_claim(suite).await {
        return Ok(());
    }
    let (store, key, fork) = (suite.store, &suite.key("due"), suite.key("fork of due"));
    let times = [0, 10, 20, LAST_SECOND].map(time);
    let changes = times.into_iter().flat_map(|time| [Due::At(time), Due::NoLaterThan(time)]);
    for first in [Due::Keep, Due::At(time(10)), Due::NoLaterThan(time(20))] {
        for second in changes.clone().chain([Due::Keep, Due::Never]) {
            store.write(key, Write::new(Expect::Absent).due(first)).await?;
            let replace = Write::new(Expect::Any).log(Edit::Replace(entries("a")));
            let at = store.write(key, replace.due(second)).await?;
            let lost = store.write(key, Write::new(Expect::Absent).due(Due::At(time(0)))).await;
            refused("creating twice", lost, ErrorKind::Conflict)?;
            store.fork(Fork::new(key.clone(), at, fork.clone())).await?;
            let due = second.applied_to(first.applied_to(None));
            for now in times {
                let wanted = due.filter(|due| *due <= now).map(|_| key.clone());
                let what = format!("what is due at {now:?} after {first:?} and {second:?}");
                same(&what, due_at(suite, now).await?, Vec::from_iter(wanted))?;
            }
            suite.holds(key, at, "a", "").await?;
            store.delete(key).await?;
            store.delete(&fork).await?;
        }
    }
    same("what is due after its deletion", due_at(suite, time(LAST_SECOND)).await?, Vec::new())
}

/// Keys of the agent `agent`, in no order: its own, those of two owners, and a side record.
fn family(agent: &str) -> [SessionKey; 5] {
    let owned = |owner| format!("agentkit:owner:{}:{agent}:{owner}", agent.len());
    [
        SessionKey::new(owned("bo"), "é\0"),
        SessionKey::new(agent, "b"),
        SessionKey::new(format!("agentkit:inbox:{}", owned("al\0")), "a"),
        SessionKey::new(owned("al\0"), "a"),
        SessionKey::new(owned("bo"), "Z"),
    ]
}

pub(super) async fn claims(suite: &Suite<'_>) -> Verdict {
    if !can_claim(suite).await {
        return Ok(());
    }
    let (store, keys) = (suite.store, family(&suite.agent));
    let others = family(&format!("{}-other", suite.agent));
    for (second, key) in [1, 2, 3, 4, 5].into_iter().zip(&keys).rev().chain((1..).zip(&others)) {
        store.write(key, Write::new(Expect::Absent).due(Due::At(time(second)))).await?;
    }
    for (now, limit, except, wanted) in [
        (9, 0, &[][..], &[][..]),
        (9, 9, &["", "al\0", "bo"], &[]),
        (9, 1, &["", "bo"], &[2]),
        (9, 2, &[], &[0, 1]),
        (4, 9, &[], &[3]),
        (99, 9, &["al"], &[4]),
        (100, 9, &[], &[0, 1, 2, 3, 4]),
    ] {
        let mut claim = Claim::new(&suite.agent, time(now), time(100), limit);
        claim.except_owners = except.iter().map(ToString::to_string).collect();
        let mut taken = store.claim_due(claim.clone()).await?;
        taken.sort_by_key(|taken| keys.iter().position(|key| key == taken));
        same(&format!("{claim:?}"), taken, pick(&keys, wanted))?;
    }
    delete_all(suite, &[keys, others].concat()).await
}

pub(super) async fn racing_claims(suite: &Suite<'_>) -> Verdict {
    if !can_claim(suite).await {
        return Ok(());
    }
    let keys: Vec<_> = (0..5 * RACERS).map(|number| suite.key(&format!("{number:03}"))).collect();
    for key in &keys {
        suite.store.write(key, Write::new(Expect::Absent).due(Due::At(time(1)))).await?;
    }
    let claim = |limit| suite.store.claim_due(Claim::new(&suite.agent, time(1), time(2), limit));
    let mut taken = Vec::new();
    for outcome in join_all((0..RACERS).map(|_| claim(4))).await {
        taken.extend(outcome?);
    }
    taken.extend(claim(usize::MAX).await?);
    taken.sort();
    same("the records taken", &taken, &keys)?;
    delete_all(suite, &keys).await
}

pub(super) async fn searches(suite: &Suite<'_>) -> Verdict {
    let (store, agent) = (suite.store, &format!("{}-search", suite.agent));
    let all = Search::new(agent, usize::MAX);
    match store.find(all.clone()).await {
        Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(()),
        keys => same("a new agent's records", keys?, Vec::new())?,
    }
    let (keys, others) = (family(agent), family(&suite.agent));
    let [emptied, _, filled, original, fork] = &keys;
    for (key, journal) in keys.iter().zip(["x", "x", "", "x"]).chain(others.iter().zip(["x"; 5])) {
        suite.create(key, "a", journal).await?;
    }
    store.write(emptied, Write::new(Expect::Any).journal(Edit::Replace(Vec::new()))).await?;
    store.write(filled, append(Expect::Any, "", "x")).await?;
    let at = store.write(original, Write::new(Expect::Any)).await?;
    store.fork(Fork::new(original.clone(), at, fork.clone())).await?;

    // A day leaves room for a store whose clock is not this machine's.
    let (now, day) = (SystemTime::now(), Duration::from_secs(24 * 3600));
    let of = |owner: &str| Search { owner: Some(owner.to_owned()), ..all.clone() };
    for (search, wanted) in [
        (all.clone(), &[2, 3, 4, 0, 1][..]),
        (of("bo"), &[4, 0]),
        (of("al\0"), &[2, 3]),
        (of("al"), &[]),
        (of(""), &[1]),
        (Search { with_journal: true, ..all.clone() }, &[2, 3, 1]),
        (Search { with_journal: true, ..of("al\0") }, &[2, 3]),
        (Search { changed_before: Some(now + day), ..of("bo") }, &[4, 0]),
        (Search { changed_before: Some(now - day), ..all.clone() }, &[]),
        (Search { limit: 0, ..all.clone() }, &[]),
    ] {
        let wanted = pick(&keys, wanted);
        same(&format!("{search:?}"), &store.find(search.clone()).await?, &wanted)?;
        let mut next = Search { limit: search.limit.min(2), ..search };
        for page in wanted.chunks(2).chain([&[][..]]) {
            same(&format!("{next:?}"), store.find(next.clone()).await?.as_slice(), page)?;
            next.after = page.last().cloned();
        }
    }
    delete_all(suite, &[keys, others].concat()).await
}

async fn delete_all(suite: &Suite<'_>, keys: &[SessionKey]) -> Verdict {
    for key in keys {
        suite.store.delete(key).await?;
    }
    Ok(())
}

fn time(seconds: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(seconds)
}

fn pick(keys: &[SessionKey], indexes: &[usize]) -> Vec<SessionKey> {
    indexes.iter().filter_map(|index| keys.get(*index).cloned()).collect()
}
