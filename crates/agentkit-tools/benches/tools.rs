//! Grep against ripgrep, the cost of Bash's sandbox, and the peak memory of Read and Bash on 2 GB.
//! Needs Linux, `rg` and bubblewrap.
//!
//! `cargo bench -p agentkit-tools [-- TREE]`. The tree defaults to Cargo's downloaded sources.

use std::{
    collections::BTreeSet,
    env,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    time::{Duration, Instant},
};

use agentkit_core::{Tool, ToolContext, Value, json};
use agentkit_tools::{Bash, Grep, Read, Workspace};
use anyhow::{Context, Result, anyhow, ensure};

const MAX_RATIO: f64 = 1.25;
const MAX_MEGABYTES: f64 = 64.0;
const MAX_SANDBOX_MS: f64 = 25.0;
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
        [tree] => PathBuf::from(tree),
        _ => {
            let home = env::var_os("CARGO_HOME").map(PathBuf::from);
            home.or_else(|| Some(env::home_dir()?.join(".cargo")))
                .context("name a tree")?
                .join("registry/src")
        }
    };
    let met = compare_with_ripgrep(&tree).await? & time_sandbox().await? & measure_memory()?;
    // `cargo xtask bench` takes 2 for a missed target, and any other failure for a fault.
    Ok(ExitCode::from(if met { 0 } else { 2 }))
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

async fn time_sandbox() -> Result<bool> {
    println!("Bash running `true`, median of {RUNS} calls, target {MAX_SANDBOX_MS} ms more");
    let mut all_met = true;
    for folders in [10, 5000] {
        let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let root = home.path().join("project");
        for folder in (0..folders).map(|n| root.join(format!("{}/{n}", n % 50))) {
            fs::create_dir_all(&folder)?;
            (0..10).try_for_each(|n| fs::write(folder.join(format!("{n}.rs")), ""))?;
        }
        // Folders that have only just changed are searched again by every call.
        tokio::time::sleep(Duration::from_secs(4)).await;
        let confined = Bash::new(&Workspace::open(&root)?).env("HOME", home.path());
        let (first, later) = time_calls(&confined).await?;
        let (_, bare) = time_calls(&confined.sandbox(false)).await?;
        let met = later - bare <= MAX_SANDBOX_MS;
        all_met &= met;
        println!(
            "  {:6} files  {later:5.1} ms against {bare:4.1} ms, the first call {first:4.0} ms  {}",
            folders * 10,
            verdict(met)
        );
    }
    Ok(all_met)
}

/// The milliseconds of the first call, and the median of those after it.
async fn time_calls(bash: &Bash) -> Result<(f64, f64)> {
    let mut times = Vec::new();
    for _ in 0..=RUNS {
        let start = Instant::now();
        call(bash, json!({"command": "true"})).await?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    Ok((times.remove(0), median(times)))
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
