//! Processes killed just before and just after a write of the scene's turn. The ordinary suite takes
//! the first write of each kind. `cargo xtask crash` takes every write, and kills again in recovery.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    os::unix::process::ExitStatusExt,
    process,
};

use agentkit_core::{Session, TurnRecord, json};
use futures::{StreamExt, stream};
use nix::sys::signal::Signal;
use tokio::{process::Command, time::timeout};

use super::{
    evidence::{Fact, SeenEntry, stamps_in},
    scene::{self, PROMPT, Scene},
    witness::{KillPoint, Side},
};
use crate::{
    database::Database,
    sessions::world::{PATIENCE, until},
};

const ORDER: &str = "AGENTKIT_TEST_SCENE";
/// Most of a run is spent waiting for a dead process's lease.
const RUNS_AT_ONCE: usize = 4;

/// The kinds of write that both sorts of turn make.
const SHARED_KINDS: [&str; 7] = [
    "hook's input",
    "hook's prompt",
    "approval_request version 2",
    "tool_deferred",
    "supplied result",
    "child's suspension",
    "child's restart",
];

on_both!(a_resumable_turn_survives_a_kill_at_a_write, a_plain_turn_survives_or_is_void);

async fn a_resumable_turn_survives_a_kill_at_a_write(database: Database) {
    kill_at_writes(&database, true, &["steered input", "queued input"]).await;
}

async fn a_plain_turn_survives_or_is_void(database: Database) {
    let kinds = ["steered input", "provisional by a decision", "provisional by a result"];
    kill_at_writes(&database, false, &kinds).await;
}

/// Also where every process that is to be killed begins.
#[tokio::test]
async fn the_turn_is_whole_when_nothing_kills_it() {
    if let Ok(order) = env::var(ORDER) {
        let (scene, is_first): (Scene, bool) = serde_json::from_str(&order).unwrap();
        let session = scene.open().await;
        if is_first {
            scene.play(&session).await
        } else {
            scene.finish(&session).await
        }
        process::exit(0);
    }
    let (database, model) = (Database::sqlite(), scene::model());
    let scene = Scene::new(&database.url, &model, database.folder.path(), "whole", true);
    assert!(!is_killed(&scene, None, true).await);
    assert!(recover_and_check(&scene, 0).await);
    model.assert_valid();
}

async fn kill_at_writes(database: &Database, resumable: bool, own_kinds: &[&str]) {
    let model = scene::model();
    let new_scene =
        |name: &str| Scene::new(&database.url, &model, database.folder.path(), name, resumable);
    let rehearsal = new_scene("rehearsal");
    rehearsal.play(&rehearsal.open().await).await;
    let writes = kinds_of_writes(&rehearsal.evidence.facts());
    let required: Vec<_> = SHARED_KINDS.iter().chain(own_kinds).collect();

    let seed = env::var("AGENTKIT_CRASH_SEED").ok().map(|seed| seed.parse().unwrap());
    let mut random = seed.map(fastrand::Rng::with_seed);
    let first_of = |kind| writes.iter().position(|kinds| kinds.contains(kind)).expect(kind);
    let chosen: BTreeSet<usize> = match random {
        Some(_) => (0..writes.len()).collect(),
        None => {
            // Before this write the child has had a side effect that its stored steps do not show.
            let after_restart = first_of("child's restart") + 1;
            required.iter().map(|kind| first_of(**kind)).chain([after_restart]).collect()
        }
    };
    let mut plans = Vec::new();
    for (write, side) in chosen.into_iter().flat_map(|at| [(at, Side::Before), (at, Side::After)]) {
        let first = KillPoint { write, side };
        plans.push((first, None));
        plans.extend(random.as_mut().map(|random| {
            let side = if random.bool() { Side::Before } else { Side::After };
            (first, Some(KillPoint { write: random.usize(..4), side }))
        }));
    }

    let runs = plans.into_iter().map(|(first, second)| {
        run(new_scene(&format!("{first:?} {second:?}").replace([':', '{', '}'], "")), first, second)
    });
    let runs: Vec<Run> = stream::iter(runs).buffer_unordered(RUNS_AT_ONCE).collect().await;
    model.assert_valid();

    let mut hits: BTreeMap<(&str, Side), usize> = BTreeMap::new();
    for run in &runs {
        run.kinds.iter().for_each(|kind| *hits.entry((kind, run.side)).or_default() += 1);
    }
    let kills: usize = runs.iter().map(|run| run.kills).sum();
    let committed = runs.iter().filter(|run| run.is_committed).count();
    println!("{} writes, {} turns, {kills} kills, {committed} committed", writes.len(), runs.len());
    for kind in required {
        let count = |side| hits.get(&(*kind, side)).copied().unwrap_or(0);
        let (before, after) = (count(Side::Before), count(Side::After));
        println!("  {kind}: killed {before} times before it and {after} times after it");
        assert!(before > 0 && after > 0, "the kills missed a {kind}");
    }
    assert!(committed > 0 && (resumable || committed < runs.len()));
}

struct Run {
    /// The kinds of the write at which the first process died, by its own notes.
    kinds: BTreeSet<&'static str>,
    side: Side,
    kills: usize,
    is_committed: bool,
}

async fn run(scene: Scene, first: KillPoint, second: Option<KillPoint>) -> Run {
    assert!(is_killed(&scene, Some(first), true).await, "{first:?} was never reached");
    let facts = scene.evidence.facts();
    let side = match facts.last() {
        Some(Fact::Writing(_)) => Side::Before,
        Some(Fact::Written(_)) => Side::After,
        other => panic!("the process did not die at a write, but after {other:?}"),
    };
    let kinds = kinds_of_writes(&facts).pop().unwrap();
    let kills = 1 + usize::from(second.is_some() && is_killed(&scene, second, false).await);
    Run { kinds, side, kills, is_committed: recover_and_check(&scene, kills).await }
}

/// Runs the scene in a new process, and tells whether SIGKILL ended that.
async fn is_killed(scene: &Scene, kill: Option<KillPoint>, is_first: bool) -> bool {
    let order = json!([Scene { kill, ..scene.clone() }, is_first]);
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args(["--exact", "sessions::every_write::crash::the_turn_is_whole_when_nothing_kills_it"]);
    command.env(ORDER, order.to_string()).kill_on_drop(true);
    let output = timeout(PATIENCE, command.output()).await.unwrap().unwrap();
    let is_killed = output.status.signal() == Some(Signal::SIGKILL as i32);
    assert!(is_killed || output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    is_killed
}

/// Names what each write that was begun holds.
fn kinds_of_writes(facts: &[Fact]) -> Vec<BTreeSet<&'static str>> {
    let (mut writes, mut suspended_child) = (Vec::new(), None);
    for fact in facts {
        let Fact::Writing(entries) = fact else { continue };
        let has = |kind: &str| entries.iter().any(|entry| entry.kind == kind);
        let kinds = entries.iter().filter_map(|SeenEntry { kind, version, data }| {
            let says = |text| data.to_string().contains(text);
            Some(match kind.as_str() {
                "input" if says("<<note") => "hook's input",
                "input" if says("<<steered") => "steered input",
                "input" if says("<<queued") => "queued input",
                "prompt" => "hook's prompt",
                "approval_request" if *version == 2 => "approval_request version 2",
                "tool_deferred" if data["wait"]["child"].is_null() => "tool_deferred",
                "tool_deferred" => {
                    suspended_child = Some(data["call"].clone());
                    "child's suspension"
                }
                "tool_start" if suspended_child.take_if(|call| *call == data["call"]).is_some() => {
                    "child's restart"
                }
                "tool_result" if says("supplied") => "supplied result",
                "lease" if data["provisional"] != true => return None,
                "lease" if has("approval_decision") => "provisional by a decision",
                "lease" if has("tool_result") => "provisional by a result",
                _ => return None,
            })
        });
        writes.push(kinds.collect());
    }
    writes
}

/// Finishes what is pending, checks the outcome, and takes one more turn. Returns whether the
/// scene's turn was committed.
async fn recover_and_check(scene: &Scene, kills: usize) -> bool {
    let (name, must_survive) = (&scene.session, must_survive(scene));
    let session = scene.open().await;
    scene.finish(&session).await;
    let turns = session.turns().await.unwrap();
    assert!(turns.len() <= 1, "{name}: the turn is there twice");
    assert!(turns.len() == 1 || !must_survive, "{name}: the turn is lost");

    let mut charged = BTreeMap::new();
    for fact in scene.evidence.facts() {
        let Fact::Charged(input) = fact else { continue };
        let earlier = charged.insert(input["item"].as_str().unwrap().to_owned(), input);
        assert_eq!(earlier, None, "{name}: a side effect ran twice");
    }
    assert!(!charged.contains_key("rejected"), "{name}: a call of a rejected reply ran");
    let written = scene.evidence.written();
    let questions: Vec<_> = written.iter().filter(|each| each.kind == "approval_request").collect();
    assert!(questions.len() <= 1, "{name}: a stored question was asked again");
    if let Some(input) = charged.get("changed") {
        let shown = stamps_in(&questions[0].data.to_string());
        assert_eq!(
            stamps_in(&input.to_string()),
            shown,
            "{name}: another input ran than was shown"
        );
    }
    if let Some(turn) = turns.first() {
        check_messages(scene, turn);
        check_results(scene, turn, &charged.into_keys().collect(), kills);
    }
    take_another_turn(&session).await;
    !turns.is_empty()
}

/// A resumable turn must survive once it is stored. Any other must while it is suspended, and once
/// it is committed.
fn must_survive(scene: &Scene) -> bool {
    let has = |kind: &str| scene.evidence.written().iter().any(|entry| entry.kind == kind);
    let mut done = scene.evidence.facts();
    done.retain(|fact| !matches!(fact, Fact::Writing(_)));
    let is_suspended = match done.last() {
        Some(Fact::Suspended) => true,
        Some(Fact::Written(entries)) => {
            let mut kinds = entries.iter().map(|entry| entry.kind.as_str());
            let last_step = kinds.rfind(|kind| !["spend", "lease"].contains(kind));
            matches!(last_step, Some("approval_request" | "tool_deferred"))
        }
        _ => false,
    };
    has("turn") || if scene.resumable { has("turn_start") } else { is_suspended }
}

/// What a hook or the client made is in the turn once, in the form that was first stored or seen.
fn check_messages(scene: &Scene, turn: &TurnRecord) {
    let (name, kept) = (&scene.session, stamps_in(&json!(turn.output).to_string()));
    assert_eq!(
        (turn.input.text(), turn.output.last().unwrap().text()),
        (PROMPT.into(), "done".into())
    );
    for label in ["<<note", "<<feedback", "<<steered", "<<queued"] {
        let count = kept.iter().filter(|stamp| stamp.starts_with(label)).count();
        assert_eq!(count, 1, "{name}: {label} in {kept:?}");
    }
    let mut promised = Vec::new();
    for entry in scene.evidence.written() {
        if ["input", "prompt", "tool_result"].contains(&entry.kind.as_str()) {
            promised.extend(stamps_in(&entry.data.to_string()));
        }
    }
    for fact in scene.evidence.facts() {
        if let Fact::InputEvent(text) = fact {
            promised.push(text);
        }
    }
    for stamp in promised {
        assert_eq!(kept.iter().filter(|each| **each == stamp).count(), 1, "{name}: {stamp}");
    }
}

/// Each result tells the truth, and has passed `after_tool` once.
fn check_results(scene: &Scene, turn: &TurnRecord, charged: &BTreeSet<String>, kills: usize) {
    let name = &scene.session;
    let results: Vec<_> = turn.output.iter().flat_map(|message| message.tool_results()).collect();
    let expected: [(&str, &[&str]); 6] = [
        ("charged", &["changed"]),
        ("supplied", &[]),
        ("supplied", &[]),
        ("done", &["child/first", "child/asked", "child/last"]),
        ("charged", &["plain"]),
        ("supplied", &[]),
    ];
    assert_eq!(results.len(), 1 + expected.len(), "{name}: {results:?}");
    assert!(results[0].text().contains("sent back"), "{name}: {results:?}");
    for (result, (start, items)) in results[1..].iter().zip(expected) {
        let text = result.text();
        let is_true = match result.is_error {
            true => scene.resumable && text.contains("outcome is unknown"),
            false => text.starts_with(start) && items.iter().all(|item| charged.contains(*item)),
        };
        assert!(is_true && text.matches("<<checked").count() == 1, "{name}: {result:?}");
    }
    let unknown = results[1..].iter().filter(|result| result.is_error).count();
    assert!(unknown <= kills, "{name}: {unknown} outcomes are unknown after {kills} kills");
}

async fn take_another_turn(session: &Session) {
    until(async || match session.stream("hello").finish().await {
        Err(error) if error.kind() == agentkit_core::ErrorKind::TurnInProgress => false,
        turn => turn.unwrap().text == "done hello",
    })
    .await;
}
