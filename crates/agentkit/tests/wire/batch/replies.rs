//! What calls get from a batch, and how they are gathered.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use agentkit::http::{Signer, Unsigned};
use agentkit::{
    Batch, Budget, Environment, ErrorKind, MemoryStore, Query, QueryOptions, TurnSummary, Usage,
    json, load_provider,
};
use agentkit_mock::{Fault, Mishap, Mock, Options, Protocol, Reply, Stop};

use super::{Job, repeat};
use crate::rig::{drain, echoes, eventually, finish, says, shown};

on_each_protocol!(
    a_batched_turn_equals_the_streamed_one,
    each_call_gets_its_own_result_and_batches_split,
    a_request_fails_or_retries_alone,
    a_batch_that_is_too_large_for_a_gateway_is_split,
    failed_polls_and_a_cut_download_lose_nothing,
    cancelling_keeps_what_was_finished,
    a_call_that_is_dropped_before_its_batch_is_sent_is_left_out,
);

async fn a_batched_turn_equals_the_streamed_one(protocol: Protocol) {
    let usage = agentkit_mock::Usage { input: 90, output: 7, cache_read: 20, cache_write: 30 };
    let calls =
        Reply::new().thinking("Let me see.").redacted_thinking().server_search("x").text("Now.");
    let calls = calls.call("echo", json!({"text": "a\nb"})).call("echo", json!({"text": "a\nb"}));
    for script in [
        vec![calls, Reply::new().thinking("Done.").text("It is é.")],
        vec![says("No.").refuse("Not allowed.")],
        vec![says("Half a").stop(Stop::MaxTokens)],
    ] {
        let script: Vec<_> = script.into_iter().map(|reply| reply.usage(usage)).collect();
        let job = Job::on(protocol, Mock::script([script.clone(), script.clone()].concat()));
        let (events, streamed) = drain(job.rig.agent().stream("Go")).await;
        let (batch_events, batched) = drain(job.agent(&job.batch()).stream("Go")).await;
        let (streamed, batched) = (streamed.unwrap(), batched.unwrap());

        assert_eq!(shown(&batch_events), shown(&events));
        assert_eq!(batched.stop_reason, streamed.stop_reason);
        assert_eq!(content(&batched), content(&streamed));
        let mut expected: Usage = streamed.usage;
        expected.batch_requests = Some(script.len() as u64);
        assert_eq!(batched.usage, expected);
        assert_eq!(job.sizes(), vec![1; script.len()]);
    }
}

/// The messages with their replay data. Ids and seals differ, so each word with a digit is masked.
fn content(turn: &TurnSummary) -> Vec<String> {
    let json = serde_json::to_string(&turn.messages).unwrap();
    let mask = |word: &str| {
        if word.contains(|c: char| c.is_ascii_digit()) { "ID".into() } else { word.into() }
    };
    json.split('"').map(mask).collect()
}

async fn each_call_gets_its_own_result_and_batches_split(protocol: Protocol) {
    let job = Job::new(protocol);
    let prompts = ["a", "b", "c", "d", "e"];
    let texts = job.texts(&job.batch().max_requests(2), &prompts).await;
    assert!(texts.iter().zip(prompts).all(|(text, prompt)| text.starts_with(prompt)), "{texts:?}");
    assert_eq!(job.sizes(), [2, 2, 1]);

    let agent = job.agent(&job.batch());
    let on =
        |model| finish(agent.stream(Query::new("x").options(QueryOptions::new().model(model))));
    tokio::join!(on("one"), on("two"), on("one"));
    let mut sizes = job.sizes().split_off(3);
    sizes.sort();
    assert_eq!(sizes, [1, 2]);
}

async fn a_request_fails_or_retries_alone(protocol: Protocol) {
    let [expired, overloaded] = [(); 2].map(|()| AtomicBool::new(false));
    let mock = Mock::answer(move |request| match &*request.prompt() {
        "expires" if !expired.swap(true, Relaxed) => Reply::expired(),
        "overloads" if !overloaded.swap(true, Relaxed) => Reply::error(Fault::Overloaded),
        "never" => Reply::expired(),
        "broke" => Reply::error(Fault::Quota),
        _ => repeat(request),
    });
    let job = Job::on(protocol, mock);
    let ended = job.ask(&job.batch(), &["fine", "expires", "overloads", "never", "broke"]).await;
    let kinds: Vec<_> = ended.iter().map(|text| text.as_ref().err().map(|e| e.kind())).collect();
    assert_eq!(kinds, [None, None, None, Some(ErrorKind::Timeout), Some(ErrorKind::Quota)]);
    assert_eq!(job.sizes(), [5, 3, 1]);
}

#[tokio::test]
async fn a_line_for_which_openai_refuses_the_batch_fails_alone() {
    let job = Job::new(Protocol::Responses);
    job.rig.mock.disturb_batches(|call| {
        let fault = json!({"code": "invalid_request", "message": "Bad line.", "line": 2});
        let view = json!({"id": "batch_0", "status": "failed", "errors": {"data": [fault]}});
        (call.target == "/v1/batches/batch_0")
            .then(|| Mishap::Refused(Reply::raw(200, view.to_string())))
    });
    let batch = job.batch();
    // The record is read first, so that the calls join in their order.
    batch.forget_delivered().await.unwrap();
    let ended = job.ask(&batch, &["a", "b", "c"]).await;
    assert!(ended[0].is_ok() && ended[2].is_ok(), "{ended:?}");
    assert!(ended[1].as_ref().unwrap_err().message().contains("Bad line."));
    assert_eq!(job.sizes(), [3, 2]);
}

#[tokio::test]
async fn replay_data_with_line_breaks_stays_on_its_line() {
    let item = "{\"type\":\"web_search_call\",\n\"id\":\"ws_1\",\"status\":\"completed\",\r\n\"action\":{}}";
    let job = Job::on(
        Protocol::Responses,
        Mock::script([echoes("x").server_search("y"), says("A"), says("B")]),
    );
    let mut history: Vec<_> =
        job.rig.succeeds().await.messages.iter().map(|m| agentkit::Message::clone(m)).collect();
    let search = history.iter_mut().flat_map(|m| &mut m.content).filter_map(|b| b.native.as_mut());
    search
        .filter(|native| native.json.contains("web_search_call"))
        .for_each(|n| n.json = item.into());
    let query = Query::new("More").options(QueryOptions::new().history(history));
    assert_eq!(finish(job.agent(&job.batch()).stream(query)).await.text, "B");
    assert!(job.rig.mock.last().body.contains("ws_1"));
}

async fn a_batch_that_is_too_large_for_a_gateway_is_split(protocol: Protocol) {
    let job = Job::on(protocol, Options::default().request_limit(25_000).answer(repeat));
    let long = "x".repeat(8000);
    job.texts(&job.batch(), &[&*long; 5]).await;
    assert_eq!(job.sizes(), [2, 2, 1]);
}

async fn failed_polls_and_a_cut_download_lose_nothing(protocol: Protocol) {
    let job = Job::new(protocol);
    let (mut polls, mut downloads) = (0, 0);
    job.rig.mock.disturb_batches(move |call| {
        if call.target.ends_with("/batches/batch_0") {
            polls += 1;
            return (polls <= 12).then(|| Mishap::Refused(Reply::error(Fault::Overloaded)));
        }
        downloads += u32::from(call.header("accept") == Some("application/binary"));
        let cut = Reply::raw(200, r#"{"custom_id":"#).end(agentkit_mock::End::Cut);
        (downloads == 1).then_some(Mishap::Refused(cut))
    });
    job.texts(&job.batch(), &["a", "b"]).await;
    assert_eq!(job.sizes(), [2]);
}

async fn cancelling_keeps_what_was_finished(protocol: Protocol) {
    let job = Job::new(protocol);
    job.rig.mock.hold_batches(true);
    let batch = job.batch();
    let cancel = async {
        eventually(|| batch.progress().submitted == 3).await;
        batch.cancel().await.unwrap();
    };
    let (mut ended, ()) = tokio::join!(job.ask(&batch, &["a", "b", "c"]), cancel);
    ended.extend(job.ask(&batch, &["later"]).await);
    let kinds: Vec<_> = ended.iter().filter_map(|text| Some(text.as_ref().err()?.kind())).collect();
    assert_eq!(kinds, [ErrorKind::Cancelled; 3]);

    // The next process sends what did not run, and only that.
    job.rig.mock.hold_batches(false);
    job.texts(&job.batch(), &["a", "b", "c"]).await;
    assert_eq!(job.sizes(), [3, 2]);
}

async fn a_call_that_is_dropped_before_its_batch_is_sent_is_left_out(protocol: Protocol) {
    let job = Job::new(protocol);
    let batch = job.batch().gather_time(std::time::Duration::from_secs(20)).max_requests(3);
    tokio::select! {
        _ = job.ask(&batch, &["dropped"]) => panic!("the batch is not full"),
        () = eventually(|| batch.progress().queued == 1) => {}
    }
    let texts = job.texts(&batch, &["a", "b"]).await;
    assert!(texts[0].starts_with('a') && texts[1].starts_with('b'), "{texts:?}");
    assert_eq!(job.sizes(), [2]);
}

#[tokio::test]
async fn a_signer_sees_each_exchange_whole() {
    struct Measures;

    #[agentkit::async_trait]
    impl Signer for Measures {
        async fn sign(&self, request: &Unsigned<'_>) -> agentkit::Result<Vec<(String, String)>> {
            let bytes: usize = request.body().map(<[u8]>::len).sum();
            Ok(vec![("x-signed".into(), format!("{}:{bytes}", request.method()))])
        }
    }

    let mut job = Job::new(Protocol::Chat);
    job.rig = job.rig.http(|http| http.signer(Measures));
    job.texts(&job.batch(), &["a", &"b".repeat(70_000), "c"]).await;
    for call in job.rig.mock.batch_calls() {
        assert_eq!(call.header("x-signed"), Some(&*format!("{}:{}", call.method, call.body.len())));
    }
}

#[tokio::test]
async fn what_has_no_batches_is_refused_by_name() {
    let job = Job::new(Protocol::Claude);
    let url = job.rig.mock.url();
    let hosts = "bedrock vertex foundry azure bedrock-openai gemini openrouter groq mistral deepseek ollama";
    for name in hosts.split(' ') {
        let environment = Environment::from_iter([
            ("AGENTKIT_BACKEND", name),
            ("AGENTKIT_BASE_URL", &url),
            ("AGENTKIT_API_KEY", "dummy"),
            ("AWS_REGION", "us-east-1"),
            ("CLOUD_ML_REGION", "global"),
            ("ANTHROPIC_VERTEX_PROJECT_ID", "project"),
        ]);
        let error = Batch::new(load_provider(&environment).unwrap(), MemoryStore::new(), "job")
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.message().contains(&format!("`{name}`")), "{error}");
    }
    let wrapped = Budget::tokens(1).wrap(job.rig.backend.provider());
    let error = Batch::new(wrapped, MemoryStore::new(), "job").unwrap_err();
    assert!(error.message().contains("wrapper around the batch"), "{error}");

    job.rig.mock.disturb_batches(|_| Some(Mishap::Refused(Reply::raw(404, "Not Found"))));
    let error = job.ask(&job.batch(), &["a"]).await.remove(0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.message().contains(&url), "{error}");
}
