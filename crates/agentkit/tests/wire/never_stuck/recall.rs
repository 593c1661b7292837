//! A model that fetches what its request leaves out, and a redaction that it must not get around.

use std::sync::{Arc, atomic::AtomicUsize, atomic::Ordering::Relaxed};

use agentkit::{History, Message, SessionRecord, Value, json};
use agentkit_mock::{Item, Reply, Request};

use super::troubles::{RECEIPT, receipt_of};

const RECALL: &str = "recall_cleared";
const REDACTED: &str = "Redacted.";

/// How many fetched results have been checked, in all sessions.
pub static CHECKED: AtomicUsize = AtomicUsize::new(0);

/// A call that fetches the oldest result with a note. Its input also says whose result that is,
/// by an inverted number, which neither shows the effect nor brings a receipt back.
pub fn fetch(request: &Request) -> Option<Reply> {
    let items = request.items();
    let input = items.iter().find_map(|item| {
        let Item::Result { id, text } = item else { return None };
        let is_own = text.starts_with("It ran.") || text.starts_with(RECEIPT);
        let note = text.split_once("[cleared: recall id ").filter(|_| is_own)?.1;
        let call: Value = items.iter().find_map(|item| match item {
            Item::Call { id: called, input, .. } if called == id => input.parse().ok(),
            _ => None,
        })?;
        // The server has not seen a flagged result that was cleared at once, and would refuse it.
        let effect = call["effect"].as_u64().filter(|_| call["flagged"] != true)?;
        Some(json!({"id": note.split([']', ',']).next(), "limit": 100, "of": !effect}))
    })?;
    assert!(request.tools().contains(&RECALL), "a note has no tool to fetch it");
    Some(Reply::new().call(RECALL, input))
}

/// Checks that each fetch gave the result that its note stood for.
pub fn check(history: &History) {
    for (reply, results) in history.iter().zip(history.iter().skip(1)) {
        let calls = reply.tool_uses().zip(results.tool_results());
        for (call, result) in calls.filter(|(call, _)| call.name == RECALL) {
            let (input, text) = (call.input().unwrap(), result.text());
            let receipt = receipt_of(!input["of"].as_u64().unwrap());
            let is_right = text.starts_with(&receipt) || text.starts_with(REDACTED);
            assert!(is_right, "{input} gave {text:?}");
            CHECKED.fetch_add(1, Relaxed);
        }
    }
}

/// Every receipt in a history.
pub fn receipts(history: &History) -> Vec<String> {
    let results = history.iter().flat_map(|message| message.tool_results());
    let texts = results.map(|result| result.text()).filter(|text| text.starts_with(RECEIPT));
    texts.map(|text| text.split_inclusive('.').next().unwrap().to_owned()).collect()
}

pub fn redact(record: &mut SessionRecord, receipts: &[String]) {
    let redacted = |message: &Arc<Message>| {
        let text = json!(message).to_string();
        let text = receipts.iter().fold(text, |text, receipt| text.replace(receipt, REDACTED));
        Arc::new(serde_json::from_str::<Message>(&text).unwrap())
    };
    record.state.history = record.state.history.iter().map(redacted).collect();
    for turn in &mut record.turns {
        turn.output = turn.output.iter().map(redacted).collect();
    }
}
