//! Measuring several clients on one scenario, and checking what each of them saw.

use anyhow::{Context, Result, ensure};
use common::{Backend, OPEN_STREAMS, Report, Route, Scenario, Text, Traffic, words};

use crate::catalog::{AGENTKIT, CLIENTS, Client, FLOOR_DISCARD, Workload};
use crate::process::{self, Server};

pub struct Comparison {
    pub scenario: Scenario,
    pub measure: Measure,
    /// The client that ratios refer to.
    pub floor: &'static str,
    /// The clients that take part, if not all.
    pub only: Option<&'static [&'static str]>,
    pub targets: &'static [Target],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Measure {
    Cpu,
    CpuPerDelta,
    CpuPerDeltaOnTask,
    MemoryPerStream,
    Connections,
}

impl Measure {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Cpu => "ms",
            Self::CpuPerDelta | Self::CpuPerDeltaOnTask => "µs",
            Self::MemoryPerStream => "KB",
            Self::Connections => "connections",
        }
    }
}

/// What agentkit's median should be on each backend.
pub enum Target {
    AtMost(f64),
    /// At most this many times the floor's.
    TimesFloor(f64),
    /// At most this many times its own in an earlier workload.
    TimesOwn(f64, &'static str),
    BelowEveryPeer,
}

/// One client's runs on one backend.
pub struct Cell {
    pub client: &'static Client,
    pub backend: Backend,
    /// Sorted, and not empty.
    samples: Vec<f64>,
}

impl Cell {
    pub fn median(&self) -> f64 {
        let count = self.samples.len();
        f64::midpoint(self.samples[(count - 1) / 2], self.samples[count / 2])
    }

    pub fn range(&self) -> (f64, f64) {
        (self.samples[0], self.samples[self.samples.len() - 1])
    }
}

pub struct Table {
    pub workload: &'static Workload,
    pub comparison: &'static Comparison,
    /// Grouped by backend.
    pub cells: Vec<Cell>,
}

impl Table {
    pub fn measure(
        workload: &'static Workload,
        comparison: &'static Comparison,
        clients: &[&'static Client],
        runs: usize,
    ) -> Result<Self> {
        let mut cells = Vec::new();
        for backend in Backend::ALL {
            let takes_part = |client: &&Client| {
                client.backends.contains(&backend)
                    && comparison.only.is_none_or(|only| only.contains(&client.name))
            };
            let clients = clients.iter().copied().filter(takes_part);
            cells.extend(clients.map(|client| Cell { client, backend, samples: Vec::new() }));
        }

        let server = Server::start()?;
        let mut order: Vec<&mut Cell> = cells.iter_mut().collect();
        let mut run = 0;
        for _ in 0..runs {
            for cell in &mut order {
                run += 1;
                let sample = comparison
                    .sample(&server, cell.client, cell.backend, run)
                    .with_context(|| format!("{} on {}", cell.client.name, cell.backend.name()))?;
                cell.samples.push(sample);
            }
            // So that a machine that drifts favours no client.
            order.reverse();
        }
        cells.iter_mut().for_each(|cell| cell.samples.sort_by(f64::total_cmp));
        Ok(Self { workload, comparison, cells })
    }

    pub fn median(&self, client: &str, backend: Backend) -> Option<f64> {
        let is_wanted = |cell: &&Cell| cell.client.name == client && cell.backend == backend;
        self.cells.iter().find(is_wanted).map(Cell::median)
    }

    pub fn ratio(&self, client: &str, backend: Backend) -> Option<f64> {
        Some(self.median(client, backend)? / self.median(self.comparison.floor, backend)?)
    }

    /// agentkit's figure for `target` and whether it is met, if this run has what that takes.
    pub fn judge(
        &self,
        target: &Target,
        backend: Backend,
        earlier: &[Self],
    ) -> Option<(f64, bool)> {
        let own = self.median(AGENTKIT, backend)?;
        let at_most = |figure: f64, limit: f64| (figure, figure <= limit);
        Some(match *target {
            Target::AtMost(limit) => at_most(own, limit),
            Target::TimesFloor(limit) => at_most(self.ratio(AGENTKIT, backend)?, limit),
            Target::TimesOwn(limit, name) => {
                let other = earlier.iter().find(|table| table.workload.name == name)?;
                at_most(own / other.median(AGENTKIT, backend)?, limit)
            }
            Target::BelowEveryPeer => {
                let mut best = f64::INFINITY;
                for peer in CLIENTS {
                    if peer.is_peer() && peer.backends.contains(&backend) {
                        best = best.min(self.median(peer.name, backend)?);
                    }
                }
                (own / best, own < best)
            }
        })
    }
}

impl Comparison {
    fn sample(&self, server: &Server, client: &Client, backend: Backend, run: u64) -> Result<f64> {
        let warm_up = self.measure != Measure::Connections;
        let url = format!("{}{}", server.url(), Route { scenario: self.scenario, warm_up, run });
        let mode = match self.measure {
            Measure::MemoryPerStream => "memory",
            Measure::CpuPerDeltaOnTask => "cpu-on-task",
            _ => "cpu",
        };
        let mut command = process::sibling(client.program)?;
        // No key or proxy of the user's reaches a client.
        command.env_clear().args([backend.name(), &url, mode]);
        let report = serde_json::from_str(&process::output(&mut command)?)?;
        let traffic = server.traffic(run)?;
        self.check(client, &report, &traffic)?;
        Ok(match (report, self.measure) {
            (_, Measure::Connections) => traffic.connections as f64,
            (Report::Cpu { ms, .. }, Measure::CpuPerDelta | Measure::CpuPerDeltaOnTask) => {
                ms * 1e3 / self.expected_text().deltas as f64
            }
            (Report::Cpu { ms, .. }, _) => ms,
            (Report::Memory { kb_per_stream }, _) => kb_per_stream,
        })
    }

    fn check(&self, client: &Client, report: &Report, traffic: &Traffic) -> Result<()> {
        let Report::Cpu { text, tool_calls, .. } = report else {
            return same("requests", &traffic.requests, &OPEN_STREAMS);
        };
        let rounds = self.scenario.tool_rounds();
        same("requests", &traffic.requests, &(rounds + 1))?;
        same("tool calls", tool_calls, &rounds)?;
        if client.name == FLOOR_DISCARD {
            same("bytes read", &text.bytes, &traffic.reply_bytes)
        } else {
            same("text", text, &self.expected_text())
        }
    }

    fn expected_text(&self) -> Text {
        let of_words = |deltas| Text { deltas, bytes: words(deltas).map(str::len).sum() };
        match self.scenario {
            Scenario::Text(deltas) | Scenario::Slow(deltas) => of_words(deltas),
            Scenario::Large(bytes) => Text { deltas: 1, bytes },
            Scenario::Loop(_) | Scenario::LateLoop(_) => of_words(Scenario::SHORT_REPLY),
        }
    }
}

fn same<T: PartialEq + std::fmt::Debug>(what: &str, found: &T, expected: &T) -> Result<()> {
    ensure!(found == expected, "wrong {what}: {found:?}, expected {expected:?}");
    Ok(())
}
