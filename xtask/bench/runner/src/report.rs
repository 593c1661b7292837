//! Printing results, for people or as JSON rows.

use common::{Backend, Figure};
use serde_json::json;

use crate::catalog::{FLOOR_DISCARD, FLOOR_PARSE, Workload};
use crate::compare::{Table, Target};

pub struct Report {
    json: bool,
    /// For each target, whether it was met, if it was measured.
    verdicts: Vec<Option<bool>>,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self { json, verdicts: Vec::new() }
    }

    pub fn table(&mut self, table: &Table, earlier: &[Table]) {
        let Workload { name, title, .. } = table.workload;
        if self.json {
            for cell in &table.cells {
                let (backend, client) = (cell.backend.name(), cell.client.name);
                let value = (cell.median() * 1e4).round() / 1e4;
                let row =
                    json!({"workload": name, "backend": backend, "client": client, "value": value});
                println!("{row}");
            }
            return;
        }
        println!("{name}: {title} ({})", table.comparison.measure.unit());
        row(["backend", "client", "median", "least to most", "x parse", "x discard"]);
        for cell in &table.cells {
            let (least, most) = cell.range();
            let times = |floor| match table.median(floor, cell.backend) {
                Some(floor) => format!("{:.2}", cell.median() / floor),
                None => "-".into(),
            };
            row([
                cell.backend.name(),
                cell.client.name,
                &number(cell.median()),
                &format!("{} to {}", number(least), number(most)),
                &times(FLOOR_PARSE),
                &times(FLOOR_DISCARD),
            ]);
        }
        for target in table.comparison.targets {
            self.target(table, target, earlier);
        }
        println!();
    }

    fn target(&mut self, table: &Table, target: &Target, earlier: &[Table]) {
        let wording = match target {
            Target::AtMost(limit) => format!("at most {limit}"),
            Target::TimesFloor(limit) => format!("at most {limit} x {}", table.comparison.floor),
            Target::TimesOwn(limit, name) => format!("at most {limit} x its own {name}"),
            Target::BelowEveryPeer => "below 1 x the best peer".into(),
        };
        let outcomes = Backend::ALL.map(|backend| {
            let judged = table.judge(target, backend, earlier);
            let figure = judged.map(|(figure, _)| format!(" ({figure:.2})")).unwrap_or_default();
            format!("{} {}{figure}", backend.name(), self.verdict(judged.map(|(_, met)| met)))
        });
        println!("  target, agentkit {wording}: {}", outcomes.join(", "));
    }

    pub fn figures(&mut self, workload: &Workload, figures: &[Figure]) {
        if self.json {
            for Figure { name, value, unit, .. } in figures {
                let row =
                    json!({"workload": workload.name, "name": name, "value": value, "unit": unit});
                println!("{row}");
            }
            return;
        }
        println!("{}: {}", workload.name, workload.title);
        let width = figures.iter().map(|figure| figure.name.len()).max().unwrap_or(0);
        for Figure { name, value, unit, at_most } in figures {
            print!("  {name:<width$} {:>9} {unit}", number(*value));
            if let Some(limit) = at_most {
                print!("  target at most {limit}: {}", self.verdict(Some(value <= limit)));
            }
            println!();
        }
        println!();
    }

    /// Counts a benchmark that has printed its own figures as one target.
    pub fn own_report(&mut self, met: bool) {
        println!("  all its targets: {}\n", self.verdict(Some(met)));
    }

    pub fn summary(&self) {
        if !self.json {
            let count = |wanted| self.verdicts.iter().filter(|verdict| **verdict == wanted).count();
            let (met, missed, unknown) = (count(Some(true)), count(Some(false)), count(None));
            println!("Targets: {met} met, {missed} missed, {unknown} not measured.");
        }
    }

    fn verdict(&mut self, met: Option<bool>) -> &'static str {
        self.verdicts.push(met);
        match met {
            Some(true) => "met",
            Some(false) => "MISSED",
            None => "not measured",
        }
    }
}

fn row([backend, client, median, range, parse, discard]: [&str; 6]) {
    println!("  {backend:<13}{client:<15}{median:>8}{range:>18}{parse:>10}{discard:>11}");
}

/// About three significant digits.
pub fn number(value: f64) -> String {
    let decimals = match value.abs() {
        size if size >= 100.0 || size.fract() == 0.0 => 0,
        10.0.. => 1,
        0.1.. => 2,
        _ => 4,
    };
    format!("{value:.decimals$}")
}
