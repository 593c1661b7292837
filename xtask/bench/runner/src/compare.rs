//! Measuring several clients on one scenario, and checking what each of them saw.

use std::env;

use anyhow::{Result, ensure};
use common::trace::{self, Trace};
use common::{Backend, OPEN_STREAMS, Report, Route, Scenario, Text, Traffic, coding, fleet, words};

use crate::catalog::{CLIENTS, Client, FLOOR_DISCARD, Workload};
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
    Sessions,
    Bill,
}

impl Measure {
    fn unit(self) -> &'static str {
        match self {
            Self::Cpu => "ms",
            Self::CpuPerDelta | Self::CpuPerDeltaOnTask => "µs",
            Self::MemoryPerStream => "KB",
            Self::Connections => "connections",
            Self::Sessions => "sessions",
            Self::Bill => "million tokens at the plain price",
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
            let is_exact = matches!(self.measure, Measure::Bill | Measure::Sessions);
            let runs = self.play(&subjects, if is_exact { 1 } else { runs })?;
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
            let may_repeat = self.mode() == "served" && client.is_peer();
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
            (_, Measure::Sessions) => "carried",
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
            Scenario::CodingFull(_) | Scenario::Trace(_) if !client.is_peer() => {
                ("p-coding", server.url())
            }
            _ => (client.program, server.url()),
        };
        let url = format!("{origin}{}", Route { scenario: self.scenario, warm_up, run });
        let mut command = process::sibling(program)?;
        // No key or proxy of the user's reaches a client, and it trusts only our server.
        command.env_clear().env("SSL_CERT_FILE", server.root_certificate());
        let home = tempfile::tempdir()?;
        command.env("HOME", home.path());
        for name in ["PATH", trace::FOLDER_VARIABLE] {
            command.envs(env::var_os(name).map(|value| (name, value)));
        }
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
            if self.measure == Measure::Bill && !client.is_ideal() {
                cell.bill = Some(traffic.bill.clone());
            }
        }
        cell
    }

    fn value(&self, client: &Client, (report, traffic): &Run) -> f64 {
        let bill = &traffic.bill;
        match (self.measure, report) {
            (Measure::Connections, _) => traffic.connections as f64,
            (Measure::Bill, _) if client.is_ideal() => bill.ideal / 1e6,
            (Measure::Bill, _) => bill.paid / 1e6,
            (_, Report::Carried { sessions }) => *sessions as f64,
            (Measure::MemoryPerStream, Report::Served { kb_per_stream, .. })
            | (_, Report::Memory { kb_per_stream }) => *kb_per_stream,
            // Each stream's first delta comes before the clock starts.
            (_, Report::Served { ms, text, .. }) => {
                ms * 1e3 / (traffic.requests * (text.deltas - 1)) as f64
            }
            (Measure::Cpu, Report::Cpu { ms, .. }) => *ms,
            (_, Report::Cpu { ms, text, .. }) => match self.scenario {
                // floor-discard sees no deltas.
                Scenario::Text(deltas) => ms * 1e3 / deltas as f64,
                _ => ms * 1e3 / text.deltas as f64,
            },
        }
    }

    fn check(&self, client: &Client, report: &Report, traffic: &Traffic) -> Result<()> {
        if let Report::Carried { sessions } = report {
            return same("requests", &traffic.requests, sessions);
        }
        let (requests, calls, expected) = self.expected(client)?;
        same("requests", &(traffic.requests - traffic.bill.summaries), &requests)?;
        let text = match report {
            Report::Memory { .. } | Report::Carried { .. } => return Ok(()),
            Report::Served { text, .. } => text,
            Report::Cpu { text, tool_calls, .. } => {
                same("tool calls", tool_calls, &calls)?;
                text
            }
        };
        if client.name == FLOOR_DISCARD {
            same("bytes read", &text.bytes, &traffic.reply_bytes)
        } else {
            same("text", text, &expected)
        }
    }

    /// The requests, the calls of the benchmark's tools, and the text that a conversation shows.
    /// A client that has agentkit's own tools checks their results itself.
    fn expected(&self, client: &Client) -> Result<(usize, usize, Text)> {
        let of_words = |deltas| Text { deltas, bytes: words(deltas).map(str::len).sum() };
        let short = of_words(Scenario::SHORT_REPLY);
        let answers = |count| Text { deltas: count * short.deltas, bytes: count * short.bytes };
        Ok(match self.scenario {
            Scenario::Text(deltas) => (1, 0, of_words(deltas)),
            Scenario::Slow(deltas) => (OPEN_STREAMS, 0, of_words(deltas)),
            Scenario::Served(sessions) => (sessions, 0, of_words(Scenario::SERVED_REPLY)),
            Scenario::Large(bytes) => (1, 0, Text { deltas: 1, bytes }),
            Scenario::Loop(rounds) | Scenario::LateLoop(rounds) => (rounds + 1, rounds, short),
            Scenario::Coding(steps) => {
                (steps, coding::calls_before(steps, false), answers(steps / coding::STEPS_PER_TURN))
            }
            Scenario::CodingFull(steps) => (steps, 0, answers(steps / coding::STEPS_PER_TURN)),
            Scenario::Trace(number) => {
                let Trace { steps, calls, .. } = Trace::load(number)?;
                let sizes = steps.iter().map(|step| step.text_bytes).filter(|bytes| *bytes > 0);
                let text = Text { deltas: sizes.clone().count(), bytes: sizes.sum() };
                (steps.len(), if client.is_peer() { calls.len() } else { 0 }, text)
            }
            Scenario::Fleet(rounds) => {
                let Text { deltas, bytes } = answers(2 * rounds);
                let bytes = bytes + rounds * fleet::EXTRACTED.len();
                (
                    rounds * fleet::REQUESTS_PER_ROUND,
                    rounds,
                    Text { deltas: deltas + rounds, bytes },
                )
            }
        })
    }
}

fn same<T: PartialEq + std::fmt::Debug>(what: &str, found: &T, expected: &T) -> Result<()> {
    ensure!(found == expected, "wrong {what}: {found:?}, expected {expected:?}");
    Ok(())
}
