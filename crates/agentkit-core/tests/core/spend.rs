//! Each model call is reported once and kept, however often its turn stops and goes on.

use std::sync::{Arc, Mutex};

use agentkit_core::telemetry::*;

use crate::support::*;

/// The recipe of docs/tracing.md.
#[derive(Default)]
struct Billing(Mutex<Vec<u64>>);

impl Telemetry for Billing {
    fn on_turn_complete(&self, report: &TurnReport) {
        let tokens = report.ledger.iter().filter_map(|call| call.usage.total_tokens).sum();
        assert_eq!(report.usage.total_tokens.unwrap_or(0), tokens);
        self.0.lock().unwrap().push(tokens);
    }
}

fn billed(reply: Say) -> Say {
    reply.usage(Usage::new(900, 100))
}

fn cut() -> Error {
    Error::new(ErrorKind::Transport, "cut")
}

#[tokio::test]
async fn three_approvals_bill_four_calls_once() {
    for resumable in [false, true] {
        let provider =
            script([call("pay"), call("pay"), call("pay"), Say::text("done")].map(billed));
        let billing = Arc::new(Billing::default());
        let agent =
            builder(&provider).tool(Counter::default().tool("pay")).telemetry(billing.clone());
        let agent = agent.session_manager(SessionManager::default().resumable(resumable));
        let session =
            agent.approver(|_| async { Decision::Suspend }).build().unwrap().default_session();
        let mut turn = session.stream("go").finish().await.unwrap();
        // Asking the same question again bills nothing.
        session.resume_turn(Resume::new()).finish().await.unwrap();
        while let Some(approval) = turn.approval {
            turn = session
                .resume_turn(Resume::new().decide(approval.id, Decision::Allow))
                .finish()
                .await
                .unwrap();
        }
        assert_eq!(*billing.0.lock().unwrap(), [1000, 0, 1000, 1000, 1000]);
        assert_eq!(turn.usage.total_tokens, Some(4000));
        assert_eq!(session.turns().await.unwrap()[0].ledger.len(), 4);
    }
}

#[tokio::test]
async fn a_resumed_turn_keeps_the_rows_of_broken_and_dropped_attempts() {
    let provider = script(
        [Say::text("a").then_fail(cut()), Say::text("b").then_stall(), Say::text("c")].map(billed),
    );
    let billing = Arc::new(Billing::default());
    let agent = builder(&provider).session_manager(SessionManager::default().resumable(true));
    let session = agent.telemetry(billing.clone()).build().unwrap().default_session();
    session.stream("go").finish().await.unwrap_err();
    until(&mut session.resume_turn(Resume::new()), "text_delta").await;
    assert_eq!(session.pending().await.unwrap().unwrap().usage.total_tokens, Some(2000));
    let turn = session.resume_turn(Resume::new()).finish().await.unwrap();
    assert_eq!(
        turn.ledger.iter().map(|call| call.partial).collect::<Vec<_>>(),
        [true, true, false]
    );
    assert_eq!(*billing.0.lock().unwrap(), [1000; 3]);
}

#[tokio::test]
async fn the_rows_of_a_killed_attempt_are_reported_by_the_next() {
    let provider =
        script([Say::text("a").then_fail(cut()), call("hang"), Say::text("c")].map(billed));
    let (store, copy, billing) =
        (MemoryStore::new(), MemoryStore::new(), Arc::new(Billing::default()));
    let lease = std::time::Duration::from_millis(300);
    let session_on = |store: &MemoryStore| {
        let sessions = SessionManager::new(store.clone()).resumable(true).lease(lease);
        let agent = builder(&provider).tool(Counter::default().hanging_tool("hang"));
        agent
            .session_manager(sessions)
            .telemetry(billing.clone())
            .build()
            .unwrap()
            .default_session()
    };
    let session = session_on(&store);
    session.stream("go").finish().await.unwrap_err();
    let mut killed = session.resume_turn(Resume::new());
    until(&mut killed, "tool_progress").await;
    // The copy is what a process that died at this moment would have left.
    let Snapshot { log, journal, .. } = store.read(&key(&session), None).await.unwrap();
    let write = Write::new(Expect::Absent).log(Edit::Append(log)).journal(Edit::Append(journal));
    copy.write(&key(&session), write).await.unwrap();
    session_on(&copy)
        .resume_turn(Resume::new().wait_for_lease(lease * 100))
        .finish()
        .await
        .unwrap();
    assert_eq!(*billing.0.lock().unwrap(), [1000, 2000]);
}

#[tokio::test]
async fn the_ledger_has_a_row_exactly_when_a_budget_charges() {
    let overloaded = Error::new(ErrorKind::Overloaded, "busy");
    for (error, is_billed) in [
        (cut(), true),
        (overloaded.clone().with_status(200), true),
        (overloaded.with_status(529), false),
        (Error::new(ErrorKind::Unsupported, "no"), false),
    ] {
        let budget = Budget::tokens(100_000);
        let agent = Agent::builder().provider(budget.wrap(script([Say::error(error)])));
        let agent = agent.options(QueryOptions::new().max_tokens(10)).build().unwrap();
        let error = agent.stream("go").finish().await.unwrap_err();
        assert_eq!(
            (error.ledger().len() == 1, budget.spent() > 0.0),
            (is_billed, is_billed),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_failed_turn_tells_what_it_did() {
    let provider = script([
        call("refund"),
        Say::error(Error::new(ErrorKind::Overloaded, "529")),
        call("hang"),
    ]);
    let tools = [Counter::default().tool("refund"), Counter::default().hanging_tool("hang")];
    let agent = builder(&provider).tools(tools).approver(|call| async move {
        if call.tool_use.name == "refund" { Decision::Suspend } else { Decision::Allow }
    });
    let session = agent.build().unwrap().default_session();
    let approval = session.stream("go").finish().await.unwrap().approval.unwrap();
    let resume = Resume::new().decide(approval.id, Decision::Allow);
    let error = session.resume_turn(resume).finish().await.unwrap_err();
    assert_eq!(
        (texts(&error.messages()).len(), results(&error.messages())),
        (3, vec![("{}".into(), false)])
    );
    assert!(
        session.pending().await.unwrap().is_none() && session.history().await.unwrap().is_empty()
    );

    let mut cancelled = session.stream("again");
    until(&mut cancelled, "tool_progress").await;
    cancelled.cancel_handle().cancel();
    let error = cancelled.finish().await.unwrap_err();
    assert!(results(&error.messages())[0].0.contains("outcome is unknown"));
    assert!(session.stream("").finish().await.unwrap_err().messages().is_empty());
}
