//! Stored sessions of format 1, which every release must read and continue.

use std::{collections::BTreeSet, fs, path::Path, sync::Arc};

use agentkit_claude::Claude;
use agentkit_core::{
    Decision, ErrorKind, History, MemoryStore, Message, Resume, SessionStore,
    store::{Entry, SessionKey, SessionStoreExt},
};
use agentkit_mock::{Item, Mock, Reply};

use crate::{
    database::Database,
    postgres_server::Schema,
    sample::{self, AGENT, SCHEMA, SESSION, SUMMARY, Script},
};

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)).unwrap()
}

#[tokio::test]
async fn the_sqlite_file_is_read_and_continued() {
    let database = Database::sqlite();
    fs::write(database.file(), fixture("v1.db")).unwrap();
    check_and_continue(database.open().await, &["lease"]).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_postgres_dump_is_read_and_continued() {
    let Schema { name, url } = Schema::create().await;
    let database = Database::at(url);
    let dump = String::from_utf8(fixture("v1.sql")).unwrap().replace(SCHEMA, &name);
    database.execute(&format!("DROP SCHEMA {name}; {dump}")).await;
    check_and_continue(database.open().await, &["lease"]).await;
}

#[tokio::test]
async fn the_export_is_read_and_continued() {
    let store = MemoryStore::new();
    let agent = Script::new([]).agent(store.clone()).build().unwrap();
    let export = String::from_utf8(fixture("v1.json")).unwrap();
    let session = agent.import_session(&export, None).await.unwrap();
    assert_eq!(session.export().await.unwrap(), export.trim_end());
    check_and_continue(Arc::new(store), &[]).await;
}

fn kinds(entries: &[Entry]) -> BTreeSet<&str> {
    entries.iter().map(Entry::kind).collect()
}

async fn check_and_continue(store: Arc<dyn SessionStore>, lease: &[&str]) {
    let lanes = store.read(&SessionKey::new(AGENT, SESSION), None).await.unwrap();
    let log = "session turn history settings fork example.com/note compaction";
    assert_eq!(kinds(&lanes.log), log.split(' ').collect());
    let journal = "turn_start compaction reply prompt spend approval_request approval_decision \
                   tool_start tool_result";
    assert_eq!(kinds(&lanes.journal), journal.split(' ').chain(lease.iter().copied()).collect());

    let stored = store.get(&SessionKey::new(AGENT, SESSION)).await.unwrap();
    assert_eq!(stored.state.options.model.as_deref(), Some("model-2"));

    let model = Mock::script([Reply::new().text(r#"{"total": 2}"#), Reply::new().text("Bye.")]);
    let provider = Claude::builder().base_url(model.url()).api_key("key").model("test-model");
    let agent = sample::builder(store).provider(provider.build().unwrap()).build().unwrap();
    assert_eq!(agent.list_sessions(None, 9).await.unwrap()[0].session_id, SESSION);
    let session = agent.resume_session(SESSION).await.unwrap();

    let state = session.state().await.unwrap();
    let added = Message::user("Added by the application.");
    let history: History =
        sample::first_turn().into_iter().chain([added]).chain(sample::second_turn()).collect();
    assert_eq!(state.history, history);
    // The stored model is another provider's, so it gives way.
    assert_eq!((state.options.model.as_deref(), state.options.max_tokens), (None, Some(4000)));
    assert_eq!(state.options.tags["tenant"], "acme");
    let info = session.info().await.unwrap();
    assert_eq!(info.parent_id.as_deref(), Some("parent"));
    assert_eq!((info.direct_usage.turn_count, info.total_usage.turn_count), (1, 2));
    let inherited = |count: fn(agentkit_core::Usage) -> Option<u64>| {
        count(info.total_usage.usage).unwrap() - count(info.direct_usage.usage).unwrap()
    };
    assert_eq!((inherited(|it| it.input_tokens), inherited(|it| it.reasoning_tokens)), (200, 10));

    let pending = session.pending().await.unwrap().unwrap();
    assert_eq!((pending.turn_id, pending.leased_for), (3, None));
    assert_eq!(**pending.messages.get(3).unwrap(), sample::two_charges());
    let question = pending.approval.unwrap();
    assert_eq!(question.tool_use.id, "call_3");

    let turn = session.resume_turn(Resume::new().decide(question.id, Decision::Allow));
    assert_eq!(turn.finish().await.unwrap().text, r#"{"total": 2}"#);
    let request = model.last();
    assert_eq!(request.results(), [r#"charged "pen""#, r#"charged "ink""#]);
    assert!(request.instructions().starts_with("Be brief."));
    assert!(
        request
            .items()
            .iter()
            .any(|item| matches!(item, Item::User(text) if text.contains(SUMMARY)))
    );
    assert_eq!(session.stream("Thanks.").finish().await.unwrap().turn_id, 4);
    assert_eq!(session.fork_at(2).await.unwrap().history().await.unwrap(), history);
    // The history was rewritten after the first turn.
    assert_eq!(session.fork_at(1).await.unwrap_err().kind(), ErrorKind::InvalidRequest);
    model.assert_valid();
}
