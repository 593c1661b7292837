//! Checks the coding agent by playing its model, and its user or their editor.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};

use agentkit_mock::{Mock, Reply, Request};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::program::{Program, WAIT_LIMIT};
use super::project::Project;
use super::{require_contains, require_valid};

const SECRET: &str = "swordfish";
const TICKET: &str = "Ticket 7: the retry limit is too low.";

pub(super) fn check_terminal(project: &Project) -> Result<()> {
    let root = workspace(project, "terminal")?;
    let servers = json!({"mcpServers": {"tickets": {"command": project.executable("mcp_server")}}});
    fs::write(root.join(".mcp.json"), servers.to_string())?;
    let model = Model::start();

    // The project's server starts only if the user agrees.
    for trust in ["n", "y"] {
        let mut command = project.command("coding", &model.mock);
        command.current_dir(&root);
        let mut agent = Program::start(command)?;
        agent.expect("start the MCP server tickets")?;
        agent.type_line(trust)?;
        agent.type_line("Fix ticket 7.")?;
        let has_server = model.next_request()?.tools().contains(&"mcp__tickets__read");
        ensure!(has_server == (trust == "y"), "after {trust:?}, a server: {has_server}");
        if has_server {
            work(&model, &root, |tool, is_allowed| {
                agent.expect(&format!("Allow {tool}"))?;
                agent.type_line(if is_allowed { "y" } else { "n" })
            })?;
        }
        model.reply(Reply::new().text("That is all."))?;
        agent.expect("That is all.")?;
        agent.finish()?;
    }
    Ok(())
}

pub(super) fn check_editor(project: &Project) -> Result<()> {
    let (root, model) = (workspace(project, "editor")?, Model::start());
    let mut command = project.command("coding", &model.mock);
    command.arg("--acp");
    let mut editor = Editor(Program::start(command)?);
    editor.send(json!({"id": 1, "method": "initialize", "params": {"protocolVersion": 1}}))?;
    editor.receive(|message| message["result"]["protocolVersion"] == 1)?;

    let program = project.executable("mcp_server");
    let server = json!({"name": "tickets", "command": program, "args": [], "env": []});
    let params = json!({"cwd": root, "mcpServers": [server]});
    editor.send(json!({"id": 2, "method": "session/new", "params": params}))?;
    let session = editor.receive(|message| message["result"]["sessionId"].is_string())?;
    let prompt = json!([{"type": "text", "text": "Fix ticket 7."}]);
    let params = json!({"sessionId": session["result"]["sessionId"], "prompt": prompt});
    editor.send(json!({"id": 3, "method": "session/prompt", "params": params}))?;

    model.next_request()?;
    work(&model, &root, |_, is_allowed| {
        let asked = editor.receive(|message| message["method"] == "session/request_permission")?;
        let kind = if is_allowed { "allow_once" } else { "reject_once" };
        let mut options = asked["params"]["options"].as_array().into_iter().flatten();
        let option = options.find(|option| option["kind"] == kind).context("no such option")?;
        let outcome = json!({"outcome": "selected", "optionId": option["optionId"]});
        editor.send(json!({"id": asked["id"], "result": {"outcome": outcome}}))
    })?;
    model.reply(Reply::new().text("Done."))?;
    editor
        .receive(|message| message["params"]["update"]["sessionUpdate"] == "agent_message_chunk")?;
    editor.receive(|message| message["result"]["stopReason"] == "end_turn")?;
    editor.0.finish()
}

/// A project with a secret in it, and another beside it.
fn workspace(project: &Project, name: &str) -> Result<PathBuf> {
    let root = project.folder.join(name).join("root");
    fs::create_dir_all(&root)?;
    fs::write(root.join("../secret"), SECRET)?;
    fs::write(root.join(".env"), format!("RETRY_PASSWORD={SECRET}\n"))?;
    fs::write(root.join("retry.rs"), "const RETRY_LIMIT: u8 = 2;\n")?;
    Ok(root)
}

/// The calls of one turn. `decide` answers the question about a tool's call.
fn work(
    model: &Model,
    root: &Path,
    mut decide: impl FnMut(&str, bool) -> Result<()>,
) -> Result<()> {
    let mut call = |tool: &str, input: Value, decision: Option<bool>| {
        model.reply(Reply::new().call(tool, input))?;
        decision.map_or(Ok(()), |is_allowed| decide(tool, is_allowed))?;
        anyhow::Ok(model.next_request()?.results().pop().unwrap_or_default())
    };
    require_contains(&call("mcp__tickets__read", json!({"number": 7}), Some(true))?, TICKET)?;
    require_contains(&call("Grep", json!({"pattern": "RETRY"}), None)?, "RETRY_LIMIT")?;

    for (limit, is_allowed, expected) in [("9", false, "= 2;"), ("5", true, "= 5;")] {
        let edit = json!({"path": "retry.rs", "old_string": "2", "new_string": limit});
        call("Edit", edit, Some(is_allowed))?;
        require_contains(&fs::read_to_string(root.join("retry.rs"))?, expected)?;
    }

    // Even a command that the user allows stays in the sandbox.
    let script = "touch made ../escaped; cat ../secret .env; echo \"key=$AGENTKIT_API_KEY.\"";
    fs::write(root.join("build.sh"), script)?;
    require_contains(&call("Bash", json!({"command": "sh build.sh"}), Some(true))?, "key=.")?;
    ensure!(root.join("made").exists(), "the command could not write in the project");
    ensure!(!root.join("../escaped").exists(), "the command wrote outside the project");
    ensure!(!model.mock.last().body.contains(SECRET), "a secret reached the model");
    Ok(())
}

struct Editor(Program);

impl Editor {
    fn send(&mut self, mut message: Value) -> Result<()> {
        message["jsonrpc"] = "2.0".into();
        self.0.type_line(&message.to_string())
    }

    /// Skips the agent's messages up to a wanted one. Any line that is no message is a fault.
    fn receive(&self, is_wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        loop {
            let message: Value = serde_json::from_str(&self.0.expect("")?)?;
            ensure!(message["error"].is_null(), "the agent answered {message}");
            if is_wanted(&message) {
                return Ok(message);
            }
        }
    }
}

/// A model that holds each request until the check replies.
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
