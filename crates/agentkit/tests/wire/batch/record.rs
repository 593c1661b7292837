//! The stored record: when it is written, who may write it, and its layout.

use std::sync::Arc;

use agentkit::store::{Edit, Entry, Expect, SessionKey, Write};
use agentkit::{ErrorKind, Value, json};
use agentkit_mock::{Mishap, Protocol, Reply};

use super::Job;
use crate::faulty_store::{Fault, FaultyStore};
use crate::rig::{echoes, says};

/// Each write takes the next fault.
fn flaky(faults: Vec<Fault>) -> FaultyStore {
    let mut faults = faults.into_iter();
    FaultyStore::new(move |_| faults.next().unwrap_or(Fault::None))
}

async fn put(job: &Job, entries: Vec<Entry>) {
    let write = Write::new(Expect::Any).log(Edit::Replace(entries));
    job.store.write(&SessionKey::new("agentkit:batch", "job"), write).await.unwrap();
}

/// A server that asks for one call of `echo`, which has side effects, and then repeats its result.
fn one_echo() -> Job {
    let answer = |request: &agentkit_mock::Request| match request.results().first() {
        None => echoes("ran"),
        Some(result) => says(result),
    };
    Job::on(Protocol::Claude, agentkit_mock::Mock::answer(answer))
}

#[tokio::test]
async fn a_side_effect_runs_once_however_often_its_reply_is_collected() {
    let (job, prompts) = (one_echo(), ["a"; 40]);
    // These replies were paid for and never handed out, so their calls still run.
    job.submit_and_leave(&job.batch(), &prompts).await;
    job.rig.mock.hold_batches(false);
    assert_eq!(job.texts(&job.batch(), &prompts).await, ["ran"; 40]);
    let log = job.store.read(&SessionKey::new("agentkit:batch", "job"), None).await.unwrap().log;
    let writes = log.iter().filter(|entry| entry.kind() == "batch_delivered").count();
    assert!((1..10).contains(&writes), "{writes} writes");

    // The marks of the other replies outlast a rewrite of the record.
    for count in [1, 39] {
        let batch = job.batch();
        let texts = job.texts(&batch, &prompts[..count]).await;
        assert!(texts.iter().all(|text| text.contains("outcome is unknown")), "{texts:?}");
        batch.forget_delivered().await.unwrap();
    }
    assert_eq!(job.rig.runs().len(), 40);
}

#[tokio::test]
async fn no_side_effect_runs_before_its_reply_is_on_record() {
    let mut job = one_echo();
    let faults = vec![Fault::None, Fault::None, Fault::Before];
    job.store = Arc::new(flaky(faults));
    let batch = job.batch();
    assert_eq!(job.ask(&batch, &["a"]).await.remove(0).unwrap_err().kind(), ErrorKind::Store);
    assert!(job.rig.runs().is_empty());
    assert_eq!(job.texts(&batch, &["a"]).await, ["ran"]);
    assert_eq!(job.sizes(), [1, 1]);
}

#[tokio::test]
async fn no_batch_is_created_before_it_is_recorded() {
    let mut job = Job::new(Protocol::Claude);
    let faults = vec![Fault::Before, Fault::After, Fault::None, Fault::Before];
    job.store = Arc::new(flaky(faults));
    let batch = job.batch();
    for prompt in ["a", "b"] {
        assert_eq!(
            job.ask(&batch, &[prompt]).await.remove(0).unwrap_err().kind(),
            ErrorKind::Store
        );
    }
    assert!(job.sizes().is_empty());
    // The vendor's id is not stored, so the next process has to look for it.
    assert_eq!(job.texts(&batch, &["c"]).await, ["c 0"]);
    assert_eq!(job.texts(&job.batch(), &["c"]).await, ["c 0"]);
}

#[tokio::test]
async fn a_process_sends_nothing_that_another_has_sent_and_repeats_none_of_its_side_effects() {
    let job = one_echo();
    let (old, new) = (job.batch(), job.batch());
    job.texts(&old, &["a"]).await;
    job.texts(&new, &["b"]).await;
    let texts = job.texts(&old, &["b", "c"]).await;
    assert!(texts[0].contains("outcome is unknown") && texts[1] == "ran", "{texts:?}");
    // The first step of "b" was collected again. Its second is a new request.
    assert_eq!((job.sizes().iter().sum(), job.rig.runs().len()), (7, 3));
}

#[tokio::test]
async fn each_process_forgets_its_own_results_and_brings_back_none_of_the_others() {
    let job = Job::new(Protocol::Chat);
    let (one, other) = (job.batch(), job.batch());
    job.texts(&one, &["a"]).await;
    job.texts(&other, &["b"]).await;
    one.forget_delivered().await.unwrap();
    assert_eq!(job.texts(&job.batch(), &["b"]).await, ["b 1"]);
    other.forget_delivered().await.unwrap();
    let log = job.store.read(&SessionKey::new("agentkit:batch", "job"), None).await.unwrap().log;
    assert!(log.is_empty());
}

#[tokio::test]
async fn a_record_that_cannot_be_read_is_refused() {
    let job = Job::new(Protocol::Claude);
    for (version, kind) in [(1, ErrorKind::Store), (2, ErrorKind::Unsupported)] {
        put(&job, vec![Entry::new("batch", version, true, b"{}".into())]).await;
        assert_eq!(job.ask(&job.batch(), &["a"]).await.remove(0).unwrap_err().kind(), kind);
    }
    assert!(job.rig.mock.batch_calls().is_empty());
}

/// The fixture is never regenerated. It has a batch `batch_0` of "a" and "b", from which "a" was
/// forgotten; a batch of "c" that was refused; and `batch_1` of "c".
#[tokio::test]
async fn version_1_is_read_until_its_results_expire() {
    let fixture = include_str!("fixtures/record-v1.jsonl").lines();
    let fixture: Vec<Value> = fixture.map(|line| serde_json::from_str(line).unwrap()).collect();
    let dated = |date: &str| {
        let entry = |line: &Value| {
            let mut data = line["data"].clone();
            data.get_mut("created_at").into_iter().for_each(|at| *at = date.into());
            let version = line["version"].as_u64().unwrap() as u32;
            Entry::new(line["kind"].as_str().unwrap(), version, true, data.to_string().into())
        };
        fixture.iter().map(entry).collect()
    };
    let id = |at: usize| fixture[at]["data"]["id"].as_str().unwrap().to_owned();
    let kept = [("/batch_0", format!("{}-1", id(0))), ("/batch_1", format!("{}-0", id(3)))];

    let job = Job::new(Protocol::Claude);
    job.rig.mock.disturb_batches(move |call| {
        let (path, custom_id) = kept.iter().find(|(path, _)| call.target.contains(path))?;
        let message = json!({"content": [{"type": "text", "text": path}]});
        let body = match call.target.ends_with("/results") {
            true => {
                json!({"custom_id": custom_id, "result": {"type": "succeeded", "message": message}})
            }
            false => json!({"id": path[1..], "processing_status": "ended", "request_counts": {}}),
        };
        Some(Mishap::Refused(Reply::raw(200, body.to_string())))
    });
    put(&job, dated("9000-01-01T00:00:00Z")).await;
    assert_eq!(job.texts(&job.batch(), &["b", "c"]).await, ["/batch_0", "/batch_1"]);
    assert!(job.sizes().is_empty());

    job.rig.mock.disturb_batches(|_| None);
    assert_eq!(job.texts(&job.batch(), &["a"]).await, ["a 0"]);
    put(&job, dated("2020-01-01T00:00:00Z")).await;
    assert_eq!(job.texts(&job.batch(), &["b"]).await, ["b 1"]);
}
