//! Unfinished turns of the fixture `17ff80d`. Each suspended one is there twice: as a resumable
//! turn journalled it, and as any other did.

use agentkit_core::{Decision, PendingTurn, Resume};

use super::{Form, shop::Shop, texts};

in_each_form!(
    a_deferred_call_after_a_queued_message_takes_its_result,
    an_approval_runs_the_input_that_a_hook_changed,
    a_sub_agent_goes_on_after_its_finished_call,
    a_sub_agent_goes_on_after_its_second_suspension,
    a_sub_agent_of_a_sub_agent_goes_on,
    a_sub_agents_deferred_call_takes_its_result,
    a_killed_turn_repeats_no_call_that_had_started,
    the_steps_under_a_provisional_lease_are_not_resumed,
);

/// What finishing a turn does.
struct Expected<'a> {
    charges: &'a [&'a str],
    /// The tool results in each request, the innermost agent's first.
    results: &'a [&'a [&'a str]],
    /// The model calls of the whole turn, before and after the suspension.
    calls: u64,
}

async fn finish(form: Form, id: &str, answer: impl Fn(PendingTurn) -> Resume, then: Expected<'_>) {
    let shop = Shop::open(form).await;
    for (resumable, id) in [(false, id), (true, &format!("{id}-resumable"))] {
        let session = shop.agent(resumable).resume_session(id).await.unwrap();
        assert_eq!(texts(&session.history().await.unwrap()), ["Hello.", "re: Hello."]);
        let pending = session.pending().await.unwrap().unwrap();
        assert_eq!((pending.turn_id, pending.unknown_outcomes.len()), (2, 0), "{id}");

        let before = shop.model.requests().len();
        let turn = session.resume_turn(answer(pending)).finish().await.unwrap();
        assert_eq!((turn.turn_id, turn.text.as_str()), (2, "Done."), "{id}");
        assert_eq!(turn.usage.input_tokens, Some(100 * then.calls), "{id}");
        assert_eq!(shop.charges.take(), then.charges, "{id}");
        let sent: Vec<_> = shop.model.requests()[before..].iter().map(|r| r.results()).collect();
        assert_eq!(sent, then.results, "{id}");

        assert!(session.pending().await.unwrap().is_none(), "{id}");
        shop.next_request(&session).await;
    }
}

/// Approves the one question, which must be about `item` and from the sub-agents of `path`.
fn allow(item: &str, path: &[&str]) -> impl Fn(PendingTurn) -> Resume {
    move |turn| {
        let question = turn.approval.unwrap();
        assert_eq!(question.tool_use.input().unwrap()["item"], item);
        assert!(question.agent_path.iter().skip(1).eq(path), "{question:?}");
        Resume::new().decide(question.id, Decision::Allow)
    }
}

fn locate(turn: PendingTurn) -> Resume {
    let [call] = &turn.deferred[..] else { panic!("{turn:?}") };
    assert_eq!(call.tool_use.name, "locate");
    Resume::new().result(&call.id, Ok("Oslo".into()))
}

async fn a_deferred_call_after_a_queued_message_takes_its_result(form: Form) {
    let answer = |turn: PendingTurn| {
        let said = ["Are you there?", "re: Are you there?", "Deliver it here."];
        assert_eq!(texts(&turn.messages), said);
        locate(turn)
    };
    let then = Expected { charges: &[], results: &[&["charged pen", "Oslo"]], calls: 3 };
    finish(form, "deferred", answer, then).await;
}

async fn an_approval_runs_the_input_that_a_hook_changed(form: Form) {
    let result = "charged oak table\n[The approver changed the input to {\"item\":\"oak table\"}]";
    let then = Expected { charges: &["oak table"], results: &[&[result]], calls: 2 };
    finish(form, "changed", allow("oak table", &[]), then).await;
}

async fn a_sub_agent_goes_on_after_its_finished_call(form: Form) {
    let results: &[&[&str]] = &[&["charged stool", "charged oak chair"], &["charged fee", "Done."]];
    let then = Expected { charges: &["oak chair"], results, calls: 4 };
    finish(form, "child", allow("oak chair", &["buyer"]), then).await;
}

async fn a_sub_agent_goes_on_after_its_second_suspension(form: Form) {
    let results: &[&[&str]] =
        &[&["charged oak bed", "charged rug", "charged oak shelf"], &["Done."]];
    let then = Expected { charges: &["oak shelf"], results, calls: 5 };
    finish(form, "child-twice", allow("oak shelf", &["buyer"]), then).await;
}

async fn a_sub_agent_of_a_sub_agent_goes_on(form: Form) {
    let results: &[&[&str]] =
        &[&["charged stool", "charged oak chair"], &["charged fee", "Done."], &["Done."]];
    let then = Expected { charges: &["oak chair"], results, calls: 6 };
    finish(form, "grandchild", allow("oak chair", &["manager", "buyer"]), then).await;
}

async fn a_sub_agents_deferred_call_takes_its_result(form: Form) {
    let then =
        Expected { charges: &[], results: &[&["charged pen", "Oslo"], &["Done."]], calls: 4 };
    finish(form, "child-deferred", locate, then).await;
}

/// The turn was detached, and got SIGKILL in the second of its three calls.
async fn a_killed_turn_repeats_no_call_that_had_started(form: Form) {
    let shop = Shop::open(form).await;
    let session = shop.agent(true).resume_session("killed").await.unwrap();
    let pending = session.pending().await.unwrap().unwrap();
    let [unknown] = &pending.unknown_outcomes[..] else { panic!("{pending:?}") };
    assert_eq!(unknown.input().unwrap()["item"], "lamp");

    // This run writes to the record with the dead one's events, and a request that it never read.
    let mut follower = session.resume_turn(Resume::new()).detach().await.unwrap().follow().unwrap();
    while follower.next().await.transpose().unwrap().is_some() {}
    assert_eq!(shop.charges.take(), ["shade"]);
    let results = shop.model.last().results();
    assert_eq!([&results[0], &results[2]], ["charged bulb", "charged shade"]);
    assert!(results[1].contains("outcome is unknown"), "{results:?}");
    assert_eq!(session.turns().await.unwrap().len(), 2);
    shop.model.assert_valid();
}

/// The turn was not resumable. It was approved, and got SIGKILL in its next call.
async fn the_steps_under_a_provisional_lease_are_not_resumed(form: Form) {
    let shop = Shop::open(form).await;
    let session = shop.session("provisional").await;
    assert!(session.pending().await.unwrap().is_none());
    assert_eq!(texts(&session.history().await.unwrap()), ["Hello.", "re: Hello."]);
    shop.next_request(&session).await;
    assert_eq!((session.turns().await.unwrap()[1].turn_id, shop.charges.take().len()), (2, 0));
}
