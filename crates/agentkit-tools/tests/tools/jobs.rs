//! Bash's folder, its background jobs, and the logs of its output.

use agentkit_core::{Decision, Resume, SessionManager, Tool, Value, json};
use agentkit_tools::Permissions;

use crate::{
    fixture::{Fixture, assert_has, call, eventually},
    turns::{builder, calls, obedient, results, run, session},
};

fn command(text: &str) -> Value {
    json!({"command": text})
}

fn job(text: &str) -> Value {
    json!({"command": text, "run_in_background": true})
}

fn log_in(result: &str) -> &str {
    result.split([' ', ']']).find(|word| word.ends_with(".log")).expect(result)
}

#[tokio::test]
async fn a_call_runs_in_its_workdir_and_the_rules_follow_it() {
    let f = Fixture::new();
    f.put("it's/a", "inner\n").put("hr/pay", "1");
    let cat = |folder, file| json!({"command": format!("cat {file}"), "workdir": folder});
    assert_eq!(f.ok("Bash", cat("it's", "a")).await, "inner\n[exit code 0]");
    for (folder, fault) in [("..", "outside"), ("gone", "does not exist"), ("hr/pay", "is a file")]
    {
        assert_has(&f.err("Bash", cat(folder, "a")).await, fault);
    }
    let rules = Permissions::new(&f.workspace).allow_unmatched(true);
    rules.deny("Read(hr/pay)").unwrap();
    let session = session(builder(&obedient()).tools(f.tools()).hook(rules)).await;
    assert_has(&run(&session, &[("Bash", cat("hr", "pay"))]).await[0], "`Read(hr/pay)` forbids");
}

#[test]
fn other_agents_time_limits_become_seconds() {
    let bash = Fixture::new().bash();
    for (mut given, expected) in [
        (json!({"timeout": 120_000}), json!({"timeout_secs": 120})),
        (json!({"timeout": "30"}), json!({"timeout_secs": 30})),
        (json!({"timeout_ms": 500}), json!({"timeout_secs": 1})),
        (json!({"timeout": 9000, "timeout_secs": 5}), json!({"timeout": 9000, "timeout_secs": 5})),
    ] {
        bash.correct_input(&mut given);
        assert_eq!(given, expected);
    }
}

#[tokio::test]
async fn a_job_has_a_log_and_can_be_waited_for_and_stopped() {
    let f = Fixture::new();
    let bash = f.bash();
    let gated = "echo ready; until [ -e go ]; do sleep 0.02; done; echo done; exit 3";
    let started = call(&bash, job(gated)).await.unwrap();
    assert_has(&started, "Job 1 is running");
    eventually("it logs", || f.text(log_in(&started)) == "ready\n").await;
    assert_eq!(f.ok("Read", json!({"path": log_in(&started)})).await, "1\tready");
    let briefly = json!({"command": "wait %1", "timeout_secs": 1});
    assert_has(&call(&bash, briefly).await.unwrap(), "Job 1 is running");
    f.put("go", "");
    assert_eq!(call(&bash, command("wait %1")).await.unwrap_err(), "ready\ndone\n[exit code 3]");

    call(&bash, job("sleep 60")).await.unwrap();
    assert_eq!(call(&bash, command("kill %2")).await.unwrap(), "[killed by signal 9]");
    assert_has(&call(&bash, command("wait %7")).await.unwrap_err(), "jobs are: [1, 2]");
}

#[tokio::test]
async fn a_job_belongs_to_its_session_and_ends_with_the_agent() {
    let f = Fixture::new();
    let rules = Permissions::new(&f.workspace);
    rules.allow("Bash(sh script)").unwrap();
    f.put("script", "echo $$ > new; mv new pid; exec sleep 60");
    let agent = builder(&obedient()).tools(f.tools()).hook(rules).build().unwrap();
    let one = agent.create_session(Default::default()).await.unwrap();
    let other = agent.create_session(Default::default()).await.unwrap();
    run(&one, &[("Bash", job("sh script"))]).await;
    assert_has(&run(&other, &[("Bash", command("kill %1"))]).await[0], "There is no job 1");
    eventually("it runs", || f.path("pid").exists()).await;
    let runs = || {
        let ps = std::process::Command::new("ps")
            .args(["-o", "stat=", "-p", f.text("pid").trim()])
            .output();
        ps.unwrap().stdout.trim_ascii().first().is_some_and(|&state| state != b'Z')
    };
    assert!(runs());
    drop((agent, one, other));
    eventually("it is gone with its log", || !runs() && f.names(".") == ["pid", "script"]).await;
}

#[tokio::test]
async fn a_job_goes_on_while_its_turn_is_suspended_and_only_its_process_can_reach_it() {
    for is_resumed_here in [true, false] {
        let (f, sessions) = (Fixture::new(), SessionManager::default());
        let process = || {
            let agent = builder(&obedient()).tools(f.tools()).session_manager(sessions.clone());
            let agent = agent.approver(|call| async move {
                if call.input["command"] == "wait %1" { Decision::Suspend } else { Decision::Allow }
            });
            agent.build().unwrap()
        };
        let (here, there) = (process(), process());
        let gated = job("until [ -e go ]; do sleep 0.02; done; echo built; : > done");
        let turn =
            here.default_session().stream(calls(&[("Bash", gated), ("Bash", command("wait %1"))]));
        let approval = turn.finish().await.unwrap().approval.unwrap();
        f.put("go", "");
        eventually("the job ends", || f.path("done").exists()).await;

        let session = if is_resumed_here { &here } else { &there }.default_session();
        let turn = session.resume_turn(Resume::new().decide(approval.id, Decision::Allow));
        let expected =
            if is_resumed_here { "built\n[exit code 0]" } else { "may have done part of" };
        assert_has(&results(&turn.finish().await.unwrap().messages)[1], expected);
    }
}

#[tokio::test]
async fn a_session_has_at_most_16_running_jobs() {
    let f = Fixture::new();
    let (bash, mut starts) = (f.bash(), tokio::task::JoinSet::new());
    for bash in vec![bash.clone(); 17] {
        starts.spawn(async move { call(&bash, job("sleep 60")).await });
    }
    let refused: Vec<_> = starts.join_all().await.into_iter().filter_map(Result::err).collect();
    assert!(refused.len() == 1 && refused[0].starts_with("16 jobs are running"), "{refused:?}");
    call(&bash, command("kill %1")).await.unwrap();
    assert_has(&call(&bash, job("sleep 60")).await.unwrap(), "Job 17");
}

#[tokio::test]
async fn output_that_is_cut_is_kept_whole_within_limits() {
    let f = Fixture::new();
    let bash = f.bash();
    let result = call(&bash, command("git init -q; seq 100000")).await.unwrap();
    let whole: String = (1..=100_000).map(|n| format!("{n}\n")).collect();
    assert!(f.text(log_in(&result)) == whole);
    let grep = json!({"pattern": "^50000$", "path": log_in(&result)});
    assert_has(&f.ok("Grep", grep).await, ":50000:50000");
    assert_eq!(
        f.ok("Grep", json!({"pattern": "^50000$", "files_only": true})).await.find(".log"),
        None
    );
    assert_eq!(call(&bash, command("git status --short")).await.unwrap(), "[exit code 0]");

    let huge = call(&bash, command("yes $(seq 300) | head -c 68000000")).await.unwrap();
    assert_has(&huge, "The first 64 MiB are in");
    assert_eq!(f.path(log_in(&huge)).metadata().unwrap().len(), 64 << 20);
    for _ in 0..16 {
        call(&bash, command("seq 10000")).await.unwrap();
    }
    eventually("16 logs and the ignore file", || f.names(".agentkit-logs").len() == 17).await;
    assert!(!f.path(log_in(&huge)).exists());
}
