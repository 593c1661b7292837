//! The clients and the workloads. To add one, write its program and add a row here.

use common::{Backend, Cause, Scenario};

use crate::compare::{Comparison, Measure};
use crate::table::Target::{self, AtMost, BestPeer, NoLoss, Times, TimesOwn};

/// The client that the targets are about.
pub const AGENTKIT: &str = "agentkit";
const AGENTKIT_HOOKS: &str = "agentkit-hooks";
const AGENTKIT_HTTP1: &str = "agentkit-http1";
const AGENTKIT_WHOLE: &str = "agentkit-whole-history";
pub const FLOOR_DISCARD: &str = "floor-discard";
const FLOOR_PARSE: &str = "floor-parse";
/// The floor of `durable`.
pub const FLOOR_COMMIT: &str = "floor";
/// The least that agentkit's requests could cost, whatever their marks.
pub const IDEAL: &str = "ideal";
/// The same for requests that hold the whole history.
pub const WHOLE_HISTORY: &str = "whole-history";
const ASYNC_OPENAI: &str = "async-openai";
const GENAI: &str = "genai";
const RIG: &str = "rig";

const MB: usize = 1 << 20;
/// Two cores cannot carry 1,000 sessions: rig would need three, and genai's connection fails.
const SERVED: Scenario = Scenario::Served(500);

pub struct Client {
    pub name: &'static str,
    /// A binary of this workspace that calls `common::drive`.
    pub program: &'static str,
    pub flag: Option<&'static str>,
    pub backends: &'static [Backend],
}

impl Client {
    const fn new(name: &'static str, program: &'static str, flag: Option<&'static str>) -> Self {
        Self { name, program, flag, backends: &Backend::ALL }
    }

    /// Whether its bill is that of its requests with a perfect cache.
    pub fn is_ideal(&self) -> bool {
        [IDEAL, WHOLE_HISTORY].contains(&self.name)
    }

    pub fn is_peer(&self) -> bool {
        [ASYNC_OPENAI, GENAI, RIG].contains(&self.name)
    }
}

pub const CLIENTS: &[Client] = &[
    Client::new(FLOOR_DISCARD, "floor-discard", None),
    Client::new(FLOOR_PARSE, "floor-parse", None),
    Client::new(IDEAL, "p-agentkit", None),
    Client::new(WHOLE_HISTORY, "p-agentkit", Some("--whole-history")),
    Client::new(AGENTKIT, "p-agentkit", None),
    Client::new(AGENTKIT_HOOKS, "p-agentkit", Some("--hooks")),
    Client::new(AGENTKIT_HTTP1, "p-agentkit", Some("--http1")),
    Client::new(AGENTKIT_WHOLE, "p-agentkit", Some("--whole-history")),
    Client::new(GENAI, "p-genai", None),
    Client::new(RIG, "p-rig", None),
    Client {
        backends: &[Backend::Openai, Backend::OpenaiChat],
        ..Client::new(ASYNC_OPENAI, "p-async-openai", None)
    },
];

const PLAIN_CLIENTS: &[&str] = &[FLOOR_DISCARD, FLOOR_PARSE, AGENTKIT, GENAI, RIG, ASYNC_OPENAI];
const TLS_CLIENTS: &[&str] = &[FLOOR_PARSE, AGENTKIT, AGENTKIT_HTTP1, GENAI, RIG, ASYNC_OPENAI];

/// What `--json` runs without `--only`.
pub const DEFAULT_JSON: [&str; 4] = ["delta", "loop", "memory", "large"];
/// The chart's workloads, each with the client that its bars are multiples of.
pub const CHARTED: [(&str, &str); 7] = [
    ("bill-real", WHOLE_HISTORY),
    ("bill-real-2", WHOLE_HISTORY),
    ("bill-fleet", IDEAL),
    ("served", FLOOR_PARSE),
    ("served-memory", FLOOR_PARSE),
    ("delta-task", FLOOR_PARSE),
    ("loop", FLOOR_DISCARD),
];

pub struct Workload {
    pub name: &'static str,
    pub title: &'static str,
    pub kind: Kind,
}

pub enum Kind {
    /// The clients play one scenario on every backend.
    Compare(Comparison),
    /// A binary of this workspace gets the server's URL as its argument, and prints
    /// `common::Figure`s. It fails if its results are wrong.
    Program(&'static str),
    /// A `cargo bench` target of the main workspace, which prints its own report.
    CargoBench(&'static str),
    CrateCount,
    Durable,
}

pub const WORKLOADS: &[Workload] = &[
    Workload {
        name: "served",
        title: "CPU per delta, many sessions over TLS at 50 deltas a second",
        kind: Kind::Compare(Comparison {
            scenario: SERVED,
            measure: Measure::CpuPerDelta,
            clients: TLS_CLIENTS,
            targets: &[Times(AGENTKIT, 1.3, FLOOR_PARSE), BestPeer(1.0), Times(AGENTKIT, 0.2, RIG)],
        }),
    },
    Workload {
        name: "served-memory",
        title: "RSS per open stream, many sessions over TLS",
        kind: Kind::Compare(Comparison {
            scenario: SERVED,
            measure: Measure::MemoryPerStream,
            clients: TLS_CLIENTS,
            targets: &[Times(AGENTKIT, 1.4, GENAI)],
        }),
    },
    Workload {
        name: "delta",
        title: "CPU per text delta, 100,000 deltas",
        kind: Kind::Compare(Comparison {
            scenario: Scenario::Text(100_000),
            measure: Measure::CpuPerDelta,
            clients: PLAIN_CLIENTS,
            targets: &[Times(AGENTKIT, 1.3, FLOOR_PARSE), BestPeer(1.0)],
        }),
    },
    // Read in `main`, every chunk costs the floors and the peers a trip through the scheduler.
    Workload {
        name: "delta-task",
        title: "CPU per text delta, read on a spawned task",
        kind: Kind::Compare(Comparison {
            scenario: Scenario::Text(100_000),
            measure: Measure::CpuPerDeltaOnTask,
            clients: PLAIN_CLIENTS,
            targets: &[Times(AGENTKIT, 1.2, FLOOR_PARSE), BestPeer(0.5)],
        }),
    },
    Workload {
        name: "loop",
        title: "CPU for 200 tool rounds with 4 KB results",
        kind: Kind::Compare(Comparison {
            scenario: Scenario::Loop(200),
            measure: Measure::Cpu,
            clients: &[
                FLOOR_DISCARD,
                FLOOR_PARSE,
                AGENTKIT,
                AGENTKIT_HOOKS,
                AGENTKIT_WHOLE,
                GENAI,
                RIG,
                ASYNC_OPENAI,
            ],
            targets: &[
                Times(AGENTKIT, 0.7, FLOOR_DISCARD),
                Times(AGENTKIT_HOOKS, 1.1, AGENTKIT),
                BestPeer(1.0),
            ],
        }),
    },
    Workload {
        name: "memory",
        title: "RSS per open stream, 2,000 streams",
        kind: Kind::Compare(Comparison {
            scenario: Scenario::Slow(60),
            measure: Measure::MemoryPerStream,
            clients: PLAIN_CLIENTS,
            targets: &[Times(AGENTKIT, 1.1, FLOOR_PARSE)],
        }),
    },
    Workload {
        name: "carried",
        title: "Sessions that one client with its defaults streams at once, of 2,000",
        kind: Kind::Compare(Comparison {
            scenario: Scenario::Served(2000),
            measure: Measure::Sessions,
            clients: &[FLOOR_PARSE, AGENTKIT, GENAI, RIG, ASYNC_OPENAI],
            targets: &[],
        }),
    },
    Workload { name: "bill-real", title: "The input bill of a real session", kind: real(1) },
    Workload {
        name: "bill-real-2",
        title: "The input bill of a second real session",
        kind: real(2),
    },
    Workload {
        name: "bill-fleet",
        title: "The input bill of 100 short sessions and 100 extractions",
        kind: Kind::Compare(Comparison {
            scenario: Scenario::Fleet(100),
            measure: Measure::Bill,
            clients: &[IDEAL, AGENTKIT, RIG],
            targets: &[Times(AGENTKIT, 1.05, IDEAL), Times(AGENTKIT, 1.0, RIG)],
        }),
    },
    Workload {
        name: "bill",
        title: "The input bill of a coding session of 200 steps",
        kind: Kind::Compare(Comparison {
            scenario: Scenario::Coding(200),
            measure: Measure::Bill,
            clients: &[WHOLE_HISTORY, AGENTKIT, RIG],
            targets: &[Times(AGENTKIT, 1.0, WHOLE_HISTORY), Times(AGENTKIT, 1.0, RIG)],
        }),
    },
    Workload {
        name: "bill-full",
        title: "The same with compaction, tool search, a skill, steering and resumes",
        kind: Kind::Compare(Comparison {
            scenario: Scenario::CodingFull(200),
            measure: Measure::Bill,
            clients: &[AGENTKIT],
            targets: &[NoLoss(Cause::ToolsLoaded), NoLoss(Cause::Other)],
        }),
    },
    Workload {
        name: "durable",
        title: "Turns committed by 256 concurrent sessions",
        kind: Kind::Durable,
    },
    Workload {
        name: "large",
        title: "CPU for one 4 MB delta",
        kind: large(4, PLAIN_CLIENTS, &[Times(AGENTKIT, 1.4, FLOOR_PARSE)]),
    },
    // The peers are quadratic, and would take minutes at 16 MB.
    Workload {
        name: "large-1mb",
        title: "CPU for one 1 MB delta",
        kind: large(1, &[FLOOR_PARSE, AGENTKIT], &[]),
    },
    Workload {
        name: "large-16mb",
        title: "CPU for one 16 MB delta",
        // Linear: no more than twice the cost per byte. Quadratic growth would give 256.
        kind: large(16, &[FLOOR_PARSE, AGENTKIT], &[TimesOwn(32.0, "large-1mb")]),
    },
    Workload {
        name: "reuse",
        title: "Connections for 21 requests, with the HTTP terminator 5 ms late",
        kind: Kind::Compare(Comparison {
            scenario: Scenario::LateLoop(20),
            measure: Measure::Connections,
            clients: PLAIN_CLIENTS,
            targets: &[AtMost(1.0)],
        }),
    },
    Workload {
        name: "growth",
        title: "CPU for ten times the work",
        kind: Kind::Program("ten-times"),
    },
    Workload { name: "crates", title: "Unique crates in the build", kind: Kind::CrateCount },
    Workload {
        name: "sessions",
        title: "10,000 concurrent sessions, 3 tool rounds each",
        kind: Kind::Program("many-sessions"),
    },
    Workload { name: "turns", title: "100,000 short turns", kind: Kind::Program("many-turns") },
    Workload {
        name: "reader",
        title: "A slow reader of a fast stream",
        kind: Kind::Program("slow-reader"),
    },
    Workload {
        name: "tool-turns",
        title: "Turns of three tool rounds on PostgreSQL, 32 at once",
        kind: Kind::Program("tool-turns"),
    },
    Workload {
        name: "replicas",
        title: "Latency and takeover between replicas on PostgreSQL",
        kind: Kind::Program("replicas"),
    },
    Workload {
        name: "jobs",
        title: "100,000 jobs through 20 kills and 20 deploys",
        kind: Kind::Program("many-jobs"),
    },
    Workload {
        name: "long-turns",
        title: "Ten times the work in a stored turn",
        kind: Kind::Program("long-turns"),
    },
    Workload {
        name: "features",
        title: "Each feature through each interface, at a usual size and at ten times that",
        kind: Kind::CargoBench("features"),
    },
    Workload {
        name: "store",
        title: "Commit, fork and resume as a session grows",
        kind: Kind::CargoBench("store"),
    },
    Workload {
        name: "detached",
        title: "200 detached turns on PostgreSQL, followed from another process",
        kind: Kind::CargoBench("detached"),
    },
    Workload {
        name: "tools",
        title: "Grep beside ripgrep; Read and Bash on 2 GB",
        kind: Kind::CargoBench("tools"),
    },
    Workload {
        name: "extract",
        title: "The extract example on 100,000 documents",
        kind: Kind::CargoBench("extract"),
    },
    Workload {
        name: "extract-batch",
        title: "The same through the batch APIs, with two kills",
        kind: Kind::CargoBench("extract_batch"),
    },
];

const fn real(trace: usize) -> Kind {
    Kind::Compare(Comparison {
        scenario: Scenario::Trace(trace),
        measure: Measure::Bill,
        clients: &[WHOLE_HISTORY, AGENTKIT, RIG],
        targets: &[
            Times(AGENTKIT, 0.5, WHOLE_HISTORY),
            Times(AGENTKIT, 0.5, RIG),
            NoLoss(Cause::Other),
        ],
    })
}

const fn large(
    megabytes: usize,
    clients: &'static [&'static str],
    targets: &'static [Target],
) -> Kind {
    let scenario = Scenario::Large(megabytes * MB);
    Kind::Compare(Comparison { scenario, measure: Measure::Cpu, clients, targets })
}
