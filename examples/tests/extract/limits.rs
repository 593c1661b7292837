//! Concurrency, 429s, caps, and failures that stop the run.

use std::{
    sync::{
        Arc, Barrier,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use agentkit_mock::{End, Fault, Protocol, Reply};

use crate::{
    job::{Job, all, documents, echo, outcomes, parse, say},
    process::{assert_has, eventually},
};

fn brief(fault: Fault) -> Reply {
    Reply::error(fault).header("retry-after-ms", "1")
}

#[test]
fn exactly_the_asked_number_of_documents_are_in_flight() {
    let (together, active) = (Barrier::new(3), AtomicUsize::new(0));
    let most = Arc::new(AtomicUsize::new(0));
    let seen = Arc::clone(&most);
    let job = Job::new(move |request| {
        seen.fetch_max(active.fetch_add(1, SeqCst) + 1, SeqCst);
        together.wait();
        std::thread::sleep(Duration::from_millis(20));
        active.fetch_sub(1, SeqCst);
        echo(request)
    });
    let ended = job.run("--concurrency 3", documents(0..12)).with_status(0);
    assert_eq!((outcomes(&ended.stdout), most.load(SeqCst)), (all(0..12, "value"), 3));
}

#[test]
fn a_long_run_of_429s_loses_no_document() {
    for protocol in Protocol::ALL {
        let job = Job::new(echo).on(protocol);
        job.mock.push(vec![brief(Fault::RateLimited); 60]);
        let ended = job.run("--concurrency 2 --retries 0", documents(0..5)).with_status(0);
        assert_eq!(outcomes(&ended.stdout), all(0..5, "value"));
        assert_eq!(job.sent().len(), 65);
    }
}

#[test]
fn a_429_holds_back_the_other_documents() {
    let job = Job::new(echo);
    // With no retry of its own, the first document's line shows that the 429 has arrived.
    let limited = Reply::error(Fault::RateLimited).header("x-should-retry", "false");
    job.mock.push([limited.header("retry-after-ms", "700")]);
    let mut running = job.start("");
    running.send(&documents(0..1));
    running.until_printed("rate_limited");
    running.send(&documents(1..2));
    running.until_printed("text 1");
    let requests = job.mock.requests();
    assert!(requests[1].time - requests[0].time >= Duration::from_millis(700));
}

#[test]
fn the_limits_per_minute_reach_the_limiter() {
    for limit in ["--requests-per-minute 2", "--tokens-per-minute 250 --max-tokens 10"] {
        let job = Job::new(echo);
        let mut running = job.start(&format!("--concurrency 1 {limit}"));
        running.send(&documents(0..20));
        eventually("a request", || !job.sent().is_empty());
        std::thread::sleep(Duration::from_millis(300));
        drop(running);
        // Two a minute, with room for a test that was held up for one.
        assert!(job.sent().len() <= 4, "{limit}");
    }
}

#[test]
fn a_reply_that_breaks_off_starts_again_and_its_cost_is_kept() {
    let job = Job::new(echo).on(Protocol::Claude);
    job.mock.push([say(r#"{"said": "half"}"#).until("text_delta").end(End::Cut)]);
    let output = job.run("", documents(0..1)).with_status(0).stdout;
    assert_eq!(outcomes(&output), all(0..1, "value"));
    assert_eq!(parse(&output)[0]["usage"]["input_tokens"], 200);
}

#[test]
fn a_lasting_refusal_stops_the_requests_and_every_line_is_answered() {
    let unknown_model = Reply::raw(404, r#"{"error":{"message":"No such model."}}"#);
    for protocol in Protocol::ALL {
        for (reply, kind) in [
            (Reply::error(Fault::Auth), "auth"),
            (Reply::error(Fault::Quota), "quota"),
            (unknown_model.clone(), "invalid_request"),
        ] {
            let job = Job::new(move |_| reply.clone()).on(protocol);
            let ended = job.run("--concurrency 4", documents(0..200)).with_status(3);
            assert_eq!(outcomes(&ended.stdout), all(0..200, kind));
            assert!(job.sent().len() <= 4);
            assert_eq!(ended.stdout.matches("not sent").count(), 200 - job.sent().len());
            assert_has(&ended.stderr, "Stopped early: the server answered 4");
        }
    }
}

#[test]
fn a_server_that_fails_every_document_is_left_alone() {
    let job = Job::new(|_| brief(Fault::Overloaded));
    let ended = job.run("--concurrency 1 --retries 1 --max-failures 2", documents(0..50));
    let ended = ended.with_status(3);
    assert_eq!(outcomes(&ended.stdout), all(0..50, "overloaded"));
    assert_has(&ended.stderr, "2 failures in a row (--max-failures)");
    // Two documents, each started twice, with the provider's own three attempts.
    assert_eq!(job.sent().len(), 12);
}

#[test]
fn failures_with_successes_between_them_stop_nothing() {
    let job = Job::new(|request| match request.index % 2 {
        0 => Reply::raw(400, "Not this one."),
        _ => echo(request),
    });
    let ended = job.run("--concurrency 1 --max-failures 2", documents(0..10)).with_status(1);
    assert_has(&ended.stderr, "5 extracted, 5 failed");
}

#[test]
fn a_cap_holds_and_a_rerun_does_the_rest() {
    // Prices at which a document costs 1.2, and a cap that fits one worst case and a little more.
    let money = "--cap-money 40 --input-price 10000 --output-price 20000";
    for protocol in Protocol::ALL {
        for (cap, limit, cost) in [("--cap-tokens 4000", 4000.0, 110.0), (money, 40.0, 1.2)] {
            let job = Job::new(echo).on(protocol);
            let ended = job.run(&format!("--output out --max-tokens 50 {cap}"), documents(0..40));
            let (stderr, sent) = (ended.with_status(3).stderr, job.sent().len());
            let charged = stderr.lines().find_map(|line| line.strip_prefix("Charged to the cap: "));
            let charged: f64 = charged.unwrap().parse().unwrap();
            assert!(sent > 5 && charged <= limit, "{stderr}");
            assert!((charged - sent as f64 * cost).abs() < 1e-6, "{stderr}");
            let kinds: Vec<_> = outcomes(&job.output()).into_iter().map(|(_, kind)| kind).collect();
            let count = |kind: &str| kinds.iter().filter(|each| *each == kind).count();
            assert_eq!((count("value"), count("budget_exceeded")), (sent, 40 - sent));

            job.run("--output out", documents(0..40)).with_status(0);
            assert_eq!((outcomes(&job.output()), job.sent().len()), (all(0..40, "value"), 40));
        }
    }
}
