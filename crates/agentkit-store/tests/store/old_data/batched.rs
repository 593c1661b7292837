//! The fixture `0.2.0`: a batch's reply that was handed out, a call that was not collected, and their
//! budget. Each reply costs 100 tokens, and 30 were credited.

use std::{sync::Arc, time::Duration};

use agentkit_claude::Claude;
use agentkit_core::store::SessionKey;
use agentkit_core::{
    Agent, AgentBuilder, Batch, Budget, QueryOptions, SessionStore, SharedBudget, json,
};
use agentkit_mock::{Mishap, Mock, Reply};

use super::{Charges, Form, model_server, restore};

fn budget(store: &Arc<dyn SessionStore>) -> SharedBudget {
    Budget::tokens(100_000).shared(store.clone(), "cap")
}

fn builder(store: &Arc<dyn SessionStore>, model: &Mock, charges: &Charges) -> AgentBuilder {
    let claude = Claude::builder().base_url(model.url()).api_key("key").model("claude-sonnet-5-6");
    let batch = Batch::new(claude.build().unwrap(), store.clone(), "job").unwrap();
    let batch = batch.gather_time(Duration::ZERO).poll_interval(Duration::from_millis(5));
    let agent = Agent::builder().provider(budget(store).wrap(batch)).tool(charges.tool());
    agent.options(QueryOptions::new().max_tokens(1000))
}

/// A server that still has the results of the record's two batches.
async fn vendor(store: &Arc<dyn SessionStore>) -> Mock {
    let log = store.read(&SessionKey::new("agentkit:batch", "job"), None).await.unwrap().log;
    let batches = log.iter().filter(|entry| entry.kind() == "batch");
    let ids =
        batches.map(|entry| serde_json::from_slice::<serde_json::Value>(entry.data()).unwrap());
    let ids: Vec<_> = ids.map(|batch| format!("{}-0", batch["id"].as_str().unwrap())).collect();
    let replies = [
        (
            "tool_use",
            json!({"type": "tool_use", "id": "a", "name": "charge", "input": {"item": "pen"}}),
        ),
        ("end_turn", json!({"type": "text", "text": "Kept."})),
    ];
    let model = model_server();
    model.disturb_batches(move |call| {
        let at = (0..2).find(|at| call.target.contains(&format!("/old_{at}")))?;
        let (stop_reason, block) = &replies[at];
        let usage = json!({"input_tokens": 100, "output_tokens": 0});
        let message = json!({"content": [block], "stop_reason": stop_reason, "usage": usage});
        let body = match call.target.ends_with("/results") {
            true => json!({"custom_id": ids[at], "result": {"type": "succeeded", "message": message}}),
            false => json!({"id": format!("old_{at}"), "processing_status": "ended", "request_counts": {}}),
        };
        Some(Mishap::Refused(Reply::raw(200, body.to_string())))
    });
    model
}

#[tokio::test]
async fn a_receipt_is_redeemed_and_a_call_that_was_handed_out_is_not_made_again() {
    let (_database, store) = restore(Form::Sqlite, "0.2.0/sessions").await;
    let (model, charges) = (vendor(&store).await, Charges::default());
    let agent = builder(&store, &model, &charges).build().unwrap();
    // The dead process held 200 beside the reservation of 2,373, and those stay forfeited.
    assert_eq!(budget(&store).spent().await.unwrap(), 70.0 + 200.0 + 2373.0);
    assert_eq!(agent.stream("Hello.").finish().await.unwrap().text, "Kept.");
    assert_eq!(budget(&store).spent().await.unwrap(), 70.0 + 200.0 + 100.0);

    agent.stream("Buy a pen.").finish().await.unwrap();
    assert!(model.last().results()[0].contains("outcome is unknown"));
    assert_eq!((model.batch_sizes(), charges.take()), (vec![1], vec![]));
}
