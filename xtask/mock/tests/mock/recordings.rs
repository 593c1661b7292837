//! The rules against requests that the vendors' own servers judged. `AGENTKIT_STREAMS` names the
//! folder of recordings.

use std::path::{Path, PathBuf};

use agentkit_mock::{Dialect, Protocol, Request, check};
use serde_json::Value;

fn recordings() -> PathBuf {
    let root = std::env::var_os("AGENTKIT_STREAMS").filter(|root| !root.is_empty());
    root.expect("set AGENTKIT_STREAMS to the recordings").into()
}

fn read(path: &Path) -> Option<Value> {
    // Some recordings have placeholders for call ids, which Mistral would refuse for their form.
    let text = std::fs::read_to_string(path).ok()?.replace("call_REDACTED_", "redacted");
    Some(serde_json::from_str(&text).unwrap())
}

/// The cases under `folder` that a server with rules here answered, by its `meta` file.
fn cases(folder: &Path, meta: &str) -> Vec<(Protocol, Dialect, PathBuf)> {
    let mut cases = Vec::new();
    for protocol in Protocol::ALL {
        for case in std::fs::read_dir(folder.join(protocol.backend())).unwrap() {
            let case = case.unwrap().path();
            let dialect = match (read(&case.join(meta)).unwrap()["server"].as_str(), protocol) {
                (Some("anthropic" | "openai"), _) => Dialect::OpenAi,
                (Some("deepseek"), Protocol::Chat) => Dialect::DeepSeek,
                (Some("mistral"), Protocol::Chat) => Dialect::Mistral,
                _ => continue,
            };
            cases.push((protocol, dialect, case));
        }
    }
    cases
}

#[test]
#[ignore = "needs recordings"]
fn requests_that_the_vendors_answered_pass() {
    let (mut checked, mut refused) = (0, Vec::new());
    for (protocol, dialect, case) in cases(&recordings(), "expected.json") {
        for file in ["request.json", "next_request.json"].map(|name| case.join(name)) {
            let Some(body) = read(&file) else { continue };
            checked += 1;
            if let Err(violation) = check(&Request::new(protocol, body), dialect) {
                refused.push(format!("{}: {}", file.display(), violation.message));
            }
        }
    }
    println!("{checked} requests");
    assert!(checked > 0, "AGENTKIT_STREAMS holds no request");
    assert!(refused.is_empty(), "{refused:#?}");
}

#[test]
#[ignore = "needs recordings"]
fn requests_that_the_vendors_refused_for_a_known_rule_are_refused() {
    let known = [
        ("input_schema", 7),
        ("effort level", 12),
        ("Circular reference", 16),
        ("too many", 16),
        ("required following item", 22),
        ("Invalid 'temperature'", 32),
        ("unknown variant", 37),
        ("Thinking mode", 38),
    ];
    let mut checked = 0;
    for (protocol, dialect, case) in cases(&recordings().join("errors"), "meta.json") {
        let error = std::fs::read_to_string(case.join("body")).unwrap();
        let Some((_, rule)) = known.iter().find(|(words, _)| error.contains(words)) else {
            continue;
        };
        let request = Request::new(protocol, read(&case.join("request.json")).unwrap());
        let verdict = check(&request, dialect).map_err(|violation| violation.rule);
        assert_eq!(verdict, Err(*rule), "{}", case.display());
        checked += 1;
    }
    println!("{checked} requests");
    assert!(checked > 0, "AGENTKIT_STREAMS holds no refused request");
}
