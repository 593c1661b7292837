//! The fixture `0.2.0`: what has run, who may decide, what a hook has blocked, and the inbox's marks.

use std::sync::{Arc, Mutex};

use agentkit_core::{Decision, Mail, Resume};

use super::{Form, desk::Desk, desk::FORMS};
use crate::sessions::world::{PATIENCE, until};

/// A turn failed after it had charged for a pen, and the next one waits for its user's approval.
#[tokio::test]
async fn a_failed_turns_side_effect_is_told_whether_the_next_is_resumed_or_discarded() {
    for (form, is_resumed) in FORMS.into_iter().flat_map(|form| [(form, true), (form, false)]) {
        let desk = Desk::open(form).await;
        let session = desk.agent.resume_session("told").await.unwrap();
        let approval = session.pending().await.unwrap().unwrap().approval.unwrap();
        assert!(approval.user_may_decide);
        if is_resumed {
            let denial = Resume::new().decide(approval.id, Decision::Deny("No.".into()));
            session.resume_turn(denial).finish().await.unwrap();
        } else {
            session.discard_pending().await.unwrap();
        }
        let (_, sent) = desk.go_on("told", "Go on.").await;
        assert_eq!((sent.matches("charged pen").count(), desk.charges.take()), (1, vec![]));
    }
}

#[tokio::test]
async fn a_result_that_only_the_application_may_give_stays_so() {
    for form in FORMS {
        let desk = Desk::open(form).await;
        let session = desk.agent.resume_session("deferred").await.unwrap();
        let call = session.pending().await.unwrap().unwrap().deferred.remove(0);
        assert!(!call.user_may_answer);
        session
            .resume_turn(Resume::new().result(call.id, Ok("paid".into())))
            .finish()
            .await
            .unwrap();
        assert_eq!(desk.model.last().results(), ["paid"]);
    }
}

#[tokio::test]
async fn decisions_pinned_instructions_and_the_marks_of_hooks_hold() {
    for form in FORMS {
        let (session, sent) = Desk::open(form).await.go_on("guarded", "Go on.").await;
        assert!(sent.contains("Old rules.") && !sent.contains("Blocked."), "{sent}");
        let turn = session.turns().await.unwrap().remove(0);
        let decided = &turn.decisions[0];
        assert_eq!((&decided.decision, decided.by.as_deref()), (&Decision::Allow, Some("kim")));
        let added = &turn.output[0];
        assert!(added.text() == "For all to see." && added.is_public() && !added.is_prompt());
    }
}

/// Only steering joins a turn that has typed output.
#[tokio::test]
async fn a_steered_message_joins_its_parked_turn() {
    let desk = Desk::open(Form::Sqlite).await;
    desk.agent.worker().start().await.unwrap();
    let session = desk.agent.resume_session("steered").await.unwrap();
    assert_eq!(session.answer("job", PATIENCE).await.unwrap().text, "{}");
    assert_eq!(session.turns().await.unwrap()[0].keys.len(), 2);
    desk.agent.drain(PATIENCE).await;
}

#[tokio::test]
async fn a_callback_goes_on_after_the_turn_that_it_last_heard_of() {
    let (desk, heard) = (Desk::open(Form::Sqlite).await, Arc::new(Mutex::new(Vec::new())));
    let listener = heard.clone();
    let worker = desk.agent.worker().on_end(move |session, turn| {
        listener.lock().unwrap().extend((session.id() == "heard").then(|| turn.keys.join("+")));
        async { Ok(()) }
    });
    worker.start().await.unwrap();
    let session = desk.agent.resume_session("heard").await.unwrap();
    for key in ["first", "second"] {
        session.send(Mail::new(key, "Hello.")).await.unwrap();
    }
    until(async || !heard.lock().unwrap().is_empty()).await;
    desk.agent.drain(PATIENCE).await;
    assert_eq!(*heard.lock().unwrap(), ["second"]);
}
