//! A session knows what it has done, and tells the model what its history does not show.

use crate::support::*;

const RAN: &str = r#"- refund {"order":7} returned: {"order":7}"#;

fn refund() -> Say {
    Say::tool_call("refund", json!({"order": 7}))
}

fn overloaded() -> Say {
    Say::error(Error::new(ErrorKind::Overloaded, "529"))
}

/// One session, with default settings unless a test changes them. Each `open` is a new process's.
struct Shop {
    store: FaultyStore,
    model: ScriptedProvider,
    refunds: Counter,
}

impl Shop {
    fn new(replies: impl IntoIterator<Item = Say>) -> Self {
        let plain = std::iter::repeat_with(|| Say::text("ok")).take(9);
        let store = FaultyStore::new(|_| Fault::None);
        Self { store, model: script(replies.into_iter().chain(plain)), refunds: Counter::default() }
    }

    fn agent(&self) -> AgentBuilder {
        builder(&self.model)
            .tools([self.refunds.tool("refund"), Counter::default().tool("look").read_only()])
            .tool(Counter::default().hanging_tool("slow"))
            .session_manager(SessionManager::new(self.store.clone()))
    }

    fn open(&self) -> Session {
        self.agent().build().unwrap().default_session()
    }

    /// Runs a turn, and returns the lines of the notes in its request.
    async fn told(&self, session: &Session) -> Vec<String> {
        session.stream("again").finish().await.unwrap();
        let sent = texts(&self.model.requests().pop().unwrap().messages).join("\n");
        sent.lines().filter(|line| line.starts_with("- ")).map(str::to_owned).collect()
    }
}

#[tokio::test]
async fn a_failed_turn_commits_nothing_and_the_next_request_says_what_ran() {
    let shop = Shop::new([call("look"), refund(), overloaded(), overloaded()]);
    let session = shop.open();
    fails(session.stream("go").finish().await, ErrorKind::Overloaded, "529");
    assert!(
        session.history().await.unwrap().is_empty() && session.pending().await.unwrap().is_none()
    );
    // A turn that has the note and fails too does not use it up.
    fails(session.stream("go").finish().await, ErrorKind::Overloaded, "529");
    assert_eq!(shop.told(&shop.open()).await, [RAN]);
    // From then on the note is in the history, once.
    assert_eq!(shop.told(&session).await, [RAN]);
    let history = session.history().await.unwrap();
    let public: Vec<_> = history.iter().map(|message| message.is_public()).collect();
    assert_eq!(public, [true, false, true, true, true]);
}

#[tokio::test]
async fn a_call_that_was_cut_has_an_unknown_outcome() {
    let shop = Shop::new([refund(), call("slow")]);
    let session = shop.open();
    until(&mut session.stream("go"), "tool_progress").await;
    let told = shop.told(&session).await;
    assert_eq!((told.len(), &*told[0]), (2, RAN));
    assert!(told[1].starts_with("- slow {}") && told[1].contains("outcome is unknown"), "{told:?}");
}

#[tokio::test]
async fn a_discard_is_told_and_a_denied_call_is_not() {
    let shop = Shop::new([refund(), Say::tool_call("refund", json!({"order": 8})), call("slow")]);
    let agent = shop.agent().approver(|call| async move {
        match call.input["order"].as_u64() {
            Some(7) => Decision::Allow,
            Some(_) => Decision::Deny("no".into()),
            None => Decision::Suspend,
        }
    });
    let session = agent.build().unwrap().default_session();
    assert_eq!(session.stream("go").finish().await.unwrap().outcome, Outcome::Suspended);
    session.discard_pending().await.unwrap();
    assert_eq!(shop.told(&shop.open()).await, [RAN]);
}

#[tokio::test]
async fn a_rewind_is_told_however_often_it_is_repeated() {
    let shop = Shop::new([call("look"), refund(), Say::text("done")]);
    let session = shop.open();
    session.stream("go").finish().await.unwrap();
    assert_eq!(shop.told(&session).await, [""; 0]);
    session.rewind(1).await.unwrap();
    assert_eq!(shop.told(&session).await, [""; 0]);
    for session in [session, shop.open()] {
        session.rewind(0).await.unwrap();
        assert_eq!(shop.told(&session).await, [RAN]);
    }
}

#[tokio::test]
async fn after_a_refusal_only_the_names_are_told() {
    let refusals = [
        Say::text("No.").stop_reason(StopReason::REFUSAL),
        Say::error(Error::new(ErrorKind::Refused, "flagged")),
    ];
    for refusal in refusals {
        // The refusal comes in the turn of the call, or in the one that has the note of it.
        for between in [None, Some(overloaded())] {
            let turns = 1 + between.iter().count();
            let shop = Shop::new([refund()].into_iter().chain(between).chain([refusal.clone()]));
            for _ in 0..turns {
                shop.open().stream("go").finish().await.unwrap_err();
            }
            let told = shop.told(&shop.open()).await;
            assert_eq!(told, ["- refund: 1 call(s), whose details are left out"]);
        }
    }
}

#[tokio::test]
async fn a_blocked_prompt_does_not_use_up_the_note() {
    let shop = Shop::new([refund(), overloaded()]);
    shop.open().stream("go").finish().await.unwrap_err();
    let guard = hook::before_model(|mut step, _| async {
        step.stop();
        Ok(step)
    });
    shop.agent()
        .hook(guard)
        .build()
        .unwrap()
        .default_session()
        .stream("go")
        .finish()
        .await
        .unwrap();
    assert_eq!(shop.told(&shop.open()).await, [RAN]);
}

#[tokio::test]
async fn a_fork_an_export_and_a_rewrite_know_it_too() {
    let shop = Shop::new([refund(), overloaded()]);
    let session = shop.open();
    session.stream("go").finish().await.unwrap_err();
    assert_eq!(shop.told(&session.fork().await.unwrap()).await, [RAN]);
    let (agent, export) = (shop.agent().build().unwrap(), session.export().await.unwrap());
    assert_eq!(shop.told(&agent.import_session(&export, Some("copy")).await.unwrap()).await, [RAN]);
    // A rewrite may be a redaction, which cannot reach the details.
    shop.store.atomic_update(&key(&session), |_| Ok(())).await.unwrap();
    assert!(!session.export().await.unwrap().contains("order"));
    assert_eq!(shop.told(&session).await, ["- refund: 1 call(s), whose details are left out"]);
}

#[tokio::test]
async fn only_a_side_effect_costs_writes() {
    let shop = Shop::new([call("look"), Say::text("seen"), refund()]);
    let session = shop.open();
    session.history().await.unwrap();
    for expected in [2, 4] {
        let before = shop.store.connection().writes;
        session.stream("go").finish().await.unwrap();
        assert_eq!(shop.store.connection().writes - before, expected);
    }
}

#[tokio::test]
async fn the_note_of_many_calls_is_bounded_and_fits_a_small_window() {
    let large = |order| Say::tool_call("refund", json!({"order": order, "why": "x".repeat(2000)}));
    let shop = Shop::new((0..200).map(large).chain([overloaded()]));
    let session = shop.open();
    session.stream("go").finish().await.unwrap_err();
    let small =
        shop.agent().compaction(Compaction::new().max_message_tokens(2000)).build().unwrap();
    let fork = small.resume_session(session.fork().await.unwrap().id()).await.unwrap();
    let told = shop.told(&fork).await;
    assert!(told.concat().len() < 3000 && told.last().unwrap().contains(r#""order":199"#));
    assert!(told[0].starts_with(&format!("- refund: {} call(s)", 201 - told.len())));

    let told = shop.told(&session).await;
    assert_eq!(
        told[0],
        format!("- refund: {} call(s), whose details are left out", 201 - told.len())
    );
    assert!(told.concat().len() < 70_000 && told.last().unwrap().contains(r#""order":199"#));
}
