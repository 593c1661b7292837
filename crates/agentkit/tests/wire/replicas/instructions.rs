//! A folder's instructions come again whenever the model can no longer see them.

use agentkit::tools::NestedInstructions;
use agentkit::{QueryOptions, Session, SlidingWindowTruncator, TokenTruncator, json};
use agentkit_mock::{Protocol, Reply};

use super::Site;
use crate::rig::{finish, open, says};

const RULE: &str = "USE TABS";

async fn replica(site: &Site, options: &QueryOptions) -> Session {
    let long = "many words ".repeat(200);
    let files = [("a/AGENTS.md", RULE), ("a/x", "x"), ("a/long", &long), ("long", &long)];
    let workspace = site.workspace(&files);
    let agent = site.replica().await.options(options.clone()).tools(workspace.tools());
    open(agent.hook(NestedInstructions::new(&workspace))).await
}

/// Runs a turn that reads these files and ends with `last`. Returns how often it then sees the rule.
async fn read(site: &Site, session: &Session, paths: &[&str], last: Reply) -> usize {
    let reads = paths.iter().map(|path| Reply::new().call("Read", json!({"path": path})));
    site.rig.mock.push(reads.chain([last]));
    finish(session.stream("Go.")).await;
    site.sent(RULE)
}

#[tokio::test]
async fn after_a_truncators_cut() {
    let policies = [
        QueryOptions::new().context_truncator(TokenTruncator::new().max_message_tokens(3000)),
        QueryOptions::new().context_truncator(SlidingWindowTruncator::new(14)),
    ];
    for options in policies {
        let site = Site::new(Protocol::Claude, []);
        let session = replica(&site, &options).await;
        assert_eq!(read(&site, &session, &["a/x"], says("Done.")).await, 1);
        assert_eq!(read(&site, &session, &["long"; 8], says("Done.")).await, 0);
        assert_eq!(read(&site, &session, &["a/x"], says("Done.")).await, 1);
        let other = replica(&site, &options).await;
        assert_eq!(read(&site, &other, &["a/x"], says("Done.")).await, 1);

        // Within one turn, only a request that makes a cut goes without the text.
        let before = site.rig.request_count();
        read(&site, &other, &["a/long"; 16], says("Done.")).await;
        let requests = site.rig.mock.requests().split_off(before);
        let counts: Vec<_> = requests.iter().map(|r| r.body.matches(RULE).count()).collect();
        assert!(counts.contains(&0), "nothing was cut");
        assert!(
            counts.windows(2).all(|pair| matches!(pair, [1, 1] | [1, 0] | [0, 1])),
            "{counts:?}"
        );
    }
}

#[tokio::test]
async fn after_a_refused_turn_and_after_a_rewind() {
    let site = Site::new(Protocol::Claude, []);
    let session = replica(&site, &QueryOptions::new()).await;
    assert_eq!(read(&site, &session, &["a/x"], Reply::new().refuse("No.")).await, 1);
    assert_eq!(read(&site, &session, &[], says("Done.")).await, 0);
    assert_eq!(read(&site, &session, &["a/x", "a/x"], says("Done.")).await, 1);

    session.rewind(2).await.unwrap();
    assert_eq!(read(&site, &session, &[], says("Done.")).await, 0);
    assert_eq!(read(&site, &session, &["a/x", "a/x"], says("Done.")).await, 1);
}
