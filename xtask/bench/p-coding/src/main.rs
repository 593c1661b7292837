//! The client of `bill-full`: the coding session on real files, with compaction, tool search, a
//! skill, nested instructions, a steered message, and a resume both within a turn and between two.

mod replay;

use std::{fs, path::Path};

use agentkit::{
    Agent, Decision, Event, EventStream, FunctionTool, History, QueryOptions, Resume,
    SessionManager, ToolError, TurnSummary, json, store::MemoryStore,
};
use agentkit_tools::{NestedInstructions, Skills, ToolSearch, Workspace};
use anyhow::{Context, Result, bail, ensure};
use common::{Args, Scenario, Text, coding, drive, trace::Trace};

const TRACKER_TOOLS: usize = 60;
/// Clearing keeps the view small, so the user asks for a summary before this turn.
const COMPACTED_TURN: usize = 6;
const STEERED_TURN: usize = 3;
/// Another agent, as in another process, begins this turn.
const RESUMED_TURN: usize = 4;
/// The call that writes this file waits for an approval, which another agent gets.
const GUARDED_FILE: &str = "src/part5/new8.rs";

const STEERED: &str = "Leave the public names as they are.";
const FOLDER_RULE: &str = "Keep the functions of this folder short.\n";
const SKILL_RULE: &str = "Give each change one line.\n";

fn main() -> Result<()> {
    common::run(async |args| drive(&args, || converse(args.clone())).await)
}

async fn converse(args: Args) -> Result<Text> {
    let steps = match args.route()?.scenario {
        Scenario::CodingFull(steps) => steps,
        Scenario::Trace(number) => return replay::converse(&args, &Trace::load(number)?).await,
        other => bail!("this client does not play {other:?}"),
    };
    let turns = steps / coding::STEPS_PER_TURN;
    let (root, store) = (tempfile::tempdir()?, MemoryStore::new());
    write_project(root.path(), turns)?;
    let new_agent = || agent(&args, root.path(), &store);

    let mut session = new_agent()?.create_session(QueryOptions::new()).await?;
    let mut seen = Seen::default();
    for turn in 0..turns {
        if turn == RESUMED_TURN {
            session = new_agent()?.resume_session(session.id()).await?;
        }
        if turn == COMPACTED_TURN {
            ensure!(!session.compact().await?.is_empty(), "nothing was summarised");
        }
        let steered = (turn == STEERED_TURN).then_some(STEERED);
        let summary = seen.read(session.stream(coding::prompt(turn)), steered).await?;
        if let Some(approval) = summary.approval {
            seen.approvals += 1;
            session = new_agent()?.resume_session(session.id()).await?;
            let resume = Resume::new().decide(approval.id, Decision::Allow);
            seen.read(session.resume_turn(resume), None).await?;
        }
    }
    ensure!(seen.approvals == 1, "the approval is missing");
    check(&session.history().await?, steps)?;
    Ok(seen.text)
}

fn write_project(root: &Path, turns: usize) -> Result<()> {
    let write = |path: &str, text: &str| {
        let path = root.join(path);
        fs::create_dir_all(path.parent().context("no folder")?)?;
        anyhow::Ok(fs::write(path, text)?)
    };
    for turn in 0..turns {
        coding::files(turn).try_for_each(|path| write(&path, &coding::file_text(&path)))?;
        write(&format!("{}/AGENTS.md", coding::folder(turn)), &FOLDER_RULE.repeat(20))?;
    }
    let skill = format!("---\ndescription: Writes release notes\n---\n{}", SKILL_RULE.repeat(100));
    write(&format!("skills/{}/SKILL.md", coding::SKILL), &skill)
}

fn agent(args: &Args, root: &Path, store: &MemoryStore) -> Result<Agent> {
    let workspace = Workspace::open(root)?;
    let tracker = (0..TRACKER_TOOLS).map(|number| {
        let description = format!("Runs the tracker's saved query number {number}");
        let schema = json!({"type": "object", "properties": {}});
        FunctionTool::raw(format!("tracker_query_{number}"), description, schema, |_, _| async {
            Ok::<_, ToolError>("No ticket is open.")
        })
    });
    let agent = p_agentkit::builder(args.backend, &args.base_url)?
        .id("coder")
        .instructions(coding::instructions())
        .session_manager(SessionManager::new(store.clone()))
        .tools(workspace.tools())
        .tools(tracker)
        .hook(Skills::load_from(&workspace, ["skills"]))
        .hook(NestedInstructions::new(&workspace))
        .hook(ToolSearch::new())
        .approver(|call| async move {
            if call.input["path"] == GUARDED_FILE { Decision::Suspend } else { Decision::Allow }
        });
    Ok(agent.build()?)
}

#[derive(Default)]
struct Seen {
    text: Text,
    approvals: usize,
}

impl Seen {
    /// Reads a turn to its end, and steers it at its first result.
    async fn read(
        &mut self,
        mut events: EventStream,
        mut steered: Option<&str>,
    ) -> Result<TurnSummary> {
        while let Some(event) = events.next().await {
            match event? {
                Event::TextDelta { text, .. } => self.text.add(text),
                Event::ToolResult { .. } if let Some(text) = steered.take() => {
                    events.handle().steer(text)?;
                }
                Event::Retry { error, .. } => return Err(error.into()),
                _ => {}
            }
        }
        Ok(events.finish().await?)
    }
}

/// Checks that every call succeeded, and that each feature left its text.
fn check(history: &History, steps: usize) -> Result<()> {
    let results: Vec<_> = history.iter().flat_map(|message| message.tool_results()).collect();
    ensure!(results.len() == coding::calls_before(steps, true), "calls were lost or doubled");
    if let Some(failed) = results.iter().find(|result| result.is_error) {
        bail!("a call of {} failed: {}", failed.name, failed.text());
    }
    let texts = history.iter().map(|message| message.text());
    let all: String = texts.chain(results.iter().map(|result| result.text().into())).collect();
    for wanted in [STEERED, FOLDER_RULE, SKILL_RULE] {
        ensure!(all.contains(wanted), "the history lacks {wanted:?}");
    }
    Ok(())
}
