//! The `hooks` example.

use agentkit_mock::{Mock, Protocol, Reply};
use serde_json::json;
use tempfile::TempDir;

use crate::process::{assert_has, command, run};

#[test]
fn each_of_the_four_hooks_shows_in_the_requests() {
    for protocol in Protocol::ALL {
        let mock = Mock::script([
            Reply::new().call("order", json!({})),
            Reply::new().text("I guarantee it."),
            Reply::new().text("Yes, for 18 more days."),
        ]);
        let (mut hooks, dir) = (command("hooks"), TempDir::new().unwrap());
        hooks.env("AGENTKIT_BACKEND", protocol.backend()).env("AGENTKIT_BASE_URL", mock.url());
        hooks.env("AGENTKIT_MODEL", "large").env("AGENTKIT_API_KEY", "dummy").current_dir(&dir);
        let ended = run(hooks.args(["Can I return it?", "small"]), "").with_status(0);
        assert_eq!(ended.stdout, "Yes, for 18 more days.\n");

        let (requests, last) = (mock.requests(), mock.last());
        assert_has(&requests[0].body, "within 30 days");
        assert_eq!((last.body.matches("handbook").count(), last.body.contains('@')), (1, false));
        assert_eq!(last.results(), ["A kettle, delivered 12 days ago to [email]"]);
        assert_has(&last.prompt(), "guarantee nothing");
        let models: Vec<_> = requests.iter().map(|request| request.model()).collect();
        assert_eq!(models, ["large", "small", "large"]);
        assert_eq!(ended.stderr, "models: large, small, large\n");
        mock.assert_valid();
    }
}
