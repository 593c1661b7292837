//! Printing results, as Markdown tables or as JSON rows.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use common::{Cause, Figure};
use serde_json::json;

use crate::catalog::{AGENTKIT, Workload};
use crate::table::{Cell, Table};

pub struct Report {
    json: bool,
    /// A page in which each table replaces the one between its workload's marks.
    page: Option<PathBuf>,
    /// For each target, whether it was met, if it was measured.
    verdicts: Vec<Option<bool>>,
}

impl Report {
    pub fn new(json: bool, page: Option<PathBuf>) -> Self {
        Self { json, page, verdicts: Vec::new() }
    }

    pub fn table(&mut self, table: &Table, earlier: &[Table]) -> Result<()> {
        if self.json {
            table.cells.iter().for_each(|cell| print_json(table.workload, cell));
            return Ok(());
        }
        let row = |first: String, rest: &mut dyn FnMut(&str) -> String| {
            let rest = table.backends.iter().map(|backend| rest(backend));
            [first].into_iter().chain(rest).collect()
        };
        let sessions = table.cells.first().and_then(|cell| cell.sessions);
        let unit =
            sessions.map_or(table.unit.into(), |n| format!("{}, with {n} sessions", table.unit));
        let mut rows = vec![row(unit, &mut |backend| backend.into())];
        for client in table.clients() {
            let http = table.cells.iter().find(|cell| cell.client == client).and_then(|c| c.http);
            let name = if client == AGENTKIT { format!("**{client}**") } else { client.into() };
            let name = http.map_or(name.clone(), |version| format!("{name}, HTTP/{version}"));
            rows.push(row(name, &mut |backend| {
                table.cell(client, backend).map_or("-".into(), figure)
            }));
        }
        for client in table.clients() {
            for cause in Cause::ALL {
                let losses = |backend: &str| {
                    let bill = table.cell(client, backend).and_then(|cell| cell.bill.as_ref());
                    bill.map_or(0, |bill| bill.losses.iter().filter(|l| l.cause == cause).count())
                };
                if table.backends.iter().any(|backend| losses(backend) > 0) {
                    let name = format!("{client}: caches lost by {cause}");
                    rows.push(row(name, &mut |backend| losses(backend).to_string()));
                }
            }
        }
        // The page has each target's ratio, without its limit or its verdict.
        let mut page_rows = rows.clone();
        for target in table.targets {
            let is_new =
                |ratio: &String| page_rows.iter().all(|row: &Vec<String>| row[0] != *ratio);
            if let Some(ratio) = target.ratio().filter(is_new) {
                page_rows.push(row(ratio, &mut |backend| {
                    table
                        .judge(target, backend, earlier)
                        .map_or("-".into(), |(figure, _)| number(figure))
                }));
            }
            rows.push(row(format!("Target: {}", target.wording()), &mut |backend| {
                let judged = table.judge(target, backend, earlier);
                let verdict = match target.is_set_for(backend) {
                    true => self.verdict(judged.map(|(_, met)| met)),
                    false => "no target",
                };
                judged
                    .map_or(verdict.into(), |(figure, _)| format!("{}, {verdict}", number(figure)))
            }));
        }
        self.show(table.workload, &markdown(&rows), &markdown(&page_rows))
    }

    pub fn figures(&mut self, workload: &Workload, figures: &[Figure]) -> Result<()> {
        if self.json {
            for Figure { name, value, unit, .. } in figures {
                let row =
                    json!({"workload": workload.name, "name": name, "value": value, "unit": unit});
                println!("{row}");
            }
            return Ok(());
        }
        let mut rows = vec![["Measure", "Result", "Target"].map(String::from).into()];
        for Figure { name, value, unit, at_most } in figures {
            let target = at_most
                .map(|limit| format!("at most {limit}, {}", self.verdict(Some(*value <= limit))));
            rows.push(vec![
                name.clone(),
                format!("{} {unit}", number(*value)),
                target.unwrap_or_default(),
            ]);
        }
        let page_rows: Vec<_> = rows.iter().map(|row| row[..2].to_vec()).collect();
        self.show(workload, &markdown(&rows), &markdown(&page_rows))
    }

    fn show(
        &self,
        Workload { name, title, .. }: &Workload,
        report: &str,
        text: &str,
    ) -> Result<()> {
        println!("{name}: {title}\n\n{report}");
        let Some(path) = &self.page else { return Ok(()) };
        let failed = || format!("cannot update {}", path.display());
        let page = fs::read_to_string(path).with_context(failed)?;
        let (start, end) = (format!("<!-- {name} -->\n"), format!("<!-- /{name} -->"));
        let Some((before, rest)) = page.split_once(&start) else { return Ok(()) };
        let (_, after) =
            rest.split_once(&end).with_context(|| format!("{}: no {end}", failed()))?;
        fs::write(path, format!("{before}{start}\n{text}\n{end}{after}")).with_context(failed)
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

fn print_json(workload: &Workload, cell: &Cell) {
    let value = (cell.median() * 1e4).round() / 1e4;
    let mut row = json!({
        "workload": workload.name, "backend": cell.backend, "client": cell.client, "value": value,
    });
    if let Some(version) = cell.http {
        row["http"] = version.into();
        row["sessions"] = json!(cell.sessions);
        row["lagged"] = cell.lagged.into();
    }
    if let Some(bill) = &cell.bill {
        row["bill"] = json!(bill);
    }
    println!("{row}");
}

/// The median, with the range of the runs if they differ.
fn figure(cell: &Cell) -> String {
    let (median, (least, most)) = (number(cell.median()), cell.range());
    let (least, most) = (number(least), number(most));
    let lag = if cell.lagged { ", fell behind" } else { "" };
    if least == most {
        format!("{median}{lag}")
    } else {
        format!("{median} ({least} to {most}){lag}")
    }
}

/// A table whose first row is its head, padded so that it also reads well as plain text.
fn markdown(rows: &[Vec<String>]) -> String {
    let Some((head, body)) = rows.split_first() else { return String::new() };
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..head.len()).filter_map(width).collect();
    let rule = widths.iter().map(|width| "-".repeat(*width)).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:<width$}"));
        format!("| {} |\n", cells.collect::<Vec<_>>().join(" | "))
    };
    [head, &rule].into_iter().chain(body).map(line).collect()
}

/// About three significant digits.
pub fn number(value: f64) -> String {
    let decimals = match value.abs() {
        size if size >= 100.0 || size.fract() == 0.0 => 0,
        10.0.. => 1,
        1.0.. => 2,
        0.1.. => 3,
        _ => 4,
    };
    format!("{value:.decimals$}")
}
