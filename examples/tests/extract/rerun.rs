//! `--output`: kills, torn lines, failed ids, and files that are not ours.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    process::Command,
};

use agentkit_mock::{End, Protocol, Reply, Stop};
use serde_json::json;

use crate::{
    job::{Job, SCHEMA, all, document, documents, echo, outcomes, parse, say},
    process::{assert_has, eventually, saved_forms},
};

#[test]
fn a_rerun_skips_what_is_finished_and_replaces_each_error_line() {
    for protocol in Protocol::ALL {
        let job = Job::new(echo).on(protocol);
        job.mock.push([say("No.").stop(Stop::Refusal)]);
        let ended = job.run("--output out --concurrency 1", documents(0..3)).with_status(1);
        assert_eq!(ended.stdout, "");
        assert_eq!(outcomes(&job.output()), [all(0..1, "refused"), all(1..3, "value")].concat());

        let ended = job.run("--output out --concurrency 1", documents(0..4)).with_status(0);
        assert_has(&ended.stderr, "2 extracted, 0 failed, 2 skipped");
        assert_eq!(outcomes(&job.output()), all(0..4, "value"));
        assert_eq!(job.sent()[3..], ["text 0", "text 3"]);
    }
}

#[test]
fn a_document_whose_text_has_changed_is_extracted_again() {
    let job = Job::new(echo);
    let with_first = |text| format!("{}\n{}", json!({"id": 0, "text": text}), documents(1..3));
    job.run("--output out", with_first("old")).with_status(0);
    let old = job.output();
    let ended = job.run("--output out", documents(0..3)).with_status(0);
    assert_has(&ended.stderr, "1 extracted, 0 failed, 2 skipped");
    assert_eq!(outcomes(&job.output()), all(0..3, "value"));

    // A run that was killed before its end leaves both lines.
    fs::write(job.path("out"), old + job.output().lines().last().unwrap()).unwrap();
    assert_has(&job.run("--output out", documents(0..3)).with_status(0).stderr, "3 skipped");
    assert_eq!(outcomes(&job.output()), all(0..3, "value"));

    job.mock.push([say("No.").stop(Stop::Refusal)]);
    job.run("--output out", with_first("new")).with_status(1);
    assert_eq!(outcomes(&job.output()), [all(0..1, "refused"), all(1..3, "value")].concat());
}

#[test]
fn values_for_another_schema_are_refused_and_kept() {
    let job = Job::new(echo);
    let unhashed = job.run("", documents(0..2)).stdout;
    job.run("--output out", documents(0..2)).with_status(0);
    let hashed = job.output();
    // Files hold this hash, so every release must give the same.
    assert!(
        parse(&hashed).iter().any(|line| line["hash"] == "a3ee69a438b772-822beb0d172987"),
        "{hashed}"
    );
    for (results, schema, status) in [
        (&hashed, SCHEMA.replace("\n ", ""), 0),
        (&hashed, SCHEMA.replace("Café", "In capitals"), 2),
        (&unhashed, SCHEMA.replace("Café", "In capitals"), 0),
        (&unhashed, SCHEMA.replace("string", "integer"), 2),
    ] {
        fs::write(job.path("out"), results).unwrap();
        fs::write(job.path("schema.json"), schema).unwrap();
        let ended = job.run("--output out", documents(0..2)).with_status(status);
        assert_eq!(ended.stderr.contains("line 1 has a value for another schema"), status == 2);
        assert_eq!((&job.output(), job.sent().len()), (results, 4));
    }
}

#[test]
fn bad_and_repeated_lines_are_not_doubled_by_a_rerun() {
    let job = Job::new(echo);
    let input = documents(0..1) + "bad\n" + &documents(0..1);
    job.run("--output out --concurrency 1", input.clone()).with_status(1);
    let first = job.output();
    job.run("--output out --concurrency 1", input).with_status(1);
    assert_eq!((first.lines().count(), job.output(), job.sent().len()), (3, first, 1));
}

#[test]
fn a_last_line_torn_at_any_byte_is_repaired() {
    let job = Job::new(echo);
    let input = documents(0..1) + r#"{"id":"é","text":"🌍"}"#;
    job.run("--output out --concurrency 1", input.clone()).with_status(0);
    let whole = job.output();
    let start = whole.find('\n').unwrap() + 1;
    for end in start..whole.len() {
        fs::write(job.path("out"), &whole.as_bytes()[..end]).unwrap();
        let before = job.sent().len();
        job.run("--output out", input.clone()).with_status(0);
        assert_eq!(job.output(), whole);
        let lacks_only_its_end = end == whole.len() - 1;
        assert_eq!(job.sent().len() - before, usize::from(!lacks_only_its_end));
    }
}

#[test]
fn a_signal_loses_nothing_that_was_written() {
    for (signal, status) in [("-INT", Some(130)), ("-KILL", None)] {
        let job = Job::new(|request| match request.index {
            5 => Reply::new().take(1).end(End::Stall),
            _ => echo(request),
        });
        let mut running = job.start("--output out --concurrency 1");
        running.send(&documents(0..9));
        eventually("the stalled request", || job.sent().len() == 6);

        let second = job.run("--output out", documents(0..9)).with_status(2);
        assert_has(&second.stderr, "another run is writing it");

        let kill = format!("kill {signal} {}", running.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        let ended = running.wait();
        assert_eq!(ended.status, status);
        assert_eq!(ended.stderr.contains("5 extracted"), status.is_some());
        assert_eq!(outcomes(&job.output()), all(0..5, "value"));

        job.run("--output out", documents(0..9)).with_status(0);
        assert_eq!((outcomes(&job.output()), job.sent().len()), (all(0..9, "value"), 10));
    }
}

#[test]
fn a_rerun_locks_its_copy_and_keeps_links_and_permissions() {
    let job = Job::new(echo);
    job.run("--output out", documents(0..1)).with_status(0);
    fs::set_permissions(job.path("out"), PermissionsExt::from_mode(0o640)).unwrap();
    symlink("out", job.path("link")).unwrap();
    let mut running = job.start("--output link");
    running.send(&documents(0..2));
    eventually("the new line", || job.output().contains("text 1"));
    assert_has(&job.run("--output out", "").with_status(2).stderr, "another run");
    assert!(job.path("link").is_symlink());
    assert_eq!(fs::metadata(job.path("out")).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn results_that_a_shell_or_editor_saved_are_read_back() {
    let job = Job::new(echo);
    let earlier = job.run("", documents(0..2)).stdout;
    for saved in saved_forms(&earlier) {
        fs::write(job.path("out"), saved).unwrap();
        assert_has(&job.run("--output out", documents(0..3)).with_status(0).stderr, "2 skipped");
        assert_eq!(outcomes(&job.output()), all(0..3, "value"));
    }
}

#[test]
fn a_file_that_holds_something_else_is_left_as_it_is() {
    let job = Job::new(echo);
    let input = documents(0..1);
    let damaged = "{\"id\":1,\"val\n{\"id\":2,\"value\":3}\n";
    for content in [&input, input.trim_end(), "my notes", damaged] {
        fs::write(job.path("out"), content).unwrap();
        let ended = job.run("--output out", input.clone()).with_status(2);
        assert_has(&ended.stderr, "line 1 is not a result");
        assert_eq!(job.output(), content);
    }
    assert_eq!(fs::read_dir(job.path("")).unwrap().count(), 2, "a copy was left behind");
    assert_has(&job.run("--output .", "").with_status(2).stderr, "not a regular file");
    assert_has(&job.run("--output no/out", "").with_status(2).stderr, "cannot use no/out");
    assert_eq!(job.mock.connections(), 0);
}

#[test]
fn documents_that_failed_before_do_not_keep_a_rerun_from_new_ones() {
    let job = Job::new(|request| match document(request)[5..].parse::<u64>().unwrap() {
        id if id < 100 && id % 4 == 0 => Reply::raw(400, "Not this one."),
        _ => echo(request),
    });
    let ended = job.run("--output out", documents(0..100)).with_status(1);
    assert_has(&ended.stderr, "75 extracted, 25 failed");
    let ended = job.run("--output out", documents(0..150)).with_status(1);
    assert_has(&ended.stderr, "50 extracted, 25 failed, 75 skipped");
}

#[test]
fn a_server_that_rejects_everything_stops_a_rerun_too() {
    let job = Job::new(|_| Reply::raw(400, "No."));
    for sent_so_far in [3, 3 + 6] {
        job.run("--output out --concurrency 1 --max-failures 3", documents(0..50)).with_status(3);
        assert_eq!(job.sent().len(), sent_so_far);
    }
}

#[test]
fn the_copy_that_a_killed_run_leaves_is_removed_by_the_next() {
    let job = Job::new(echo);
    let line = |id| format!("{}\n", json!({"id": id, "value": {"said": ""}}));
    let results: String = (0..50_000).map(line).collect();
    fs::write(job.path("out"), &results).unwrap();
    let files = || fs::read_dir(job.path("")).unwrap().count();
    let running = job.start("--output out");
    eventually("the copy", || files() == 3);
    drop(running);
    assert_eq!(files(), 3);
    job.run("--output out", "").with_status(0);
    assert_eq!(files(), 2);
    assert!(job.output() == results);
}
