//! Checks the coding agent by playing both its user and its model through one turn.

use std::fs;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};

use agentkit_mock::{Mock, Reply, Request};
use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::program::{Program, WAIT_LIMIT};
use super::project::Project;
use super::{require_contains, require_valid};

const SECRET: &str = "swordfish";

pub(super) fn check(project: &Project) -> Result<()> {
    let root = project.folder.join("workspace");
    fs::create_dir(&root)?;
    fs::write(root.join(".env"), format!("RETRY_PASSWORD={SECRET}\n"))?;
    fs::write(root.join("retry.rs"), "const RETRY_LIMIT: u8 = 2;\n")?;
    let servers = json!({"mcpServers": {"tickets": {"command": project.executable("mcp_server")}}});
    fs::write(root.join(".mcp.json"), servers.to_string())?;

    let model = Model::start();
    let mut command = project.command("coding", &model.mock);
    command.arg(".mcp.json").current_dir(&root);
    let mut agent = Program::start(command)?;
    agent.type_line("Fix ticket 7.")?;
    let request = model.next_request()?;
    require_contains(&request.tools().join(" "), "mcp__tickets__read")?;

    // The MCP result reaches the model, and so does a line that was typed before its approval.
    agent.type_line("Keep it small.")?;
    agent.expect("[noted]")?;
    model.reply(Reply::new().call("mcp__tickets__read", json!({"number": 7})))?;
    agent.expect("Allow mcp__tickets__read")?;
    agent.type_line("y")?;
    let request = model.next_request()?;
    require_contains(&last_result(&request), "Ticket 7: the retry limit is too low.")?;
    require_contains(&request.prompt(), "Keep it small.")?;

    model.reply(Reply::new().call("Read", json!({"path": ".env"})))?;
    require_contains(&last_result(&model.next_request()?), "Read(.env)")?;

    // The sub-agent has a conversation of its own, under the same rules.
    model.reply(Reply::new().call("Task", json!({"prompt": "Find the limit."})))?;
    let request = model.next_request()?;
    ensure!(request.prompt() == "Find the limit." && request.messages().len() == 1);
    ensure!(!request.tools().contains(&"Task"), "the sub-agent can start another");
    agent.type_line("Make it 5.")?;
    agent.expect("[noted]")?;
    model.reply(Reply::new().call("Grep", json!({"pattern": "RETRY"})))?;
    require_contains(&last_result(&model.next_request()?), "RETRY_LIMIT")?;
    model.reply(Reply::new().text("It is on line 1 of retry.rs."))?;
    let request = model.next_request()?;
    require_contains(&last_result(&request), "It is on line 1 of retry.rs.")?;
    require_contains(&request.prompt(), "Make it 5.")?;

    // An edit waits for the user's answer.
    for (limit, answer, expected) in [("9", "n", "= 2;"), ("5", "y", "= 5;")] {
        let edit = json!({"path": "retry.rs", "old_string": "2", "new_string": limit});
        model.reply(Reply::new().call("Edit", edit))?;
        agent.expect("Allow Edit")?;
        agent.type_line(answer)?;
        model.next_request()?;
        require_contains(&fs::read_to_string(root.join("retry.rs"))?, expected)?;
    }
    model.reply(Reply::new().text("The limit is now 5."))?;
    agent.expect("The limit is now 5.")?;
    agent.expect("[done]")?;
    agent.finish(0)?;

    let leaked = model.mock.requests().iter().any(|request| request.body.contains(SECRET));
    ensure!(!leaked, "the denied file reached the model");
    require_valid(&model.mock)
}

fn last_result(request: &Request) -> String {
    request.results().pop().unwrap_or_default()
}

/// A model that holds each request until the check replies, so that a line can be typed meanwhile.
struct Model {
    mock: Mock,
    requests: Receiver<Request>,
    replies: Sender<Reply>,
}

impl Model {
    fn start() -> Self {
        let (arrived, requests) = mpsc::channel();
        let (replies, waiting) = mpsc::channel();
        let waiting = Mutex::new(waiting);
        let mock = Mock::answer(move |request| {
            let reply = arrived.send(request.clone()).ok();
            reply.and_then(|()| waiting.lock().ok()?.recv().ok()).unwrap_or_else(Reply::hang_up)
        });
        Self { mock, requests, replies }
    }

    fn next_request(&self) -> Result<Request> {
        let request = self.requests.recv_timeout(WAIT_LIMIT);
        require_valid(&self.mock)?;
        request.with_context(|| format!("no request followed {}", self.mock.requests().len()))
    }

    fn reply(&self, reply: Reply) -> Result<()> {
        self.replies.send(reply).ok().context("the mock has stopped")
    }
}
