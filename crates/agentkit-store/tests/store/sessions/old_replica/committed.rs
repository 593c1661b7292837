//! The release reads every committed turn, and goes on after it.

use agentkit_core::{
    ErrorKind, OutputSchema, Query, QueryOptions, Session, StopReason, TokenTruncator, TurnRecord,
    Value, json,
};
use agentkit_mock::{Fault, Mock, Reply, Stop};

use super::{old, stored, turn};
use crate::sessions::{
    seams::scene::{self, Scene},
    worker::{Setup, Worker, done},
    world::World,
};

with_old_replica!(a_session_with_every_feature_opens_and_goes_on, side_records_stay_out_of_its_way);

async fn a_session_with_every_feature_opens_and_goes_on(mut world: World) {
    use_every_seam(&world).await;
    check_both_go_on(&world, "after the seams").await;
    be_refused(&world).await;
    check_both_go_on(&world, "after a refusal").await;
    keep_a_refused_request(&world).await;
    check_both_go_on(&world, "after a refused request").await;
    learn_a_limit(&world).await;
    check_both_go_on(&world, "after a limit").await;
    cancel_a_detached_turn(&mut world).await;
    check_both_go_on(&world, "after a cancellation").await;
    world.setup.session().await.unwrap().rewind(2).await.unwrap();
    check_both_go_on(&world, "after a rewind").await;
}

/// Both versions read the same turns, and each takes a turn with tools after the other.
async fn check_both_go_on(world: &World, label: &str) {
    let session = world.setup.session().await.unwrap();
    let history = old(&world.setup, json!({"do": "history"})).await;
    assert_eq!(history, json!({"ok": session.history().await.unwrap()}), "{label}");
    let mut turns = old(&world.setup, json!({"do": "turns"})).await;
    let turns: Vec<TurnRecord> = serde_json::from_value(turns["ok"].take()).unwrap();
    // The release sees a rewind only as an edited history.
    let mut ours = session.turns().await.unwrap();
    ours.iter_mut().for_each(|turn| turn.rewound = false);
    assert_eq!(turns, ours, "{label}");

    let (there, here) = (format!("buy there {label}"), format!("buy here {label}"));
    assert_eq!(old(&world.setup, turn(&there)).await, done(&there));
    assert_eq!(Worker::start(&world.setup).turn(&here).await, done(&here));
    assert_eq!(world.prompts().await[turns.len()..], [there, here]);
}

async fn use_every_seam(world: &World) {
    let (model, folder) = (scene::model(), world.database.folder.path());
    let scene = Scene::new(&world.setup.store, &model, folder, &world.setup.session, true);
    scene.play(&scene.open().await).await;
    model.assert_valid();
    let written = scene.evidence.written();
    for kind in ["input", "prompt", "approval_request", "tool_deferred", "reported", "turn"] {
        assert!(written.iter().any(|entry| entry.kind == kind), "no `{kind}` was written");
    }
}

/// The world's session, on a model that gives these replies.
async fn session_on(world: &World, replies: impl IntoIterator<Item = Reply>) -> (Session, Mock) {
    let model = Mock::script(replies);
    (Setup { model: model.url(), ..world.setup.clone() }.session().await.unwrap(), model)
}

async fn last_message(session: &Session) -> Value {
    json!(session.history().await.unwrap().last())
}

async fn be_refused(world: &World) {
    let refusal = Reply::new().text("I will").stop(Stop::Refusal);
    let (session, _model) = session_on(world, [refusal]).await;
    assert_eq!(session.stream("bad").finish().await.unwrap().stop_reason, StopReason::REFUSAL);
    assert_eq!(last_message(&session).await["native"]["format"], "agentkit.refusal");
}

/// Keeping such a turn stores an empty reply that carries the mark.
async fn keep_a_refused_request(world: &World) {
    let (session, _model) = session_on(world, [Reply::new().stop(Stop::Refusal)]).await;
    let schema = OutputSchema::new(json!({"type": "object", "properties": {}})).unwrap();
    let error = session.stream("worse").output_json(&schema).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused);
    assert!(stored(world).await.journal.iter().any(|entry| entry.kind() == "refusal"));
    assert!(old(&world.setup, json!({"do": "pending"})).await["ok"].is_array());
    session.keep_pending().await.unwrap();
    assert_eq!(last_message(&session).await["native"]["format"], "agentkit.refusal");
}

async fn learn_a_limit(world: &World) {
    let replies = [Reply::error(Fault::TooLarge), Reply::new().text("It fits.")];
    let (session, _model) = session_on(world, replies).await;
    let options = QueryOptions::new().context_truncator(TokenTruncator::new());
    session.stream(Query::new("long").options(options)).finish().await.unwrap();
    assert!(stored(world).await.log.iter().any(|entry| entry.kind() == "limits"));
}

async fn cancel_a_detached_turn(world: &mut World) {
    let session = world.setup.session().await.unwrap();
    session.stream("held").detach().await.unwrap();
    let _unanswered = world.held().await;
    assert_eq!(old(&world.setup, turn("other")).await["kind"], "turn_in_progress");
    session.cancel_turn().await.unwrap();
    assert_eq!(session.turns().await.unwrap().last().unwrap().stop_reason, StopReason::CANCELLED);
}

/// The release lists no side record, and leaves them behind when it deletes their session.
async fn side_records_stay_out_of_its_way(mut world: World) {
    let session = world.setup.session().await.unwrap();
    session.set_metadata("title", "Mine").await.unwrap();
    cancel_a_detached_turn(&mut world).await;
    assert_eq!(old(&world.setup, json!({"do": "list"})).await, json!({"ok": ["session"]}));
    assert_eq!(old(&world.setup, turn("there")).await, done("there"));
    assert_eq!(session.metadata().await.unwrap()["title"], "Mine");
    let import = json!({"do": "import", "export": session.export().await.unwrap()});
    assert_eq!(old(&world.setup, import).await, json!({"ok": session.history().await.unwrap()}));

    assert_eq!(old(&world.setup, json!({"do": "delete"})).await, json!({"ok": null}));
    assert_eq!(old(&world.setup, turn("anew")).await, done("anew"));
    let namesake = world.setup.session().await.unwrap();
    assert!(namesake.metadata().await.unwrap().is_empty());
    assert!(namesake.follow(None).await.unwrap().is_none());
}
