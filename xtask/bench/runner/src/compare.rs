//! Measuring several clients on one scenario, and checking what each of them saw.

use anyhow::{Result, ensure};
use common::{Backend, OPEN_STREAMS, Report, Route, Scenario, Text, Traffic, coding, words};

use crate::catalog::{CLIENTS, Client, FLOOR_DISCARD, IDEAL, Workload};
use crate::process::{self, Server};
use crate::table::{Cell, Table, Target, alternate};

/// A client of `served` has fallen behind if it takes this many times as long as the replies.
const LAG_FACTOR: f64 = 1.2;
/// How often a peer's failed run of `served` is repeated. genai's HTTP/2 connection fails with
/// `too_many_data_frames` if its readers pause for a moment, which a shared machine often causes.
const MOST_REPEATS: usize = 10;
const FEWEST_SESSIONS: usize = 100;

pub struct Comparison {
    pub scenario: Scenario,
    pub measure: Measure,
    pub clients: &'static [&'static str],
    pub targets: &'static [Target],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Measure {
    Cpu,
    CpuPerDelta,
    CpuPerDeltaOnTask,
    MemoryPerStream,
    Connections,
    Bill,
}

impl Measure {
    fn unit(self) -> &'static str {
        match self {
            Self::Cpu => "ms",
            Self::CpuPerDelta | Self::CpuPerDeltaOnTask => "µs",
            Self::MemoryPerStream => "KB",
            Self::Connections => "connections",
            Self::Bill => "of the bill with no cache",
        }
    }
}

/// What the client and the server say of one run.
type Run = (Report, Traffic);

/// The runs of the latest comparison. The next uses them if it only measures something else in them.
#[derive(Default)]
pub struct LatestRuns {
    played: Option<(Scenario, &'static str, &'static [&'static str])>,
    runs: Vec<Vec<Run>>,
}

impl Comparison {
    pub fn measure(
        &self,
        workload: &'static Workload,
        is_wanted: impl Fn(&str) -> bool,
        runs: usize,
        latest: &mut LatestRuns,
    ) -> Result<Table> {
        let mut subjects = Vec::new();
        for backend in Backend::ALL {
            let clients = CLIENTS.iter().filter(|client| {
                self.clients.contains(&client.name)
                    && client.backends.contains(&backend)
                    && is_wanted(client.name)
            });
            subjects.extend(clients.map(|client| (client, backend)));
        }

        let played = Some((self.scenario, self.mode(), self.clients));
        if latest.played != played {
            // A bill is the same every time.
            let runs =
                self.play(&subjects, if self.measure == Measure::Bill { 1 } else { runs })?;
            *latest = LatestRuns { played, runs };
        }
        let cells = subjects.iter().zip(&latest.runs);
        Ok(Table {
            workload,
            unit: self.measure.unit(),
            backends: Backend::ALL.map(Backend::name).into(),
            targets: self.targets,
            cells: cells
                .map(|(&(client, backend), runs)| self.cell(client, backend, runs))
                .collect(),
        })
    }

    /// If a peer cannot be served on this machine, all clients start over with half the sessions.
    fn play(&self, subjects: &[(&Client, Backend)], runs: usize) -> Result<Vec<Vec<Run>>> {
        let (server, mut number, mut is_too_many) = (Server::start()?, 0, false);
        let name = |(client, backend): &(&Client, Backend)| {
            format!("{} on {}", client.name, backend.name())
        };
        let played = alternate(subjects, runs, name, |&(client, backend)| {
            let may_repeat = matches!(self.scenario, Scenario::Served(_)) && client.is_peer();
            let mut repeats = 0;
            loop {
                number += 1;
                match self.run(&server, client, backend, number) {
                    Err(_) if may_repeat && repeats < MOST_REPEATS => repeats += 1,
                    outcome => {
                        is_too_many = may_repeat && outcome.is_err();
                        return outcome;
                    }
                }
                eprintln!("{} failed and runs again.", name(&(client, backend)));
            }
        });
        match self.scenario {
            Scenario::Served(sessions) if is_too_many && sessions / 2 >= FEWEST_SESSIONS => {
                eprintln!("All clients start over with {} sessions.", sessions / 2);
                Self { scenario: Scenario::Served(sessions / 2), ..*self }.play(subjects, runs)
            }
            _ => played,
        }
    }

    fn mode(&self) -> &'static str {
        match (self.scenario, self.measure) {
            (Scenario::Served(_), _) => "served",
            (_, Measure::MemoryPerStream) => "memory",
            (_, Measure::CpuPerDeltaOnTask) => "cpu-on-task",
            _ => "cpu",
        }
    }

    fn run(&self, server: &Server, client: &Client, backend: Backend, run: u64) -> Result<Run> {
        let warm_up = !matches!(self.measure, Measure::Connections | Measure::Bill);
        let (program, origin) = match self.scenario {
            Scenario::Served(_) => (client.program, server.tls_url()),
            Scenario::CodingFull(_) => ("p-coding", server.url()),
            _ => (client.program, server.url()),
        };
        let url = format!("{origin}{}", Route { scenario: self.scenario, warm_up, run });
        let mut command = process::sibling(program)?;
        // No key or proxy of the user's reaches a client, and it trusts only our server.
        command.env_clear().env("SSL_CERT_FILE", server.root_certificate());
        command.args([backend.name(), &url, self.mode()]).args(client.flag);
        let report = serde_json::from_str(&process::output(&mut command)?)?;
        let traffic = server.traffic(run)?;
        self.check(client, &report, &traffic)?;
        Ok((report, traffic))
    }

    fn cell(&self, client: &Client, backend: Backend, runs: &[Run]) -> Cell {
        let samples = runs.iter().map(|run| self.value(client, run)).collect();
        let mut cell = Cell::new(client.name, backend.name(), samples);
        for (report, traffic) in runs {
            if let Report::Served { wall_ms, .. } = report {
                let pace = Scenario::SERVED_PAUSE.as_secs_f64() * 1e3;
                cell.lagged |= *wall_ms > LAG_FACTOR * pace * Scenario::SERVED_REPLY as f64;
                cell.sessions = Some(traffic.requests);
                cell.http = Some(if traffic.is_http2 { "2" } else { "1.1" });
            }
            if client.name != IDEAL {
                cell.losses.clone_from(&traffic.bill.losses);
            }
        }
        cell
    }

    fn value(&self, client: &Client, (report, traffic): &Run) -> f64 {
        let bill = &traffic.bill;
        match (self.measure, report) {
            (Measure::Connections, _) => traffic.connections as f64,
            (Measure::Bill, _) if client.name == IDEAL => bill.ideal / bill.without_cache,
            (Measure::Bill, _) => bill.paid / bill.without_cache,
            (Measure::MemoryPerStream, Report::Served { kb_per_stream, .. })
            | (_, Report::Memory { kb_per_stream }) => *kb_per_stream,
            // Each stream's first delta comes before the clock starts.
            (_, Report::Served { ms, text, .. }) => {
                ms * 1e3 / (traffic.requests * (text.deltas - 1)) as f64
            }
            (Measure::Cpu, Report::Cpu { ms, .. }) => *ms,
            (_, Report::Cpu { ms, .. }) => ms * 1e3 / self.expected_text().deltas as f64,
        }
    }

    fn check(&self, client: &Client, report: &Report, traffic: &Traffic) -> Result<()> {
        let (requests, calls) = match self.scenario {
            Scenario::Slow(_) => (OPEN_STREAMS, 0),
            Scenario::Served(sessions) => (sessions, 0),
            Scenario::Coding(steps) => (steps, coding::calls_before(steps, false)),
            // Its tools are agentkit's own, and the client checks their results.
            Scenario::CodingFull(steps) => (steps + traffic.bill.summaries, 0),
            other => (other.tool_rounds() + 1, other.tool_rounds()),
        };
        same("requests", &traffic.requests, &requests)?;
        let text = match report {
            Report::Memory { .. } => return Ok(()),
            Report::Served { text, .. } => text,
            Report::Cpu { text, tool_calls, .. } => {
                same("tool calls", tool_calls, &calls)?;
                text
            }
        };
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
            Scenario::Served(_) => of_words(Scenario::SERVED_REPLY),
            Scenario::Large(bytes) => Text { deltas: 1, bytes },
            Scenario::Loop(_) | Scenario::LateLoop(_) => of_words(Scenario::SHORT_REPLY),
            Scenario::Coding(steps) | Scenario::CodingFull(steps) => {
                let (turns, answer) =
                    (steps / coding::STEPS_PER_TURN, of_words(Scenario::SHORT_REPLY));
                Text { deltas: turns * answer.deltas, bytes: turns * answer.bytes }
            }
        }
    }
}

fn same<T: PartialEq + std::fmt::Debug>(what: &str, found: &T, expected: &T) -> Result<()> {
    ensure!(found == expected, "wrong {what}: {found:?}, expected {expected:?}");
    Ok(())
}
