//! The clients and the workloads. To add one, write its program and add a row here.

use common::{Backend, Scenario};

use crate::compare::{Comparison, Measure, Target};

/// The client that the targets are about.
pub const AGENTKIT: &str = "agentkit";
pub const FLOOR_PARSE: &str = "floor-parse";
pub const FLOOR_DISCARD: &str = "floor-discard";

const MB: usize = 1 << 20;

pub struct Client {
    pub name: &'static str,
    /// A binary of this workspace that calls `common::drive`.
    pub program: &'static str,
    pub backends: &'static [Backend],
}

impl Client {
    const fn new(name: &'static str, program: &'static str, backends: &'static [Backend]) -> Self {
        Self { name, program, backends }
    }

    pub fn is_peer(&self) -> bool {
        ![AGENTKIT, FLOOR_PARSE, FLOOR_DISCARD].contains(&self.name)
    }
}

pub const CLIENTS: &[Client] = &[
    Client::new(FLOOR_DISCARD, "floor-discard", &Backend::ALL),
    Client::new(FLOOR_PARSE, "floor-parse", &Backend::ALL),
    Client::new(AGENTKIT, "p-agentkit", &Backend::ALL),
    Client::new("async-openai", "p-async-openai", &[Backend::Openai, Backend::OpenaiChat]),
    Client::new("genai", "p-genai", &Backend::ALL),
    Client::new("rig", "p-rig", &Backend::ALL),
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
}

impl Workload {
    /// The workloads that `--json` and the chart show, and their comparison.
    pub fn headline(&self) -> Option<&Comparison> {
        let Kind::Compare(comparison) = &self.kind else { return None };
        comparison
            .targets
            .iter()
            .any(|target| matches!(target, Target::TimesFloor(_)))
            .then_some(comparison)
    }
}

pub const WORKLOADS: &[Workload] = &[
    Workload {
        name: "delta",
        title: "CPU per text delta, 100,000 deltas",
        kind: Kind::Compare(Comparison {
            scenario: Scenario::Text(100_000),
            measure: Measure::CpuPerDelta,
            floor: FLOOR_PARSE,
            only: None,
            targets: &[Target::TimesFloor(1.3), Target::BelowEveryPeer],
        }),
    },
    // Read in `main`, every chunk costs the floors and the peers a trip through the scheduler.
    Workload {
        name: "delta-task",
        title: "CPU per text delta, read on a spawned task",
        kind: Kind::Compare(Comparison {
            scenario: Scenario::Text(100_000),
            measure: Measure::CpuPerDeltaOnTask,
            floor: FLOOR_PARSE,
            only: None,
            targets: &[Target::BelowEveryPeer],
        }),
    },
    Workload {
        name: "loop",
        title: "CPU for 200 tool rounds with 4 KB results",
        kind: Kind::Compare(Comparison {
            scenario: Scenario::Loop(200),
            measure: Measure::Cpu,
            floor: FLOOR_DISCARD,
            only: None,
            targets: &[Target::TimesFloor(1.25), Target::BelowEveryPeer],
        }),
    },
    Workload {
        name: "memory",
        title: "RSS per open stream, 2,000 streams",
        kind: Kind::Compare(Comparison {
            scenario: Scenario::Slow(60),
            measure: Measure::MemoryPerStream,
            floor: FLOOR_PARSE,
            only: None,
            targets: &[Target::TimesFloor(1.3)],
        }),
    },
    Workload {
        name: "large",
        title: "CPU for one 4 MB delta",
        kind: large(4, None, &[Target::TimesFloor(2.0)]),
    },
    // The peers are quadratic, and would take minutes at 16 MB.
    Workload {
        name: "large-1mb",
        title: "CPU for one 1 MB delta",
        kind: large(1, Some(&[AGENTKIT, FLOOR_PARSE]), &[]),
    },
    Workload {
        name: "large-16mb",
        title: "CPU for one 16 MB delta",
        // Linear: no more than twice the cost per byte. Quadratic growth would give 256.
        kind: large(16, Some(&[AGENTKIT, FLOOR_PARSE]), &[Target::TimesOwn(32.0, "large-1mb")]),
    },
    Workload {
        name: "reuse",
        title: "Connections for 21 requests, with the HTTP terminator 5 ms late",
        kind: Kind::Compare(Comparison {
            scenario: Scenario::LateLoop(20),
            measure: Measure::Connections,
            floor: FLOOR_PARSE,
            only: None,
            targets: &[Target::AtMost(1.0)],
        }),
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
        name: "store",
        title: "Commit, fork and resume as a session grows",
        kind: Kind::CargoBench("store"),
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
];

const fn large(
    megabytes: usize,
    only: Option<&'static [&'static str]>,
    targets: &'static [Target],
) -> Kind {
    let scenario = Scenario::Large(megabytes * MB);
    Kind::Compare(Comparison { scenario, measure: Measure::Cpu, floor: FLOOR_PARSE, only, targets })
}
