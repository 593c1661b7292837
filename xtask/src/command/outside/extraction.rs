//! Checks the batch extraction against the mock's batch API.

use std::fs::{self, File};

use agentkit_mock::{Mock, Reply, Usage};
use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::program::Program;
use super::project::Project;
use super::require_valid;

/// Costs 0.45 at the program's prices, and half of that in a batch.
const USAGE: Usage = Usage { input: 100_000, output: 10_000, cache_read: 0, cache_write: 0 };

pub(super) fn check(project: &Project) -> Result<()> {
    // The model reads the first at once, the second once it is told its fault, and never the third.
    let names = ["clear", "smudged", "torn"];
    let mock = Mock::answer(|request| {
        let is_corrected = request.prompt().contains("The lines add up to 700");
        let is_right =
            request.prompt() == "clear" || is_corrected && request.body.contains("smudged");
        Reply::new().text(invoice(if is_right { 700 } else { 100 }).to_string()).usage(USAGE)
    });
    for name in names {
        fs::write(project.folder.join(name), name)?;
    }

    // The second run must collect the first one's batches, and create none.
    for _ in 0..2 {
        let log = project.folder.join("extraction.log");
        let mut command = project.command("extraction", &mock);
        command.args(names).stderr(File::create(&log)?);
        let lines = Program::start(command)?.finish(1);
        let report = fs::read_to_string(log)?;
        // The six calls would cost 2.70 outside a batch.
        let expected = "3 invoices cost 1.350000\nError: 1 could not be read\n";
        ensure!(report == expected, "the report is {report:?}");

        let lines = lines?.into_iter().map(|line| serde_json::from_str(&line));
        let lines: Vec<Value> = lines.collect::<Result<_, _>>()?;
        let read = |path| json!({"path": path, "invoice": invoice(700)});
        ensure!(lines.starts_with(&[read("clear"), read("smudged")]), "got {lines:?}");
        ensure!(lines.len() == 3 && lines[2]["error"].is_string(), "got {lines:?}");
        ensure!(mock.batch_sizes() == [3, 2, 1], "the batches were {:?}", mock.batch_sizes());
    }
    require_valid(&mock)
}

fn invoice(total_cents: u32) -> Value {
    json!({"vendor": "Café Nord", "line_cents": [300, 400], "total_cents": total_cents})
}
