//! Processes killed at seeded random moments. `cargo xtask crash` runs many more.

use std::{collections::BTreeSet, env, str::FromStr, thread, time::Duration};

use agentkit_core::{Session, TurnRecord};
use nix::sys::signal::Signal;

use super::{
    worker::{Order, Worker, done},
    world::World,
};
use crate::database::Database;

const RUNS_PER_SESSION: u32 = 8;
/// About two turns' worth.
const MOST_EVENTS: u32 = 60;

on_both!(resumable_turns_survive_sigkill, plain_turns_commit_whole_or_not_at_all);

async fn resumable_turns_survive_sigkill(database: Database) {
    let runs = setting("AGENTKIT_CRASH_RUNS", 12);
    let tally = kill_again_and_again(database, true, runs).await;
    // Otherwise the kills missed what they are for.
    assert!(runs < 100 || (tally.left_pending > 0 && tally.in_a_side_effect > 0), "{tally:?}");
}

async fn plain_turns_commit_whole_or_not_at_all(database: Database) {
    let runs = setting("AGENTKIT_CRASH_RUNS", 12_u32).div_ceil(2);
    assert_eq!(kill_again_and_again(database, false, runs).await.left_pending, 0);
}

fn setting<T: FromStr>(name: &str, default: T) -> T {
    env::var(name).map_or(default, |text| text.parse().ok().expect(name))
}

#[derive(Debug, Default)]
struct Tally {
    kills: u32,
    left_pending: u32,
    in_a_side_effect: u32,
    acknowledged_turns: usize,
    committed_turns: usize,
}

/// A pause after some of a worker's reports. Counting those spreads the kills over a turn however
/// busy the machine is.
struct Moment {
    counts_side_effects_only: bool,
    reports: u32,
    pause: Duration,
}

impl Moment {
    fn choose(random: &mut fastrand::Rng) -> Self {
        let (counts_side_effects_only, reports, most_micros) = match random.u32(..8) {
            // While the store is opened, or an earlier turn is recovered.
            0 => (false, 0, 8000),
            // Between a side effect and the record of its result.
            1 | 2 => (true, random.u32(..6), 1000),
            _ => (false, random.u32(..MOST_EVENTS), 8000),
        };
        let pause = Duration::from_micros(random.u64(..most_micros));
        Self { counts_side_effects_only, reports, pause }
    }
}

async fn kill_again_and_again(database: Database, resumable: bool, runs: u32) -> Tally {
    let mut random = fastrand::Rng::with_seed(setting("AGENTKIT_CRASH_SEED", 1));
    let mut world = World::new(database);
    (world.setup.resumable, world.setup.lease) = (resumable, Duration::from_millis(150));
    let mut tally = Tally::default();

    for first in (0..runs).step_by(RUNS_PER_SESSION as usize) {
        world.setup.session = format!("from {first}");
        let (mut acknowledged, mut committed) = (Vec::new(), Vec::new());
        for run in first..runs.min(first + RUNS_PER_SESSION) {
            let moment = Moment::choose(&mut random);
            acknowledged.extend(run_and_kill(&world, &format!("buy {run}"), moment).await);

            let session = world.setup.session().await.unwrap();
            committed = check(&world, &session, &acknowledged, &committed).await;
            let pending = session.pending().await.unwrap();
            tally.kills += 1;
            tally.left_pending += u32::from(pending.is_some());
            tally.in_a_side_effect +=
                u32::from(pending.is_some_and(|turn| !turn.unknown_outcomes.is_empty()));
        }

        let session = world.setup.session().await.unwrap();
        if let Some(pending) = session.pending().await.unwrap() {
            let prompt = pending.messages.get(0).unwrap().text();
            assert_eq!(Worker::start(&world.setup).ask(Order::Resume(None)).await, done(&prompt));
            acknowledged.push(prompt);
        }
        tally.committed_turns += check(&world, &session, &acknowledged, &committed).await.len();
        tally.acknowledged_turns += acknowledged.len();
    }
    println!(
        "{tally:?}, {} side effects, {} requests",
        world.effects().len(),
        world.model.requests().len()
    );
    tally
}

/// Gives the prompts of the turns whose last `message_stop` the process reported.
async fn run_and_kill(world: &World, prefix: &str, moment: Moment) -> Vec<String> {
    let mut worker = Worker::start(&world.setup);
    worker.send(Order::Loop(prefix.into())).await;
    let (mut seen, mut acknowledged) = (0, Vec::new());
    while let Some(report) = worker.report().await {
        assert!(report.get("type").is_some(), "the worker stopped: {report}");
        if report["stop_reason"] == "end_turn" {
            let text = report["message"]["content"][1]["text"].as_str().unwrap();
            acknowledged.push(text.strip_prefix("done ").unwrap().to_owned());
        }
        if moment.counts_side_effects_only && report["type"] != "side_effect" {
            continue;
        }
        if seen == moment.reports {
            thread::sleep(moment.pause);
            worker.signal(Signal::SIGKILL);
        }
        seen += 1;
    }
    assert!(seen > moment.reports, "the worker died by itself");
    acknowledged
}

async fn check(
    world: &World,
    session: &Session,
    acknowledged: &[String],
    before: &[TurnRecord],
) -> Vec<TurnRecord> {
    world.model.assert_valid();
    let turns = session.turns().await.unwrap();
    assert!(turns.starts_with(before), "a committed turn changed");
    let prompts: Vec<_> = turns.iter().map(|turn| turn.input.text()).collect();
    assert_eq!(BTreeSet::from_iter(&prompts).len(), prompts.len(), "a turn is there twice");
    let kept: Vec<_> = prompts.iter().filter(|prompt| acknowledged.contains(prompt)).collect();
    assert_eq!(kept, Vec::from_iter(acknowledged), "an acknowledged turn is lost");

    let effects = world.effects();
    assert_eq!(BTreeSet::from_iter(&effects).len(), effects.len(), "a tool ran twice: {effects:?}");
    let history = session.history().await.unwrap();
    let shown = history.iter().filter(|message| message.is_public()).count();
    assert_eq!(shown, turns.len() * 6, "half a turn is visible");
    for ((turn, prompt), turn_id) in turns.iter().zip(&prompts).zip(1..) {
        assert_eq!((turn.turn_id, turn.ledger.len()), (turn_id, 3));
        assert_eq!(turn.output.last().unwrap().text(), format!("done {prompt}"));
        let results: Vec<_> =
            turn.output.iter().flat_map(|message| message.tool_results()).collect();
        assert_eq!((results.len(), &*results[0].text()), (4, "seen"));
        for (result, item) in results[1..].iter().zip(["a", "b", "c"]) {
            let item = format!("{prompt}/{item}");
            let is_true = match result.is_error {
                true => world.setup.resumable && result.text().contains("outcome is unknown"),
                false => result.text() == format!("charged {item}") && effects.contains(&item),
            };
            assert!(is_true, "{item}: {result:?}");
        }
    }

    if world.setup.resumable {
        let pending =
            session.pending().await.unwrap().map(|turn| turn.messages.get(0).unwrap().text());
        let known = |item: &String| {
            prompts.iter().chain(&pending).any(|prompt| item.starts_with(&format!("{prompt}/")))
        };
        let mut of_this_session = effects.iter().skip_while(|item| !known(item));
        assert!(of_this_session.all(known), "a turn that had a side effect is forgotten");
    } else {
        // An export has the side effects of a killed turn, as the next request will.
        let export = session.export().await.unwrap();
        let known = |item: &String| export.contains(&format!("\\\"{item}\\\""));
        let mut of_this_session = effects.iter().skip_while(|item| !known(item));
        assert!(of_this_session.all(known), "a side effect of a killed turn is forgotten");
    }
    turns
}
