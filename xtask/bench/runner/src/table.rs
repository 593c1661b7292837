//! The figures of one comparison, and the targets that they are held to.

use anyhow::{Context, Result};
use common::{Backend, Bill, Cause};

use crate::catalog::{AGENTKIT, CLIENTS, Workload};

/// What agentkit's median, or that of another of its clients, should be on each backend.
pub enum Target {
    AtMost(f64),
    /// The first client's median is at most this many times the second's.
    Times(&'static str, f64, &'static str),
    /// At least this many times the client's, on the backend that is named last.
    AtLeastTimes(f64, &'static str, &'static str),
    /// At most this many times its own in an earlier workload.
    TimesOwn(f64, &'static str),
    /// At most this many times the best peer's.
    BestPeer(f64),
    /// The cache is never lost for this cause.
    NoLoss(Cause),
}

impl Target {
    pub fn is_set_for(&self, backend: &str) -> bool {
        match self {
            Self::AtLeastTimes(.., only) => *only == backend,
            // Chat Completions has no form that adds a tool at the end.
            Self::NoLoss(Cause::ToolsLoaded) => backend != Backend::OpenaiChat.name(),
            _ => true,
        }
    }

    /// The ratio that it is set for, if it is set for one.
    pub fn ratio(&self) -> Option<String> {
        Some(match self {
            Self::AtMost(_) | Self::NoLoss(_) => return None,
            Self::Times(client, _, other) => format!("{client} ÷ {other}"),
            Self::AtLeastTimes(_, other, _) => format!("agentkit ÷ {other}"),
            Self::TimesOwn(_, name) => format!("agentkit ÷ its own `{name}`"),
            Self::BestPeer(_) => "agentkit ÷ the best peer".into(),
        })
    }

    pub fn wording(&self) -> String {
        let figure = self.ratio().unwrap_or_else(|| "agentkit".into());
        match self {
            Self::AtMost(limit)
            | Self::Times(_, limit, _)
            | Self::TimesOwn(limit, _)
            | Self::BestPeer(limit) => {
                format!("{figure}, at most {limit}")
            }
            Self::AtLeastTimes(limit, ..) => format!("{figure}, at least {limit}"),
            Self::NoLoss(cause) => format!("caches lost by {cause}, none"),
        }
    }
}

/// One client on one backend, which is a protocol or a store.
pub struct Cell {
    pub client: &'static str,
    pub backend: &'static str,
    /// Sorted, and not empty.
    samples: Vec<f64>,
    /// The version of HTTP, where the client had a choice.
    pub http: Option<&'static str>,
    /// How many sessions ran at once, where the machine decides it.
    pub sessions: Option<usize>,
    /// Whether a run fell behind the server's pace, so that it read several deltas at a time.
    pub lagged: bool,
    pub bill: Option<Bill>,
}

impl Cell {
    pub fn new(client: &'static str, backend: &'static str, mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        Self { client, backend, samples, http: None, sessions: None, lagged: false, bill: None }
    }

    pub fn median(&self) -> f64 {
        let count = self.samples.len();
        f64::midpoint(self.samples[(count - 1) / 2], self.samples[count / 2])
    }

    pub fn range(&self) -> (f64, f64) {
        (self.samples[0], self.samples[self.samples.len() - 1])
    }
}

/// Takes `runs` samples of each subject. The order alternates, so that a machine that drifts favours
/// none of them.
pub fn alternate<S, T>(
    subjects: &[S],
    runs: usize,
    name: impl Fn(&S) -> String,
    mut sample: impl FnMut(&S) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut samples: Vec<_> = subjects.iter().map(|_| Vec::new()).collect();
    let mut order: Vec<_> = subjects.iter().zip(&mut samples).collect();
    for _ in 0..runs {
        for (subject, taken) in &mut order {
            taken.push(sample(subject).with_context(|| name(subject))?);
        }
        order.reverse();
    }
    Ok(samples)
}

pub struct Table {
    pub workload: &'static Workload,
    pub unit: &'static str,
    pub backends: Vec<&'static str>,
    pub targets: &'static [Target],
    /// Grouped by backend.
    pub cells: Vec<Cell>,
}

impl Table {
    /// The clients that took part, in the order of their first cells.
    pub fn clients(&self) -> Vec<&'static str> {
        let mut clients = Vec::new();
        for cell in &self.cells {
            if !clients.contains(&cell.client) {
                clients.push(cell.client);
            }
        }
        clients
    }

    pub fn cell(&self, client: &str, backend: &str) -> Option<&Cell> {
        self.cells.iter().find(|cell| cell.client == client && cell.backend == backend)
    }

    pub fn median(&self, client: &str, backend: &str) -> Option<f64> {
        self.cell(client, backend).map(Cell::median)
    }

    /// The figure for `target` and whether it is met, if this run has what that takes.
    pub fn judge(&self, target: &Target, backend: &str, earlier: &[Self]) -> Option<(f64, bool)> {
        let median = |client| self.median(client, backend);
        let own = median(AGENTKIT)?;
        let at_most = |figure: f64, limit: f64| (figure, figure <= limit);
        Some(match *target {
            Target::AtMost(limit) => at_most(own, limit),
            Target::Times(client, limit, other) => at_most(median(client)? / median(other)?, limit),
            Target::AtLeastTimes(limit, other, _) => {
                let ratio = own / median(other)?;
                (ratio, ratio >= limit)
            }
            Target::TimesOwn(limit, name) => {
                let other = earlier.iter().find(|table| table.workload.name == name)?;
                at_most(own / other.median(AGENTKIT, backend)?, limit)
            }
            Target::BestPeer(limit) => {
                let mut best = f64::INFINITY;
                for peer in CLIENTS.iter().filter(|client| client.is_peer()) {
                    if peer.backends.iter().any(|known| known.name() == backend) {
                        best = best.min(median(peer.name)?);
                    }
                }
                at_most(own / best, limit)
            }
            Target::NoLoss(cause) => {
                let losses = self.cell(AGENTKIT, backend)?.bill.as_ref()?.losses.iter();
                at_most(losses.filter(|loss| loss.cause == cause).count() as f64, 0.0)
            }
        })
    }
}
