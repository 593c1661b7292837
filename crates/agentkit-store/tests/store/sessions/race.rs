//! Eight processes on one session.

use std::collections::BTreeSet;

use agentkit_mock::Reply;
use futures::{StreamExt, future::join_all, stream::FuturesUnordered};

use super::{
    worker::{Worker, done},
    world::World,
};
use crate::database::Database;

const RACERS: usize = 8;
const TURNS_EACH: usize = 3;

on_both!(one_wins_and_the_losers_pay_nothing, the_history_is_the_turns_that_succeeded);

async fn one_wins_and_the_losers_pay_nothing(database: Database) {
    let mut world = World::new(database);
    world.setup.resumable = false;
    let setup = world.setup.clone();
    let start = async || Worker::start(&setup).turn("held").await;
    let mut racers: FuturesUnordered<_> = (0..RACERS).map(|_| start()).collect();
    for _ in 1..RACERS {
        assert_eq!(racers.next().await.unwrap()["kind"], "turn_in_progress");
    }
    // The refused attempts have not released the winner's claim.
    assert_eq!(start().await["kind"], "turn_in_progress");
    let answer = async { world.held().await.send(Reply::new().text("done held")).unwrap() };
    assert_eq!(tokio::join!(racers.next(), answer).0, Some(done("held")));
    assert_eq!(world.model.requests().len(), 1);
    assert_eq!(world.prompts().await, ["held"]);
}

async fn the_history_is_the_turns_that_succeeded(database: Database) {
    let world = World::new(database);
    let race = async |racer| {
        let (mut worker, mut won) = (Worker::start(&world.setup), Vec::new());
        for attempt in 0.. {
            let prompt = format!("buy {racer}-{attempt}");
            match worker.turn(&prompt).await {
                outcome if outcome == done(&prompt) => won.push(prompt),
                outcome => assert_eq!(outcome["kind"], "turn_in_progress", "{outcome}"),
            }
            if won.len() == TURNS_EACH {
                break;
            }
            tokio::time::sleep(std::time::Duration::from_millis(attempt % 40)).await;
        }
        won
    };
    let won = join_all((0..RACERS).map(race)).await.concat();

    let prompts = world.prompts().await;
    assert_eq!(
        (prompts.len(), BTreeSet::from_iter(&prompts)),
        (won.len(), BTreeSet::from_iter(&won))
    );
    let in_order =
        prompts.iter().flat_map(|prompt| ["a", "b", "c"].map(|item| format!("{prompt}/{item}")));
    assert_eq!(world.effects(), Vec::from_iter(in_order), "turns interleaved");
    let requests = world.model.requests();
    assert_eq!(requests.len(), prompts.len() * 3, "a loser called the model");
    assert!(requests.windows(2).all(|pair| pair[1].extends(&pair[0])), "a turn missed another");
}
