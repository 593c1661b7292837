//! Grep against ripgrep, each tool through an agent's turn, and the peak memory of Read and Bash on
//! 2 GB. Needs Linux, `rg`, `git` and bubblewrap.
//!
//! `cargo bench -p agentkit-tools --features permissions [-- TREE]`. The tree defaults to Cargo's
//! downloaded sources. `--turns` in its place times only the turns.

use std::{
    collections::BTreeSet,
    env,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    time::{Duration, Instant},
};

use agentkit_core::{
    Agent, AgentBuilder, Tool, ToolContext, Value, json,
    testing::{ScriptedProvider, ScriptedReply},
};
use agentkit_tools::{Bash, Checkpoints, Grep, Read, Workspace};
use anyhow::{Context, Result, anyhow, ensure};

const MAX_RATIO: f64 = 1.25;
const MAX_MEGABYTES: f64 = 64.0;
const MAX_SANDBOX_MS: f64 = 25.0;
const MAX_UNDO_MS: f64 = 300.0;
/// The time of a model's last reply, in which the last command's changes are looked for.
const PAUSE: Duration = Duration::from_millis(400);
const BIG: usize = 2_000_000_000;
const RUNS: usize = 9;
const SEARCHES: [(&str, bool); 4] = [
    ("EPOLLEXCLUSIVE", false),
    ("unsafe impl", false),
    (r"fn \w+_mut\(", false),
    ("deadlock|livelock", true),
];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let arguments: Vec<_> = env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let tree = match &arguments[..] {
        [flag, tool, root] if flag == "--memory" => return report_memory(tool, root).await,
        [flag] if flag == "--turns" => return Ok(status(time_turns().await?)),
        [tree] => PathBuf::from(tree),
        _ => {
            let home = env::var_os("CARGO_HOME").map(PathBuf::from);
            home.or_else(|| Some(env::home_dir()?.join(".cargo")))
                .context("name a tree")?
                .join("registry/src")
        }
    };
    Ok(status(compare_with_ripgrep(&tree).await? & time_turns().await? & measure_memory()?))
}

/// `cargo xtask bench` takes 2 for a missed target, and any other failure for a fault.
fn status(met: bool) -> ExitCode {
    ExitCode::from(if met { 0 } else { 2 })
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "missed" }
}

async fn call(tool: &impl Tool, input: Value) -> Result<String> {
    let output =
        tool.call(input, ToolContext::default()).await.map_err(|error| anyhow!("{error}"))?;
    Ok(output.content.iter().filter_map(|block| block.as_text()).collect())
}

fn ripgrep(tree: &Path, arguments: &[&str]) -> Result<String> {
    let mut rg = Command::new("rg");
    rg.args(["--no-config", "--hidden", "--glob=!.git", "--no-ignore-global", "--no-require-git"]);
    let output = rg.args(arguments).current_dir(tree).output().context("install ripgrep")?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The path and line number of each match.
fn places(output: &str) -> BTreeSet<(&str, &str)> {
    let parts = output.lines().map(|line| line.trim_start_matches("./").split(':'));
    parts.filter_map(|mut parts| parts.next().zip(parts.next())).collect()
}

fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

async fn compare_with_ripgrep(tree: &Path) -> Result<bool> {
    let files = ripgrep(tree, &["--files"])?;
    let bytes: u64 =
        files.lines().flat_map(|file| fs::metadata(tree.join(file))).map(|m| m.len()).sum();
    println!(
        "Grep against {}: {} files, {} MB, median of {RUNS} alternating runs, target {MAX_RATIO}x",
        ripgrep(tree, &["--version"])?.lines().next().unwrap_or_default(),
        files.lines().count(),
        bytes / 1_000_000
    );
    // With no output limit, both produce every match.
    let grep = Grep::new(&Workspace::open(tree)?.max_output_bytes(usize::MAX));
    let mut all_met = true;
    for (pattern, ignore_case) in SEARCHES {
        let input = json!({"pattern": pattern, "ignore_case": ignore_case});
        let arguments = [if ignore_case { "-ni" } else { "-n" }, pattern, "."];
        let (ours, theirs) = (call(&grep, input.clone()).await?, ripgrep(tree, &arguments)?);
        let (ours, theirs) = (places(&ours), places(&theirs));
        let differing = ours.symmetric_difference(&theirs).count();

        let (mut our_times, mut their_times) = (Vec::new(), Vec::new());
        for _ in 0..RUNS {
            let start = Instant::now();
            call(&grep, input.clone()).await?;
            our_times.push(start.elapsed().as_secs_f64());
            let start = Instant::now();
            ripgrep(tree, &arguments)?;
            their_times.push(start.elapsed().as_secs_f64());
        }
        let (our_time, their_time) = (median(our_times), median(their_times));
        let met = differing == 0 && !ours.is_empty() && our_time <= their_time * MAX_RATIO;
        all_met &= met;
        println!(
            "  {pattern:20} {:6} matches, {differing} differ  {:5.0} ms against {:5.0} ms  {:.2}x  {}",
            ours.len(),
            our_time * 1e3,
            their_time * 1e3,
            our_time / their_time,
            verdict(met)
        );
    }
    Ok(all_met)
}

async fn time_turns() -> Result<bool> {
    println!("A turn of one call with a scripted model, in ms, median of {RUNS}");
    let mut all_met = true;
    for folders in [10, 5000] {
        let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let root = home.path().join("project");
        for folder in (0..folders).map(|n| root.join(format!("{}/{n}", n % 50))) {
            fs::create_dir_all(&folder)?;
            for n in 0..10 {
                let name = if n == 0 { "data.json".into() } else { format!("{n}.rs") };
                fs::write(folder.join(&name), format!("// {folder:?} {name}\n").repeat(10))?;
            }
        }
        fs::write(root.join("a.rs"), "needle\n")?;
        // Folders that have only just changed are searched again by every call.
        tokio::time::sleep(Duration::from_secs(3)).await;
        println!("  {} files", folders * 10);
        let workspace = Workspace::open(&root)?;
        time_file_tools(&workspace).await?;
        all_met &= time_commands(&workspace, home.path()).await?;
    }
    Ok(all_met)
}

async fn time_file_tools(workspace: &Workspace) -> Result<()> {
    let agent = scripted(workspace)?.tools(workspace.file_tools()).build()?;
    let same = json!({"path": "a.rs", "old_string": "needle", "new_string": "needle "});
    for (tool, input, peer) in [
        ("Read", json!({"path": "a.rs"}), "cat a.rs"),
        ("Grep", json!({"pattern": "needle"}), "rg --no-config --hidden -n needle ."),
        ("Glob", json!({"pattern": "a.*"}), "rg --no-config --hidden --files -g 'a.*'"),
        ("Edit", same, "sed -i 's/needle/needle /' a.rs"),
        ("Write", json!({"path": "b.rs", "content": "text"}), "echo text > b.rs"),
    ] {
        let (ours, theirs) =
            (time_turn(&agent, tool, &input, 1).await?, time_shell(workspace, peer)?);
        println!("    {tool:5} {ours:6.1} against {theirs:6.1} for `{peer}`");
    }
    Ok(())
}

async fn time_commands(workspace: &Workspace, home: &Path) -> Result<bool> {
    let (bash, input) =
        (Bash::new(workspace).env("HOME", home), json!({"command": "echo >> a.rs"}));
    let confined = scripted(workspace)?.tool(bash.clone()).build()?;
    let bare = scripted(workspace)?.tool(bash.clone().sandbox(false)).build()?;
    let shell = time_shell(workspace, "echo >> a.rs")?;
    let unconfined = time_turn(&bare, "Bash", &input, 1).await?;
    println!("    Bash  {unconfined:6.1} without the sandbox, against {shell:.1} for a bare shell");
    let (start, first) = (Instant::now(), run_turn(&confined, "Bash", &input, 1).await);
    let session_first = first.map(|()| start.elapsed().as_secs_f64() * 1e3)?;
    let turn_first = time_turn(&confined, "Bash", &input, 1).await?;
    let later = (time_turn(&confined, "Bash", &input, 11).await? - turn_first) / 10.0;
    let sandbox_met = turn_first.max(later) - unconfined <= MAX_SANDBOX_MS;
    println!(
        "    Bash  {turn_first:6.1} in the sandbox, {later:.1} for a turn's further calls, \
         {session_first:.0} for a session's first; target {MAX_SANDBOX_MS} more  {}",
        verdict(sandbox_met)
    );

    let without = time_turn(&bare, "Bash", &input, 5).await?;
    let checkpoints = Checkpoints::in_folder(workspace, home.join("state"));
    let undoable =
        scripted(workspace)?.tool(bash.sandbox(false)).hook(checkpoints.clone()).build()?;
    let start = Instant::now();
    run_turn(&undoable, "Bash", &input, 1).await?;
    let first = start.elapsed().as_secs_f64() * 1e3;
    let hurried = time_turn(&undoable, "Bash", &input, 5).await? - without;
    let cost = time_turns_apart(&undoable, "Bash", &input, 5, PAUSE).await? - without;
    let undone = checkpoints.undo(Some(undoable.default_session().id())).await?;
    ensure!(undone.restored == [Path::new("a.rs")], "nothing was kept");
    println!(
        "    Undo  {cost:6.1} more for a turn of 5 commands, {hurried:.0} with no pause between \
         turns, {first:.0} for the first turn; target {MAX_UNDO_MS}  {}",
        verdict(cost <= MAX_UNDO_MS)
    );
    Ok(sandbox_met && cost <= MAX_UNDO_MS)
}

/// An agent with a deny rule, whose model makes the call that its prompt names, that many times.
fn scripted(workspace: &Workspace) -> Result<AgentBuilder> {
    let agent = Agent::builder().provider(ScriptedProvider::from_fn(|request| {
        let since_prompt = request.messages.iter().rev().take_while(|message| !message.is_prompt());
        let done = since_prompt.flat_map(|message| message.tool_results()).count();
        let prompt = request.messages.iter().rev().find(|message| message.is_prompt());
        let prompt = prompt.map(|prompt| prompt.text()).unwrap_or_default();
        match serde_json::from_str::<(String, Value, usize)>(&prompt) {
            Ok((tool, input, times)) if done < times => ScriptedReply::tool_call(tool, input),
            _ => ScriptedReply::text("Done."),
        }
    }));
    #[cfg(feature = "permissions")]
    let agent = {
        let rules = agentkit_tools::Permissions::new(workspace).allow_unmatched(true);
        rules.deny("Read(secrets/**)")?;
        agent.hook(rules)
    };
    Ok(agent.workspace(workspace.root()))
}

async fn run_turn(agent: &Agent, tool: &str, input: &Value, times: usize) -> Result<()> {
    let turn =
        agent.default_session().stream(json!([tool, input, times]).to_string()).finish().await?;
    let results = turn.messages.iter().flat_map(|message| message.tool_results());
    ensure!(results.filter(|result| !result.is_error).count() == times, "{tool} failed");
    Ok(())
}

async fn time_turn(agent: &Agent, tool: &str, input: &Value, times: usize) -> Result<f64> {
    time_turns_apart(agent, tool, input, times, Duration::ZERO).await
}

async fn time_turns_apart(
    agent: &Agent,
    tool: &str,
    input: &Value,
    times: usize,
    pause: Duration,
) -> Result<f64> {
    let mut durations = Vec::new();
    for _ in 0..RUNS {
        std::thread::sleep(pause);
        let start = Instant::now();
        run_turn(agent, tool, input, times).await?;
        durations.push(start.elapsed().as_secs_f64() * 1e3);
    }
    Ok(median(durations))
}

fn time_shell(workspace: &Workspace, command: &str) -> Result<f64> {
    let time = |_| {
        let (start, mut shell) = (Instant::now(), Command::new("bash"));
        let output = shell.args(["-c", command]).current_dir(workspace.root()).output()?;
        ensure!(output.status.success(), "`{command}` failed");
        Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    Ok(median((0..RUNS).map(time).collect::<Result<_>>()?))
}

fn measure_memory() -> Result<bool> {
    println!("Peak memory of a process that makes one call, target {MAX_MEGABYTES} MB");
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let mut file = File::create(dir.path().join("big.log"))?;
    let block = "one line of a long log, which has fifty bytes ...\n".repeat(20_000);
    (0..BIG.div_ceil(block.len())).try_for_each(|_| file.write_all(block.as_bytes()))?;

    let mut all_met = true;
    for (tool, what) in [("Read", "Read, first page of 2 GB"), ("Bash", "Bash, printing 2 GB")] {
        let start = Instant::now();
        let child =
            Command::new(env::current_exe()?).args(["--memory", tool]).arg(dir.path()).output()?;
        ensure!(child.status.success(), "{}", String::from_utf8_lossy(&child.stderr));
        let megabytes = String::from_utf8(child.stdout)?.trim().parse::<f64>()? * 1024.0 / 1e6;
        let met = megabytes < MAX_MEGABYTES;
        all_met &= met;
        println!(
            "  {what:26} {megabytes:5.1} MB  {:5} ms  {}",
            start.elapsed().as_millis(),
            verdict(met)
        );
    }
    Ok(all_met)
}

/// Makes one call, checks its result, and prints this process's peak resident memory in KiB.
async fn report_memory(tool: &str, root: &str) -> Result<ExitCode> {
    let workspace = Workspace::open(root)?;
    let (output, expected) = match tool {
        "Read" => (call(&Read::new(&workspace), json!({"path": "big.log"})).await?, "2000 MB"),
        _ => (
            call(&Bash::new(&workspace).sandbox(false), json!({"command": "cat big.log"})).await?,
            "2000000000 bytes",
        ),
    };
    ensure!(output.contains(expected), "{tool} did not report {expected}");
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    println!("{}", peak.context("/proc/self/status has no VmHWM")?);
    Ok(ExitCode::SUCCESS)
}
