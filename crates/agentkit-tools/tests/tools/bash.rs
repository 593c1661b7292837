use std::{process::Command, time::Duration};

use agentkit_core::{Value, json};

use crate::fixture::{Fixture, assert_has, call, eventually};

const STUBBORN: &str =
    "trap '' TERM; sleep 60 & echo $$ $! > new; mv new pids; echo so far; sleep 60";

fn run(command: &str) -> Value {
    json!({"command": command})
}

/// Whether a process that the command noted in `pids` still runs. A zombie does not.
fn survivors(f: &Fixture) -> bool {
    f.text("pids").split_whitespace().any(|pid| {
        let state = Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap().stdout;
        state.trim_ascii().first().is_some_and(|&state| state != b'Z')
    })
}

#[tokio::test]
async fn both_streams_arrive_in_order_with_the_exit_code() {
    let f = Fixture::new();
    let error = f.err("Bash", run("echo a; echo b >&2; printf c; exit 3")).await;
    assert_eq!(error, "a\nb\nc\n[exit code 3]");
    assert_eq!(
        f.ok("Bash", run("pwd")).await,
        format!("{}\n[exit code 0]", f.workspace.root().display())
    );
    assert_eq!(f.err("Bash", run("kill -9 $$")).await, "[killed by signal 9]");
    assert_eq!(f.ok("Bash", run("cat")).await, "[exit code 0]");
    assert_has(&f.err("Bash", run(&"#".repeat(3 << 20))).await, "Write it to a file");
}

#[tokio::test]
async fn a_background_child_is_not_waited_for() {
    let f = Fixture::new();
    let output = f.ok("Bash", run("sleep 60 & echo $! > pids; echo started")).await;
    assert!(output.starts_with("started\n[Background processes were killed."), "{output}");
    assert!(output.ends_with("[exit code 0]"));
    eventually("the child is gone", || !survivors(&f)).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_child_in_its_own_session_lives_on_without_holding_the_call() {
    let f = Fixture::new();
    let child = "echo $$ > pids; for _ in $(seq 900); do [ -e stop ] || sleep 0.1; done";
    let command = format!("setsid sh -c '{child}' & until [ -s pids ]; do sleep 0.01; done");
    assert_has(&f.ok("Bash", run(&command)).await, "[exit code 0]");
    assert!(survivors(&f));
    f.put("stop", "");
    eventually("the child ends", || !survivors(&f)).await;
}

#[tokio::test]
async fn a_timeout_kills_the_group_and_keeps_the_output() {
    let f = Fixture::new();
    assert_eq!(
        f.err("Bash", json!({"command": STUBBORN, "timeout_secs": 3})).await,
        "so far\n[Timed out and killed after 3 s. If it needs longer, set `timeout_secs`, up to 3600.]"
    );
    eventually("the group is gone", || !survivors(&f)).await;

    let brief = f.bash().max_timeout(Duration::from_millis(200));
    let error = call(&brief, json!({"command": "yes", "timeout_secs": 1e30})).await.unwrap_err();
    assert_has(&error, "after 0.2 s. That is the longest allowed");
}

#[tokio::test]
async fn dropping_the_call_kills_the_group() {
    let f = Fixture::new();
    tokio::select! {
        result = f.call("Bash", run(STUBBORN)) => panic!("{result:?}"),
        () = eventually("it runs", || f.path("pids").exists() && survivors(&f)) => {}
    }
    eventually("the group is gone", || !survivors(&f)).await;
}

#[tokio::test]
async fn long_output_keeps_its_start_and_end_as_whole_characters() {
    let f = Fixture::new();
    for ascii in ["", "a", "ab"] {
        f.put("a", format!("{ascii}{}{ascii}", "中".repeat(40_000)));
        let output = f.ok("Bash", run("cat a")).await;
        assert!(output.len() <= 40_000 && !output.contains('\u{FFFD}'));
        assert!(output.starts_with(&format!("{ascii}中")));
        assert!(output.ends_with(&format!("中{ascii}\n[exit code 0]")));
        assert_has(&output, &format!("the end of {} bytes", 120_000 + 2 * ascii.len()));
    }
    let output = f.ok("Bash", run("seq 300000")).await;
    assert!(output.starts_with("1\n2\n") && output.ends_with("299999\n300000\n[exit code 0]"));
    f.put("a", [0xFF; 30_000]);
    assert!(f.ok("Bash", run("cat a")).await.len() <= 40_000);
}

const KEYS: [&str; 16] = [
    "AGENTKIT_API_KEY",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_CUSTOM_HEADERS",
    "OPENAI_API_KEY",
    "OPENAI_CUSTOM_HEADERS",
    "AZURE_OPENAI_API_KEY",
    "DEEPSEEK_API_KEY",
    "OPENROUTER_API_KEY",
    "openai_api_key",
    "GITHUB_TOKEN",
    "AWS_SECRET_ACCESS_KEY",
    "PGPASSWORD",
    "DB_PASS",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "npm_config__authToken",
];

/// Runs itself again in a process that has the keys, since a test must not set its own variables.
#[tokio::test]
async fn keys_and_dot_env_stay_out_of_the_shell() {
    if std::env::var_os("HAS_KEYS").is_none() {
        let child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "bash::keys_and_dot_env_stay_out_of_the_shell"])
            .envs(KEYS.map(|name| (name, "sk-made-up")))
            .envs([("HAS_KEYS", "yes"), ("AGENTKIT_MODEL", "small")])
            .env("AGENTKIT_STORE", "postgres://app:sk-made-up@db/app")
            .env("CONNECTION", "Host=db;Password=sk-made-up")
            .envs(["KEYBOARD", "TOKENIZERS_PARALLELISM"].map(|name| (name, "ssh://git@a.test:22")))
            .env_remove("DATABASE_URL")
            .output()
            .unwrap();
        return assert_has(&String::from_utf8_lossy(&child.stdout), "ok. 1 passed");
    }
    let f = Fixture::new();
    f.put(".env", "DATABASE_URL=dev-db\n");
    assert_eq!(f.ok("Bash", run("env | grep -c sk-made-up; true")).await, "0\n[exit code 0]");
    assert_eq!(f.ok("Bash", run("env | grep -c git@a.test")).await, "2\n[exit code 0]");
    let echo = run(r#"echo "[$DATABASE_URL] [$OPENAI_API_KEY] [$AGENTKIT_MODEL] [$EXTRA]""#);
    assert_eq!(f.ok("Bash", echo.clone()).await, "[] [] [small] []\n[exit code 0]");

    let bash = f.bash().pass_env("OPENAI_API_KEY").hide_env("AGENTKIT_MODEL").env("EXTRA", "hush");
    assert_eq!(call(&bash, echo).await.unwrap(), "[] [sk-made-up] [] [hush]\n[exit code 0]");
    assert!(!format!("{bash:?}").contains("hush"));
}

#[tokio::test]
async fn redraws_and_colours_take_no_room_from_a_warning() {
    let f = Fixture::new();
    let bar = r#"for n in $(seq 2000); do printf '\rfetching part %s of 2000' $n; done; echo"#;
    let command = format!(r"{bar}; printf '\033[33mwarning\033[0m: old lock\r\n'; {bar}");
    let last = "fetching part 2000 of 2000\n";
    let expected = format!("{last}warning: old lock\r\n{last}[exit code 0]");
    assert_eq!(f.ok("Bash", run(&command)).await, expected);
}

/// Polls `call` until its command has started, and then blocks the runtime until it has ended.
async fn left_unpolled(f: &Fixture, input: Value) -> Result<String, String> {
    let mut call = std::pin::pin!(f.call("Bash", input));
    tokio::select! {
        result = &mut call => return result,
        () = eventually("it runs", || f.path("pids").exists()) => {}
    }
    let ended = (0..2000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        !survivors(f)
    });
    assert!(ended, "the command still runs");
    call.await
}

#[tokio::test]
async fn the_deadline_holds_while_nobody_polls_the_call() {
    let input = json!({"command": STUBBORN, "timeout_secs": 2});
    assert_has(&left_unpolled(&Fixture::new(), input).await.unwrap_err(), "Timed out");
}

#[tokio::test]
async fn a_command_is_not_held_up_while_nobody_polls_the_call() {
    let input = run("echo $$ > new; mv new pids; sleep 0.2; seq 300000");
    let output = left_unpolled(&Fixture::new(), input).await.unwrap();
    assert!(output.ends_with("300000\n[exit code 0]"));
}
