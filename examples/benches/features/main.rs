//! Each feature through each interface that users call, at a usual size and at ten times that.
//!
//! `cargo bench --workspace --all-features --bench features -- [PART OF A ROW'S NAME]`. It needs
//! Linux, git, bubblewrap and a PostgreSQL installation.
#![allow(
    clippy::expect_used,
    clippy::unwrap_used,
    unreachable_pub,
    reason = "for the modules shared with the tests"
)]

mod chat;
mod extract;
mod front_ends;
mod library;
#[path = "../support/memory.rs"]
mod memory;
mod model;
#[path = "../../../crates/agentkit-store/tests/support/postgres.rs"]
mod postgres_server;
mod process;
#[path = "../../tests/support/program.rs"]
mod program;
#[path = "../../../crates/agentkit-store/tests/store/relay.rs"]
#[allow(dead_code, reason = "it is shared with tests")]
mod relay;
mod rig;
mod server;
mod text;

use std::env;

use anyhow::{Context, Result};

use self::{
    model::Script,
    process::Usage,
    rig::{Bench, Cost, Rig},
};

const RUNS: usize = 3;

/// One row: what the model does and what the user does, for any amount of work.
pub struct Case {
    /// Says what `size` counts.
    name: &'static str,
    size: usize,
    model: fn(usize) -> Script,
    /// Fails if a result is wrong.
    run: fn(&Rig, usize) -> Result<Usage>,
}

const INTERFACES: [(&str, &[Case]); 6] = [
    ("Library", library::CASES),
    ("`chat`", chat::CASES),
    ("`server`", server::CASES),
    ("`useChat`", front_ends::USE_CHAT),
    ("AG-UI", front_ends::AG_UI),
    ("`extract`", extract::CASES),
];

fn main() -> Result<()> {
    if let Ok(work) = env::var(library::WORK_VARIABLE) {
        return library::work(&work);
    }
    let wanted = env::args().skip(1).find(|word| !word.starts_with("--")).unwrap_or_default();
    let bench = Bench::start()?;
    println!("| Interface | Work | CPU, ms | Peak memory, MB | Store traffic, MB |");
    println!("|---|---|---|---|---|");
    for (interface, cases) in INTERFACES {
        for case @ Case { name, size, .. } in cases {
            let row = format!("{interface} | {size} {name}");
            if row.contains(&wanted) {
                let cost =
                    |size| median(&bench, case, size).with_context(|| format!("{size} {name}"));
                let (usual, large) = (cost(*size)?, cost(10 * size)?);
                println!(
                    "| {row} | {:.0}, {:.0} | {:.0}, {:.0} | {:.2}, {:.2} |",
                    usual.usage.cpu_ms,
                    large.usage.cpu_ms,
                    usual.usage.peak_megabytes,
                    large.usage.peak_megabytes,
                    usual.store_megabytes,
                    large.store_megabytes,
                );
            }
        }
    }
    Ok(())
}

/// The run whose CPU time is the median.
fn median(bench: &Bench, case: &Case, size: usize) -> Result<Cost> {
    let mut costs = (0..RUNS).map(|_| bench.run(case, size)).collect::<Result<Vec<_>>>()?;
    costs.sort_by(|a, b| a.usage.cpu_ms.total_cmp(&b.usage.cpu_ms));
    Ok(costs.swap_remove(RUNS / 2))
}
