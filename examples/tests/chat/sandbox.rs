use std::process::Command;

use agentkit_mock::Reply;
use serde_json::json;

use crate::{
    fixture::{Desk, assert_has, bash, say, task},
    terminal::Terminal,
};

#[test]
#[ignore = "needs bubblewrap"]
fn commands_are_confined_by_default_even_with_yes() {
    let desk = Desk::new([bash("rm -r ../notes; cp ../lib/a ../lib/b; : > inside"), say("Done.")]);
    for file in ["notes/plan", "lib/a", "ws/a"] {
        desk.put(file, "text");
    }
    let mut chat = Command::new(crate::program::example("chat"));
    chat.args(["--root", "ws", "--yes", "--add-dir", "lib", "Go"]).current_dir(&desk.dir);
    assert!(chat.env_clear().envs(desk.variables()).output().unwrap().status.success());
    for file in ["notes/plan", "lib/b", "ws/inside"] {
        assert!(desk.get(file).is_some(), "{file}");
    }
}

#[test]
fn only_the_user_lets_a_command_out_of_the_sandbox() {
    let outside = || Reply::new().call("Bash", json!({"command": ": > made", "unsandboxed": true}));
    let desk = Desk::new([outside(), say("Done.")]);
    desk.run("--root . --sandbox --yes --allow Bash Go").ok();
    assert_has(&desk.mock.last().results()[0], "--no-sandbox");
    assert_eq!(desk.get("made"), None);

    let by_task = vec![task("Do it."), outside(), say("Made."), say("Done.")];
    for replies in [vec![outside(), say("Done.")], by_task] {
        let desk = Desk::new(replies);
        let mut terminal = Terminal::open(&desk, "--root . --sandbox --yes", "1");
        assert_has(&terminal.type_in("Go\r"), "It runs outside the sandbox");
        assert_has(&terminal.type_in("y\r"), "Done.");
        assert!(desk.get("made").is_some());
    }
}
