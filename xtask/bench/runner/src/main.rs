//! Runs the benchmarks and reports on them. `cargo xtask bench` builds and starts it.
//!
//! Wrong output from any client of a comparison fails the run. A missed target is only marked.

mod catalog;
mod chart;
mod compare;
mod crates;
mod process;
mod report;

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use common::Figure;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::catalog::{CLIENTS, Client, Kind, WORKLOADS, Workload};
use crate::compare::Table;
use crate::process::Server;
use crate::report::Report;

/// Measures agentkit beside its peers and two floors
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// Name the workloads and the clients, and run nothing
    #[arg(long)]
    list: bool,
    /// Print only JSON rows with medians; without --only, of delta, loop, memory and large
    #[arg(long)]
    json: bool,
    /// Run only these workloads; `large` includes `large-1mb` and `large-16mb`, except with --json
    #[arg(long, value_name = "WORKLOAD", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(WORKLOADS.iter().map(|workload| workload.name)))]
    only: Vec<String>,
    /// Run only these clients
    #[arg(long, value_name = "CLIENT", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(CLIENTS.iter().map(|client| client.name)))]
    clients: Vec<String>,
    /// Runs of each client on each backend
    #[arg(long, value_name = "N", default_value = "5")]
    runs: NonZeroUsize,
    /// Write a chart of the ratios to the floors
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

impl Options {
    fn wants(&self, workload: &Workload) -> bool {
        if self.only.is_empty() {
            return !self.json || workload.headline().is_some();
        }
        let family = workload.name.split_once('-').map(|(family, _)| family).filter(|_| !self.json);
        self.only.iter().any(|name| name == workload.name || Some(name.as_str()) == family)
    }

    fn clients(&self) -> Vec<&'static Client> {
        let named = |client: &Client| self.clients.iter().any(|name| name == client.name);
        CLIENTS.iter().filter(|client| self.clients.is_empty() || named(client)).collect()
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    if options.list {
        WORKLOADS.iter().for_each(|workload| println!("{:<14}{}", workload.name, workload.title));
        let clients: Vec<_> = CLIENTS.iter().map(|client| client.name).collect();
        println!("\nClients: {}", clients.join(", "));
        return Ok(());
    }
    allow_many_sockets()?;

    let mut report = Report::new(options.json);
    let mut tables = Vec::new();
    for workload in WORKLOADS.iter().filter(|workload| options.wants(workload)) {
        run(workload, &options, &mut report, &mut tables)
            .with_context(|| format!("the {} workload failed", workload.name))?;
    }
    report.summary();
    if let Some(path) = &options.svg {
        fs::write(path, chart::draw(&tables)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

fn run(
    workload: &'static Workload,
    options: &Options,
    report: &mut Report,
    tables: &mut Vec<Table>,
) -> Result<()> {
    match &workload.kind {
        Kind::Compare(comparison) => {
            let table =
                Table::measure(workload, comparison, &options.clients(), options.runs.get())?;
            report.table(&table, tables);
            tables.push(table);
        }
        Kind::Program(name) => {
            let server = Server::start()?;
            let output = process::output(process::sibling(name)?.arg(server.url()))?;
            let figures = output.lines().map(serde_json::from_str);
            report.figures(workload, &figures.collect::<Result<Vec<Figure>, _>>()?);
        }
        Kind::CargoBench(bench) => {
            anyhow::ensure!(!options.json, "it has no JSON form; leave out --json");
            println!("\n{}: {}", workload.name, workload.title);
            report.own_report(process::cargo_bench(bench)?);
        }
        Kind::CrateCount => report.figures(workload, &crates::count()?),
    }
    Ok(())
}

/// The usual soft limit is 1,024 open files. The server and the clients inherit the raised one.
fn allow_many_sockets() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("cannot raise the limit on open files")
}
