//! The fixture `schema-2`: what the inbox and a worker store, all for the owner `acme`.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use agentkit_core::{
    Agent, Decision, ErrorKind, Mail, Resume, SessionManager, SessionStore, TurnStatus, json,
    store::Search,
};
use agentkit_mock::Mock;

use super::{Charges, Form, claude, fixture_text, model_server, restore, texts};
use crate::{database::Database, sessions::world::PATIENCE, sessions::world::until};

in_each_form!(each_turn_keeps_its_state_and_cause);
on_both!(a_worker_goes_on_where_the_last_one_stopped);

fn agent(store: &Arc<dyn SessionStore>, model: &Mock, charges: &Charges) -> Agent {
    let agent = Agent::builder().id("agent").provider(claude(model)).tool(charges.tool());
    let agent = agent.approver(|_| async { Decision::Suspend });
    agent.session_manager(SessionManager::new(store.clone())).build().unwrap()
}

async fn each_turn_keeps_its_state_and_cause(form: Form) {
    let (_database, store) = restore(form, "schema-2/sessions").await;
    let acme = agent(&store, &model_server(), &Charges::default()).for_owner("acme");
    if form == Form::Export {
        for export in fixture_text("schema-2/exports.jsonl").lines() {
            let session = acme.import_session(export, None).await.unwrap();
            assert_eq!(session.export().await.unwrap(), export);
        }
    }
    let unfinished = acme.unfinished_turns(None, 9).await.unwrap();
    let states = unfinished.iter().map(|(session, turn)| {
        let error = turn.error.as_ref().map(|error| (error.kind(), error.request_id().unwrap()));
        (session.id(), turn.status, turn.since.is_some(), turn.attempts, error)
    });
    let expected = [
        ("failed", TurnStatus::Failed, true, 2, Some((ErrorKind::Auth, "req_2"))),
        ("parked", TurnStatus::Interrupted, true, 0, None),
        ("suspended", TurnStatus::Suspended, true, 0, None),
    ];
    assert_eq!(states.collect::<Vec<_>>(), expected);

    let session = acme.resume_session("rewound").await.unwrap();
    assert_eq!(texts(&session.history().await.unwrap()), ["first", "Done."]);
    let turns = session.turns().await.unwrap();
    let turns: Vec<_> = turns.iter().map(|turn| (turn.keys.join("+"), turn.rewound)).collect();
    assert_eq!(turns, [("first".into(), false), ("second".into(), true)]);
    let kept = acme.resume_session("kept").await.unwrap().turns().await.unwrap();
    assert_eq!(kept[0].error().unwrap().request_id(), Some("req_2"));
}

async fn a_worker_goes_on_where_the_last_one_stopped(kind: Database) {
    let form = if kind.is_sqlite() { Form::Sqlite } else { Form::Postgres };
    let (_database, store) = restore(form, "schema-2/sessions").await;
    let (model, charges) = (model_server(), Charges::default());
    let agent = agent(&store, &model, &charges);
    let session = async |id| agent.for_owner("acme").resume_session(id).await.unwrap();

    // The header of its second run has only the first of these messages.
    let suspended = session("suspended").await;
    let follower = suspended.follow(None).await.unwrap().unwrap();
    assert_eq!((follower.prompt().len(), follower.is_running()), (2, false));

    let inbox = session("inbox").await;
    for key in ["answered", "withdrawn"] {
        inbox.send(Mail::new(key, "A repeat.")).await.unwrap();
    }
    let unread = inbox.unread().await.unwrap();
    assert_eq!(unread.iter().map(|mail| &mail.key).collect::<Vec<_>>(), ["unread", "timer"]);
    // A deleter was killed after it had marked this one.
    session("closing").await.send(Mail::new("late", "Still there?")).await.unwrap();

    let heard = Arc::new(Mutex::new(BTreeSet::new()));
    let listener = heard.clone();
    let worker = agent.worker().on_end(move |session, turn| {
        listener.lock().unwrap().insert(format!("{} {}", session.id(), turn.keys.join("+")));
        async { Ok(()) }
    });
    worker.start().await.unwrap();
    let approval = suspended.pending().await.unwrap().unwrap().approval.unwrap();
    let resume = Resume::new().decide(approval.id, Decision::Allow).wait_for_lease(PATIENCE);
    suspended.resume_turn(resume).finish().await.unwrap();
    until(async || heard.lock().unwrap().len() >= 4).await;
    agent.drain(PATIENCE).await;
    let expected = ["closing late", "inbox unread", "parked park", "suspended buy"];
    assert_eq!(json!(*heard.lock().unwrap()), json!(expected));
    assert_eq!(charges.take(), ["ink"]);
    assert_eq!(inbox.answer("unread", Duration::ZERO).await.unwrap().text, "Done.");
    let mut with_journal = Search::new("agent", 9);
    with_journal.with_journal = true;
    let unfinished = store.find(with_journal).await.unwrap();
    assert_eq!(unfinished.iter().map(|key| &key.session_id).collect::<Vec<_>>(), ["failed"]);
    model.assert_valid();
}
