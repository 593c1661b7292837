//! Runs the benchmarks and reports on them. `cargo xtask bench` builds and starts it.
//!
//! Wrong output from any client of a comparison fails the run. A missed target is only marked.

mod catalog;
mod chart;
mod compare;
mod crates;
mod durable;
mod process;
mod report;
mod table;

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use common::{Figure, Scenario, trace};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::catalog::{CLIENTS, DEFAULT_JSON, FLOOR_COMMIT, Kind, WORKLOADS, Workload};
use crate::compare::{Comparison, LatestRuns};
use crate::process::Server;
use crate::report::Report;
use crate::table::Table;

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
    /// Run only these workloads; a name such as `large` includes `large-1mb`, except with --json
    #[arg(long, value_name = "WORKLOAD", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(WORKLOADS.iter().map(|workload| workload.name)))]
    only: Vec<String>,
    /// Run only these clients
    #[arg(long, value_name = "CLIENT", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(client_names()))]
    clients: Vec<String>,
    /// Runs of each client on each backend
    #[arg(long, value_name = "N", default_value = "5")]
    runs: NonZeroUsize,
    /// Write a chart of the ratios to the floors
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Put each table into this Markdown page, between `<!-- WORKLOAD -->` and `<!-- /WORKLOAD -->`
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    page: Option<PathBuf>,
}

impl Options {
    fn wants(&self, workload: &Workload) -> bool {
        if self.only.is_empty() {
            return !self.json || DEFAULT_JSON.contains(&workload.name);
        }
        self.only.iter().any(|name| match workload.name.strip_prefix(name.as_str()) {
            Some(rest) => rest.is_empty() || rest.starts_with('-') && !self.json,
            None => false,
        })
    }

    fn wants_client(&self, client: &str) -> bool {
        self.clients.is_empty() || self.clients.iter().any(|name| name == client)
    }
}

fn client_names() -> Vec<&'static str> {
    CLIENTS.iter().map(|client| client.name).chain([FLOOR_COMMIT]).collect()
}

fn main() -> Result<()> {
    let options = Options::parse();
    if options.list {
        WORKLOADS.iter().for_each(|workload| println!("{:<14}{}", workload.name, workload.title));
        println!("\nClients: {}", client_names().join(", "));
        return Ok(());
    }
    allow_many_sockets()?;

    let mut report = Report::new(options.json, options.page.clone());
    let (mut tables, mut latest) = (Vec::new(), LatestRuns::default());
    for workload in WORKLOADS.iter().filter(|workload| options.wants(workload)) {
        let table = run(workload, &options, &mut report, &mut latest)
            .with_context(|| format!("the {} workload failed", workload.name))?;
        if let Some(table) = table {
            report.table(&table, &tables)?;
            tables.push(table);
        }
    }
    report.summary();
    if let Some(path) = &options.svg {
        fs::write(path, chart::draw(&tables)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// Returns the table of a comparison, and reports any other workload itself.
fn run(
    workload: &'static Workload,
    options: &Options,
    report: &mut Report,
    latest: &mut LatestRuns,
) -> Result<Option<Table>> {
    let (is_wanted, runs) = (|client: &str| options.wants_client(client), options.runs.get());
    match &workload.kind {
        Kind::Compare(Comparison { scenario: Scenario::Trace(_), .. })
            if std::env::var_os(trace::FOLDER_VARIABLE).is_none() =>
        {
            let variable = trace::FOLDER_VARIABLE;
            eprintln!("{} is left out, since {variable} names no folder of traces.", workload.name);
        }
        Kind::Compare(comparison) => {
            return comparison.measure(workload, is_wanted, runs, latest).map(Some);
        }
        Kind::Durable => return durable::measure(workload, is_wanted, runs).map(Some),
        Kind::Program(name) => {
            let server = Server::start()?;
            let output = process::output(process::sibling(name)?.arg(server.url()))?;
            let figures = output.lines().map(serde_json::from_str);
            report.figures(workload, &figures.collect::<Result<Vec<Figure>, _>>()?)?;
        }
        Kind::CargoBench(bench) => {
            anyhow::ensure!(!options.json, "it has no JSON form; leave out --json");
            println!("\n{}: {}", workload.name, workload.title);
            report.own_report(process::cargo_bench(bench)?);
        }
        Kind::CrateCount => report.figures(workload, &crates::count()?)?,
    }
    Ok(None)
}

/// The usual soft limit is 1,024 open files. The server and the clients inherit the raised one.
fn allow_many_sockets() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("cannot raise the limit on open files")
}
