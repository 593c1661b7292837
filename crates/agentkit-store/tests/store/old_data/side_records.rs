//! What the fixture `17ff80d` keeps under reserved agent ids. An export has only the metadata.

use std::time::Duration;

use agentkit_claude::Claude;
use agentkit_core::{Agent, Batch, Budget, Decision, Event, QueryOptions, Resume, json};

use super::{Form, claude, shop::Shop};
use crate::{database::Database, sessions::world::until};

in_each_form!(an_owner_keeps_its_session_and_metadata);
on_both!(a_detached_turns_events_can_be_followed, budgets_keep_their_spend, a_batch_is_still_known);

async fn shop(kind: Database) -> Shop {
    Shop::open(if kind.is_sqlite() { Form::Sqlite } else { Form::Postgres }).await
}

async fn an_owner_keeps_its_session_and_metadata(form: Form) {
    let shop = Shop::open(form).await;
    let (agent, owned) = (shop.agent(false), shop.agent(false).for_owner("acme"));
    assert_eq!(agent.list_sessions(None, 99).await.unwrap().len(), 20);
    assert_eq!(owned.list_sessions(None, 99).await.unwrap().len(), 1);
    assert_eq!(agent.for_owner("other").list_sessions(None, 99).await.unwrap(), []);

    let session = owned.resume_session("default").await.unwrap();
    session.set_metadata("plan", "gold").await.unwrap();
    let metadata = json!(session.metadata().await.unwrap());
    assert_eq!(metadata, json!({"title": "Acme's", "plan": "gold"}));
    let question = session.pending().await.unwrap().unwrap().approval.unwrap();
    let turn = session.resume_turn(Resume::new().decide(question.id, Decision::Allow));
    assert_eq!(turn.finish().await.unwrap().text, "Done.");
    assert_eq!(shop.charges.take(), ["oak table"]);
}

/// Another replica steered the turn, so its events come with a receipt.
async fn a_detached_turns_events_can_be_followed(kind: Database) {
    let shop = shop(kind).await;
    let mut follower = shop.session("followed").await.follow(None).await.unwrap().unwrap();
    let mut shown = String::new();
    while let Some((_, event)) = follower.next().await.transpose().unwrap() {
        match event {
            Event::TextDelta { text, .. } => shown += &text,
            Event::Input { message, .. } => shown += &format!("[{}]", message.text()),
            Event::TurnEnd { .. } => shown += "[end]",
            _ => {}
        }
    }
    assert_eq!(shown, "Once upon a time there was a store.[Shorter.]re: Shorter.[end]");
}

/// One account was released after two calls. The holder of the other was killed.
async fn budgets_keep_their_spend(kind: Database) {
    let shop = shop(kind).await;
    let budget = |name| Budget::tokens(1_000_000).shared(shop.store.clone(), name);
    for (budget, spent) in
        [(budget("tenants").account("acme"), 220.0), (budget("forfeited"), 7846.0)]
    {
        assert_eq!(budget.spent().await.unwrap(), spent);
        let agent = Agent::builder().provider(budget.wrap(claude(&shop.model)));
        agent.build().unwrap().stream("Hi.").finish().await.unwrap();
        assert_eq!(budget.spent().await.unwrap(), spent + 110.0);
    }
}

/// The record has a batch that the vendor refused, and `batch_0`, whose result nobody collected.
async fn a_batch_is_still_known(kind: Database) {
    let shop = shop(kind).await;
    let batch = |name| {
        let claude = Claude::builder().base_url(shop.model.url()).api_key("key").build().unwrap();
        Batch::new(claude, shop.store.clone(), name).unwrap().gather_time(Duration::ZERO)
    };
    // This gives the server a running batch of that id.
    shop.model.hold_batches(true);
    let agent =
        Agent::builder().provider(batch("other")).options(QueryOptions::new().max_tokens(9));
    let agent = agent.build().unwrap();
    tokio::select! {
        turn = agent.stream("Hi.").finish() => panic!("{turn:?}"),
        () = until(async || shop.model.batch_sizes() == [1]) => {}
    }

    batch("nightly").cancel().await.unwrap();
    let calls = shop.model.batch_calls();
    let cancels = calls.iter().map(|call| &call.target).filter(|path| path.ends_with("/cancel"));
    assert_eq!(cancels.collect::<Vec<_>>(), ["/v1/messages/batches/batch_0/cancel"]);
}
