//! The `chat` example, from a pipe and from an editor.

use std::{
    fs,
    io::{BufRead, Write},
    process::{Command, Stdio},
};

use agentkit_mock::Reply;
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::{
    Case,
    model::{self, END, Script},
    process::{Process, Usage},
    program,
    rig::Rig,
    text,
};

const USUAL_FILES: usize = 200;
const CALLS_IN_A_ROUND: usize = 6;

pub const CASES: &[Case] = &[
    Case { name: "prompts, with `--json`", size: 30, model: model::talks, run: prompts },
    Case {
        name: "KB of one answer",
        size: 30,
        model: model::long_answer,
        run: |rig, _| one_turn(&mut command(rig)),
    },
    Case {
        name: "rounds of Glob, Grep, Read, Edit, Write and Bash",
        size: 5,
        model: rounds,
        run: |rig, _| one_turn(&mut in_project(rig, USUAL_FILES)?),
    },
    Case {
        name: "files, for one such round",
        size: 2000,
        model: |_| rounds(1),
        run: |rig, files| one_turn(&mut in_project(rig, files)?),
    },
    Case {
        name: "reads in a small window, with summaries",
        size: 20,
        model: |count| model::steps(count, |step| read(step % USUAL_FILES)),
        run: |rig, _| one_turn(in_project(rig, USUAL_FILES)?.args(["--context-window", "24000"])),
    },
    Case {
        name: "parallel tasks",
        size: 5,
        model: tasks,
        run: |rig, _| one_turn(&mut in_project(rig, USUAL_FILES)?),
    },
    Case {
        name: "skills, rules and MCP tools",
        size: 50,
        model: |_| extensions(),
        run: with_extensions,
    },
    Case { name: "prompts over ACP, and a reload", size: 30, model: model::talks, run: editor },
];

fn command(rig: &Rig) -> Command {
    let mut command = rig.command(program::example("chat"));
    command.args(["--store", rig.store]).stdin(Stdio::null());
    command
}

fn one_turn(command: &mut Command) -> Result<Usage> {
    let (printed, usage) = Process::run(command.args(["--session", "chat", &text::prompt(0)]))?;
    let before_usage = printed.lines().nth_back(1);
    ensure!(before_usage.is_some_and(|line| line.ends_with(END)), "the answer is not whole");
    Ok(usage)
}

fn prompts(rig: &Rig, count: usize) -> Result<Usage> {
    let lines: Vec<_> = (0..count).map(text::prompt).collect();
    let input = rig.write("prompts", &lines.join("\n"))?;
    let (printed, usage) = Process::run(command(rig).arg("--json").stdin(input))?;
    ensure!(printed.matches(r#"{"type":"turn_end""#).count() == count, "turns were lost");
    Ok(usage)
}

fn file(number: usize) -> String {
    format!("src/part{}/file{number}.rs", number / 20)
}

fn in_project(rig: &Rig, files: usize) -> Result<Command> {
    for number in 0..files {
        let content = format!("// file {number}\n{}", text::code(number, 6000));
        rig.write(&format!("project/{}", file(number)), &content)?;
    }
    rig.write("project/AGENTS.md", &text::prose(0, 3000))?;
    let commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a";
    let git = rig.command("sh").args(["-c", commit]).current_dir(rig.path("project")).status()?;
    ensure!(git.success(), "git failed");
    fs::create_dir_all(rig.path("home"))?;
    let mut command = command(rig);
    command.args(["--root", "project", "--yes"]);
    Ok(command)
}

fn read(number: usize) -> Reply {
    Reply::new().call("Read", json!({"file_path": file(number)}))
}

fn rounds(count: usize) -> Script {
    model::steps(count * CALLS_IN_A_ROUND, |step| {
        let round = step / CALLS_IN_A_ROUND;
        let (name, input) = match step % CALLS_IN_A_ROUND {
            0 => ("Glob", json!({"pattern": format!("**/file{round}*.rs")})),
            1 => ("Grep", json!({"pattern": format!("^// file {round}$")})),
            2 => return read(round),
            3 => {
                let old = format!("// file {round}\n");
                ("Edit", json!({"file_path": file(round), "old_string": old, "new_string": "//\n"}))
            }
            4 => {
                let content = text::code(step, 3000);
                ("Write", json!({"file_path": format!("new/{round}.rs"), "content": content}))
            }
            _ => ("Bash", json!({"command": format!("wc -l new/{round}.rs | tee -a counts")})),
        };
        Reply::new().call(name, input)
    })
}

fn tasks(count: usize) -> Script {
    let task = |reply: Reply, number| reply.call("Task", json!({"prompt": text::prompt(number)}));
    Box::new(move |number, request| match number {
        0 => (0..count).fold(Reply::new(), task),
        _ if model::has_result(request) => model::answer(number),
        _ => read(number),
    })
}

fn extensions() -> Script {
    model::steps(30, |step| match step % 3 {
        0 => Reply::new().call("Skill", json!({"name": format!("skill{step}")})),
        1 => Reply::new().call("ToolSearch", json!({"query": "takes a note"})),
        _ => Reply::new().call("mcp__notes__note", json!({})),
    })
}

fn with_extensions(rig: &Rig, count: usize) -> Result<Usage> {
    for number in 0..count {
        let about = Value::from(text::prompt(number));
        let skill = format!("---\ndescription: {about}\n---\n{}", text::prose(number, 3000));
        rig.write(&format!("project/.claude/skills/skill{number}/SKILL.md"), &skill)?;
    }
    let rules = |form: fn(usize) -> String| (0..count).map(form).collect::<Vec<_>>();
    let permissions = json!({
        "allow": rules(|number| format!("Bash(program{number} test:*)")),
        "deny": rules(|number| format!("Read(**/private{number}/**)")),
    });
    rig.write("project/.claude/settings.json", &json!({"permissions": permissions}).to_string())?;
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/chat/mcp_server.sh");
    let server = json!({"command": "bash", "args": [script, count.to_string()]});
    rig.write("project/.mcp.json", &json!({"mcpServers": {"notes": server}}).to_string())?;
    one_turn(in_project(rig, USUAL_FILES)?.arg("--trust-project"))
}

fn editor(rig: &Rig, count: usize) -> Result<Usage> {
    rig.write("project/AGENTS.md", &text::prose(0, 3000))?;
    let mut process = Process::start(command(rig).arg("--acp").stdin(Stdio::piped()))?;
    let mut input = process.input.as_ref().context("no input")?;
    let mut output = (&mut process.output).lines();
    // Returns the result, and how many answers ended before it.
    let mut call = |method: &str, params: Value| {
        writeln!(
            input,
            "{}",
            json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        )?;
        let mut answers = 0;
        for line in output.by_ref() {
            let mut message: Value = serde_json::from_str(&line?)?;
            let text = message["params"]["update"]["content"]["text"].as_str();
            answers += usize::from(text.is_some_and(|text| text.ends_with(END)));
            if message["id"] == 1 {
                ensure!(message["error"].is_null(), "{method}: {message}");
                return Ok((message["result"].take(), answers));
            }
        }
        bail!("chat ended early")
    };
    call("initialize", json!({"protocolVersion": 1}))?;
    let mut session = json!({"cwd": rig.path("project"), "mcpServers": []});
    session["sessionId"] = call("session/new", session.clone())?.0["sessionId"].take();
    for number in 0..count {
        let prompt = json!([{"type": "text", "text": text::prompt(number)}]);
        let asked = json!({"sessionId": session["sessionId"], "prompt": prompt});
        ensure!(call("session/prompt", asked)?.1 == 1, "an answer is not whole");
    }
    ensure!(call("session/load", session)?.1 == count, "the reload lost answers");
    process.wait()
}
