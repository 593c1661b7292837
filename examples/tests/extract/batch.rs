//! `--batch`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use agentkit_mock::{Fault, Mishap, Protocol, Reply};

use crate::{
    job::{Job, all, document, documents, echo, outcomes, say},
    process::{self, assert_has, eventually},
};

const BATCH: &str = "--batch --output out --poll-seconds 0.01 --concurrency 2";

/// Starts a run, and kills it once the server has its batch.
fn submit_and_kill(job: &Job, input: &str) {
    job.mock.hold_batches(true);
    let mut running = job.start(BATCH);
    running.send(input);
    eventually("a batch", || !job.mock.batch_sizes().is_empty());
    drop(running);
}

#[test]
fn one_batch_takes_all_documents_whatever_the_concurrency() {
    for protocol in Protocol::ALL {
        let job = Job::new(echo).on(protocol);
        job.mock.hold_batches(true);
        let ended = std::thread::scope(|scope| {
            let run =
                scope.spawn(|| job.run(&format!("{BATCH} --cap-tokens 1000000"), documents(0..30)));
            eventually("some polls", || job.mock.batch_calls().len() > 12);
            job.mock.hold_batches(false);
            run.join().unwrap().with_status(0)
        });
        assert_eq!(outcomes(&job.output()), all(0..30, "value"));
        assert_eq!(job.mock.batch_sizes(), [30]);
        assert_has(&job.output(), r#""batch_requests":1"#);
        assert_has(&ended.stderr, "Waiting for 30 documents in 1 batch");
        assert_has(&ended.stderr, "Charged to the cap: 3300");
        assert!(job.path("out.batch.db").exists());
    }
}

#[test]
fn a_killed_run_is_collected_and_only_new_documents_are_sent() {
    for protocol in [Protocol::Claude, Protocol::Responses] {
        let job = Job::new(echo).on(protocol);
        submit_and_kill(&job, &documents(0..5));
        job.mock.hold_batches(false);
        job.run(BATCH, documents(0..7)).with_status(0);
        assert_eq!(outcomes(&job.output()), all(0..7, "value"));
        assert_eq!(job.mock.batch_sizes(), [5, 2]);
    }
}

#[test]
fn a_rerun_asks_anew_for_a_document_whose_answers_were_bad() {
    static IS_MENDED: AtomicBool = AtomicBool::new(false);
    let job = Job::new(|request| match document(request).as_str() {
        "text 1" if !IS_MENDED.load(Relaxed) => say("No JSON"),
        _ => echo(request),
    });
    job.run(BATCH, documents(0..2)).with_status(1);
    IS_MENDED.store(true, Relaxed);
    job.run(BATCH, documents(0..2)).with_status(0);
    assert_eq!(outcomes(&job.output()), all(0..2, "value"));
}

#[test]
fn failures_that_a_batch_returns_together_do_not_stop_the_run() {
    let job = Job::new(|request| match document(request).as_str() {
        "text 0" => echo(request),
        _ => Reply::raw(400, r#"{"error":{"message":"Not this one."}}"#),
    });
    job.run(&format!("{BATCH} --max-failures 2"), documents(0..6)).with_status(1);
    assert_eq!(
        outcomes(&job.output()),
        [all(0..1, "value"), all(1..6, "invalid_request")].concat()
    );
}

#[test]
fn cancel_keeps_what_was_finished_and_sends_nothing() {
    let job = Job::new(echo);
    submit_and_kill(&job, &documents(0..3));
    job.run(&format!("{BATCH} --cancel"), documents(0..4)).with_status(1);
    assert_eq!(outcomes(&job.output()), [all(0..1, "value"), all(1..4, "cancelled")].concat());
    assert_eq!(job.mock.batch_sizes(), [3]);
}

#[test]
fn doubt_stops_the_run_and_the_next_one_settles_it() {
    let job = Job::new(echo);
    let mut is_down = false;
    job.mock.disturb_batches(move |call| {
        if call.creates_batch() {
            is_down = true;
            return Some(Mishap::ReplyLost(Reply::hang_up()));
        }
        is_down.then(|| Mishap::Refused(Reply::error(Fault::Server)))
    });
    assert_has(&job.run(BATCH, documents(0..3)).with_status(3).stderr, "in doubt");
    job.mock.disturb_batches(|_| None);
    job.run(BATCH, documents(0..3)).with_status(0);
    assert_eq!(outcomes(&job.output()), all(0..3, "value"));
    assert_eq!(job.mock.batch_sizes(), [3]);
}

#[test]
fn wrong_options_and_hosts_are_refused_before_any_file_is_made() {
    let job = Job::new(echo);
    for (arguments, named) in [
        ("--batch", "--output"),
        ("--output out --poll-seconds 1", "--batch"),
        ("--batch --output out --poll-seconds 0", "0.001"),
        ("--batch --output out --poll-seconds NaN", "0.001"),
        ("--batch --output out --requests-per-minute 5", "--requests-per-minute"),
    ] {
        assert_has(&job.run(arguments, "").with_status(2).stderr, named);
    }
    let mut on_groq = job.command(BATCH);
    on_groq.env("AGENTKIT_BACKEND", "groq").env("AGENTKIT_API_KEY", "dummy");
    assert_has(&process::run(&mut on_groq, "").with_status(2).stderr, "`groq`");
    assert!(!job.path("out").exists() && !job.path("out.batch.db").exists());
}
