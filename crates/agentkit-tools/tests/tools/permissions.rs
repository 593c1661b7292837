//! Permission rules for files and tools, and the files that hold them.
#![cfg(feature = "permissions")]

use agentkit_core::{Decision, ErrorKind, FunctionTool, Resume, SubAgent, Value, json};
use agentkit_tools::{NestedInstructions, Permissions, Workspace};

use self::Fate::{Asked, Denied, Ran};
use crate::{
    fixture::{Fixture, assert_has},
    turns::{builder, calls, obedient, offers, results, run, session},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Ran,
    Asked,
    Denied,
}

/// Rules whose first character says what they do: `+` allows, `?` asks and `-` denies.
pub fn rules(f: &Fixture, rules: &[&str]) -> Permissions {
    let permissions = Permissions::new(&f.workspace);
    for rule in rules {
        match rule.split_at(1) {
            ("+", rule) => permissions.allow(rule).unwrap(),
            ("?", rule) => permissions.ask(rule).unwrap(),
            (_, rule) => permissions.deny(rule).unwrap(),
        }
    }
    permissions
}

/// What happens to a call. The tool is a stand-in with side effects, so nothing really runs.
pub async fn fate(permissions: &Permissions, tool: &str, input: Value) -> Fate {
    let schema = json!({"type": "object"});
    let stand_in = FunctionTool::raw(tool, "", schema, |_, _| async { Ok("ran") });
    let hook = permissions.clone().on_ask(|_| async { Decision::Deny("was asked".into()) });
    let agent = builder(&obedient()).tool(stand_in).hook(hook).build().unwrap();
    let summary = agent.stream(calls(&[(tool, input)])).finish().await.unwrap();
    match results(&summary.messages).remove(0) {
        result if result == "ran" => Ran,
        result if result.contains("was asked") => Asked,
        _ => Denied,
    }
}

#[tokio::test]
async fn path_rules_hold_however_the_path_is_written() {
    let f = Fixture::new();
    f.put(".env", "").put("secrets/key", "").put("src/a.rs", "").put("my\u{A0}keys", "");
    f.put("real.pem", "").link("named", "real.pem").link("src/out", "..").link("safe", "secrets");
    f.link("src/dangling", "../secrets/new").link("to-src", "src");
    let absolute = f.path("secrets/key").to_str().unwrap().to_owned();
    let permissions = rules(
        &f,
        &[
            "-Read(.env)",
            "-Read(./secrets/**)",
            "-Read(my keys)",
            "-Read(cafe\u{301}/**)",
            "-Read(/named)",
            "-Read(~/.agentkit-test/*)",
            "-Edit(/app/[id]/)",
            "-Write(*.lock)",
            &format!("-Edit(/{}/vendor)", f.workspace.root().display()),
            "?Edit(src/*.toml)",
            "+Edit(src/**)",
            "+Read",
        ],
    );
    let cases = [
        ("Read", ".env", Denied),
        ("Read", "deep/er/.env", Denied),
        ("Read", ".env.example", Ran),
        ("Read", "src/../secrets/./key", Denied),
        ("Read", "../ws/secrets/key", Denied),
        ("Read", &absolute, Denied),
        ("Read", "safe/key", Denied),
        ("Read", "src/out/src/out/.env", Denied),
        ("Read", "my keys", Denied),
        ("Read", "my\u{A0}keys", Denied),
        ("Read", "caf\u{E9}/menu", Denied),
        ("Read", "real.pem", Denied),
        ("Read", "~/.agentkit-test/x/y", Denied),
        ("Read", "$HOME/.agentkit-test/x", Denied),
        ("Read", "src/secrets/key", Ran),
        ("Grep", "safe", Denied),
        ("Glob", "", Ran),
        ("Write", ".env", Denied),
        ("Write", "src/dangling", Denied),
        ("Write", "app/[id]/page.tsx", Denied),
        ("Edit", "src/Cargo.lock", Denied),
        ("Edit", "vendor/x", Denied),
        ("Edit", "src/Cargo.toml", Asked),
        ("Write", "src/new/b.rs", Ran),
        ("Write", "src/../b.rs", Asked),
        ("Write", "src/out/b.rs", Asked),
        ("Write", "to-src/b.rs", Asked),
    ];
    for (tool, path, expected) in cases {
        assert_eq!(
            fate(&permissions, tool, json!({"path": path})).await,
            expected,
            "{tool} {path}"
        );
    }
}

#[tokio::test]
async fn a_protected_file_shows_nowhere_even_to_a_sub_agent() {
    let f = Fixture::new();
    f.put(".env", "key SECRET").link("alias", ".env").put("open", "key public");
    f.put("vault/a", "key VAULT").put("sub/x", "").link("sub/AGENTS.md", "../.env");
    let hook = rules(&f, &["-Read(.env)", "?Read(vault/**)", "+Task"]);
    let (provider, grep) = (obedient(), ("Grep", json!({"pattern": "key"})));
    let child = builder(&provider).name("Task").tools(f.tools()).build().unwrap();
    let agent = builder(&provider).tools(f.tools()).tool(SubAgent::new(child, "Helps."));
    let agent = agent.hook(NestedInstructions::new(&f.workspace));
    let session = session(agent.hook(hook.on_ask(|_| async { Decision::Allow }))).await;
    let read = ("read", json!({"file_path": ".env"}));
    let turn = [
        grep.clone(),
        ("Glob", json!({"pattern": "*"})),
        read.clone(),
        ("Grep", json!({"pattern": "key", "path": "vault"})),
        ("Read", json!({"path": "sub/x"})),
        ("Task", json!({"prompt": json!([grep, read]).to_string()})),
    ];
    let results = run(&session, &turn).await;
    assert_eq!(results[..2], ["open:1:key public", "open\nsub/x"]);
    assert_has(&results[2], "the rule `Read(.env)` forbids this");
    assert_eq!(results[3], "vault/a:1:key VAULT");
    assert_has(&f.err("Read", json!({"path": "."})).await, "has: alias, open, sub/");
    assert!(!f.err("Read", json!({"path": "missing"})).await.contains(".env"));
    assert_eq!(provider.requests().len(), 10);
    assert!(!format!("{:?}", provider.requests()).contains("SECRET"));
}

#[tokio::test]
async fn rules_follow_the_agents_calls_whatever_workspace_its_tools_have() {
    let f = Fixture::new();
    f.put("sub/.env", "key SECRET").put("sub/open", "key public");
    let hook = rules(&f, &["-Read(sub/.env)", "?Grep"]);
    for (root, found) in [(".", "sub/open:1:key public"), ("sub", "open:1:key public")] {
        let tools = Workspace::open(f.path(root)).unwrap().tools();
        let session = session(builder(&obedient()).tools(tools).hook(hook.clone())).await;
        let turn = session.stream(calls(&[("Grep", json!({"pattern": "key"}))]));
        let approval = turn.finish().await.unwrap().approval.unwrap();
        let resumed = session.resume_turn(Resume::new().decide(approval.id, Decision::Allow));
        assert_eq!(results(&resumed.finish().await.unwrap().messages), [found]);
    }
}

#[tokio::test]
async fn a_tool_with_another_root_is_judged_by_the_file_that_it_opens() {
    let f = Fixture::new();
    f.put("sub/secret", "SECRET");
    let tools = Workspace::open(f.path("sub")).unwrap().tools();
    let hook = rules(&f, &["-Read(sub/secret)"]).allow_unmatched(true);
    let session = session(builder(&obedient()).tools(tools).hook(hook)).await;
    let turn = [
        ("Read", json!({"path": "secret"})),
        ("Edit", json!({"path": "secret", "old_string": "SECRET", "new_string": "x"})),
        ("Write", json!({"path": "secret", "content": "x"})),
    ];
    for result in run(&session, &turn).await {
        assert_has(&result, "A rule protects secret");
    }
    assert_eq!(f.text("sub/secret"), "SECRET");
}

#[tokio::test]
async fn tool_rules_go_by_deny_then_ask_then_allow() {
    let f = Fixture::new();
    let permissions = rules(
        &f,
        &[
            "+mcp__git",
            "?mcp__git__push",
            "+mcp__git__reset",
            "-mcp__git__reset",
            "+mcp__db__get_*",
            "-mcp__shell__*",
            "+Skill(pdf:*)",
            "+WebFetch",
            "-WebFetch(domain:example.com)",
        ],
    );
    let cases = [
        ("mcp__git__log", Ran),
        ("mcp__git__push", Asked),
        ("mcp__git__reset", Denied),
        ("mcp__git__reset_all", Ran),
        ("mcp__github__log", Asked),
        ("mcp__db__get_row", Ran),
        ("mcp__db__set_row", Asked),
        ("mcp__shell__run", Denied),
        ("Skill", Ran),
        ("WebFetch", Asked),
    ];
    for (tool, expected) in cases {
        assert_eq!(fate(&permissions, tool, json!({"name": "pdf"})).await, expected, "{tool}");
    }
    let lenient = permissions.allow_unmatched(true);
    assert_eq!(fate(&lenient, "other", json!({})).await, Ran);
    assert_eq!(fate(&lenient, "mcp__git__push", json!({})).await, Asked);
}

#[tokio::test]
async fn a_denied_tool_is_hidden_and_a_question_suspends_the_turn() {
    let f = Fixture::new();
    let (provider, permissions) = (obedient(), rules(&f, &["-Bash", "-Edit(b)"]));
    let agent = || builder(&provider).tools(f.tools());
    let write = |path: &str| ("Write", json!({"path": path, "content": "x"}));
    let waiting = session(agent().hook(permissions.clone())).await;
    let turn = waiting.stream(calls(&[("Glob", json!({"pattern": "*"})), write("a")]));
    let approval = turn.finish().await.unwrap().approval.unwrap();
    assert_eq!(approval.tool_use.name, "Write");
    assert_eq!(offers(&provider)[0], ["Read", "Grep", "Glob", "Write", "Edit"]);
    waiting.resume_turn(Resume::new().decide(approval.id, Decision::Allow)).finish().await.unwrap();

    let redirect = permissions.on_ask(move |_| async move { Decision::AllowWith(write("b").1) });
    assert_has(&run(&session(agent().hook(redirect)).await, &[write("c")]).await[0], "Edit(b)");
    assert_eq!(f.names("."), ["a"]);
}

#[tokio::test]
async fn always_allows_that_call_and_no_other() {
    let f = Fixture::new();
    let permissions = rules(&f, &["?Bash(git push:*)"]);
    let bash = |command: &str| ("Bash", json!({"command": command}));
    let write = |path: &str| ("Write", json!({"path": path}));
    let cases = [
        (bash("ls *"), bash("ls -R")),
        (bash("cd a && make >log"), bash("cd a && make >other")),
        (bash(r"find . \( -name '*.o' \) -delete"), bash(r"find . \( -name 'a.o' \) -delete")),
        (bash("$CC x:*"), bash("$CC x y")),
        (write("app/[id]/*.ts"), write("app/i/a.ts")),
        (write("a.txt"), write("sub/a.txt")),
        (("mcp__a__b", json!({})), ("mcp__a__b__c", json!({}))),
    ];
    for ((tool, input), other) in cases {
        assert_eq!(fate(&permissions, tool, input.clone()).await, Asked);
        permissions.allow(&permissions.rule_for(tool, &input).unwrap()).unwrap();
        assert_eq!(fate(&permissions, tool, input.clone()).await, Ran, "{input}");
        assert_eq!(fate(&permissions, other.0, other.1).await, Asked, "{input}");
    }
    assert_eq!(permissions.rule_for("Bash", &bash("ls; git push").1), None);
}

#[tokio::test]
async fn a_projects_allow_rules_wait_for_trust() {
    let f = Fixture::new();
    assert_eq!(Permissions::load(&f.workspace).unwrap().untrusted_rules(), [""; 0]);
    let shared = "\u{FEFF}{ // Ours\r\n\"model\": \"x\", \"permissions\": {\"defaultMode\": \
                  \"bypassPermissions\", \"allow\": [\"Bash(make:*)\",], \"deny\": [\"Bash(rm:*)\"]}}";
    f.put(".claude/settings.json", shared);
    f.put(".claude/settings.local.json", r#"{"permissions": {"ask": ["Bash(make clean)"]}}"#);
    f.put("../own.json", r#"{"permissions": {"allow": ["Bash(du)"]}}"#);
    let permissions = Permissions::load(&f.workspace).unwrap();
    permissions.add_file(f.path("../own.json")).unwrap();
    assert_eq!(permissions.untrusted_rules(), ["Bash(make:*)"]);
    for make in [Asked, Ran] {
        let cases = [("make", make), ("make clean", Asked), ("rm x", Denied), ("du", Ran)];
        for (command, expected) in cases {
            assert_eq!(fate(&permissions, "Bash", json!({"command": command})).await, expected);
        }
        permissions.trust_project();
    }
}

#[test]
fn a_bad_settings_file_gets_an_error_with_its_name_and_the_cause() {
    let f = Fixture::new();
    let denying = |rule: &str| json!({"permissions": {"deny": [rule]}}).to_string();
    let cases = [
        ("{\n\"permissions\": {".into(), "line 2"),
        ("[]".into(), "one JSON object"),
        (r#"{"permissions": {"deny": "Bash"}}"#.into(), "`deny` must be a list of strings"),
        (r#"{"permissions": {"Deny": []}}"#.into(), "must be written `deny`"),
        (r#"{"deny": ["Bash"]}"#.into(), "inside `permissions`"),
        (r#"{"permissions": {"deny": ["Bash"], "deny": []}}"#.into(), "`deny` twice"),
        (r#"{"permissions": {"deny": ["Bash"]}, "permissions": {}}"#.into(), "`permissions` twice"),
        (denying("Bash(rm"), "must end in `)`"),
        (denying("bash(rm:*)"), "the tool's name is `Bash`"),
        (denying("rm -rf"), "write `Tool` or `Tool(pattern)`"),
        (denying("Read()"), "give a pattern"),
        (denying(r"Read(.\private notes\k)"), "write `/` between folders"),
        (denying(r"Read(private\**)"), "write `/` between folders"),
        (denying("Read(a/{b)"), "unclosed"),
    ];
    for (text, cause) in cases {
        f.put(".claude/settings.json", text);
        let error = Permissions::load(&f.workspace).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_has(error.message(), ".claude/settings.json");
        assert_has(error.message(), cause);
    }
}

#[tokio::test]
async fn an_allow_rule_that_cannot_be_read_costs_only_itself() {
    let f = Fixture::new();
    let allow = [
        "Bash(cat <<'END'",
        "first line",
        "END)",
        "Edit(!dist/**)",
        "*",
        "B*",
        "mcp__*",
        "Bash(make)",
    ];
    f.put(".claude/settings.json", json!({"permissions": {"allow": allow}}).to_string());
    let permissions = Permissions::load(&f.workspace).unwrap();
    permissions.trust_project();
    assert_eq!(permissions.warnings().len(), 7);
    for (warning, rule) in permissions.warnings().iter().zip(allow) {
        assert_has(warning, "settings.json`, an allow rule is skipped");
        assert_has(warning, rule);
    }
    assert_eq!(fate(&permissions, "Bash", json!({"command": "make"})).await, Ran);
    assert_eq!(fate(&permissions, "Edit", json!({"path": "a"})).await, Asked);
}

#[tokio::test]
async fn a_restriction_that_is_not_applied_is_named() {
    let f = Fixture::new();
    let settings = json!({
        "hooks": {"PreToolUse": [{"matcher": "Bash"}], "Stop": []},
        "permissions": {"defaultMode": "plan"},
        "sandbox": {"enabled": true, "network": {"allowedDomains": ["*"]}},
    });
    f.put(".claude/settings.local.json", settings.to_string());
    let permissions = Permissions::load(&f.workspace).unwrap().allow_unmatched(true);
    let expected =
        ["hooks (PreToolUse) are not", "`defaultMode: plan` is not", "`allowedDomains` is skipped"];
    assert_eq!(permissions.warnings().len(), expected.len());
    for (warning, part) in permissions.warnings().iter().zip(expected) {
        assert_has(warning, part);
    }
}

#[tokio::test]
async fn deny_rules_protect_what_they_do_in_claude_code() {
    let f = Fixture::new();
    let deny = [
        "Read(secrets/**)",
        "Read(\"private notes/**\")",
        "Read(.env*)",
        "Read(!.env.example)",
        "Read(!README)",
        "Edit(file_path:*.lock)",
        "Grep(pattern:tok*)",
        "deploy(target:prod*)",
    ];
    let settings =
        json!({"permissions": {"deny": deny, "allow": ["Read", "Edit(src/**)", "deploy"]}});
    let permissions = rules(&f, &["-Read(old/.env.example)"]);
    permissions.add_file(f.put("s.json", settings.to_string()).path("s.json")).unwrap();
    let path = |path| json!({"path": path});
    for (tool, input, expected) in [
        ("Read", path("app/secrets/a.txt"), Denied),
        ("Read", path("secrets/README"), Denied),
        ("Read", path("private notes/k"), Denied),
        ("Read", path(".env.local"), Denied),
        ("Read", path("app/.env.example"), Ran),
        ("Read", path("old/.env.example"), Denied),
        ("Edit", path("src/a.lock"), Denied),
        ("Edit", path("app/src/a"), Asked),
        ("Grep", json!({"pattern": "tok"}), Denied),
        ("Grep", json!({"pattern": "key"}), Ran),
        ("deploy", json!({"target": "production"}), Denied),
        ("deploy", json!({"target": "test"}), Ran),
        ("deploy", json!({}), Asked),
    ] {
        assert_eq!(fate(&permissions, tool, input.clone()).await, expected, "{tool} {input}");
    }
}

#[tokio::test]
async fn only_a_rule_that_names_it_allows_a_change_to_a_file_that_grants_power() {
    let f = Fixture::new();
    f.put(".git/config", "").link("alias", ".git");
    let permissions = rules(&f, &["+Edit", "+Edit(.git/**)", "+Edit(./.cargo/config.toml)"]);
    let permissions = permissions.allow_unmatched(true);
    for (path, expected) in [
        (".git/hooks/pre-commit", Asked),
        ("alias/config", Asked),
        ("sub/.GIT/config", Asked),
        (".mcp.json", Asked),
        (".claude/settings.local.json", Asked),
        (".cargo/config.toml", Ran),
        (".gitignore", Ran),
    ] {
        assert_eq!(fate(&permissions, "Write", json!({"path": path})).await, expected, "{path}");
    }
}
