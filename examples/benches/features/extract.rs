//! The `extract` example. It has no sessions, and keeps a batch's record in a file.

use std::fs;

use agentkit_mock::Reply;
use anyhow::{Result, ensure};
use serde_json::json;

use crate::{
    Case,
    model::Script,
    process::{Process, Usage},
    program,
    rig::Rig,
    text,
};

const SCHEMA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/extract/invoice.schema.json");
const USUAL_BYTES: usize = 2000;

pub const CASES: &[Case] = &[
    Case {
        name: "documents of 2 KB, under a cap",
        size: 500,
        model: invoice,
        run: |rig, count| extract(rig, count, USUAL_BYTES, &["--cap-tokens=1000000000"]),
    },
    Case {
        name: "such documents, with `--batch`",
        size: 500,
        model: invoice,
        run: |rig, count| extract(rig, count, USUAL_BYTES, &["--batch", "--poll-seconds=0.1"]),
    },
    Case {
        name: "KB in each of 50 documents",
        size: 30,
        model: invoice,
        run: |rig, kilobytes| extract(rig, 50, kilobytes * 1000, &[]),
    },
];

fn invoice(_: usize) -> Script {
    Box::new(|number, _| {
        Reply::new()
            .text(json!({"vendor": "Café Nord", "total": number, "currency": "EUR"}).to_string())
    })
}

fn extract(rig: &Rig, count: usize, bytes: usize, options: &[&str]) -> Result<Usage> {
    let line = |id| format!("{}\n", json!({"id": id, "text": text::prose(id, bytes)}));
    let input = rig.write("documents", &(0..count).map(line).collect::<String>())?;
    let mut command = rig.command(program::example("extract"));
    command.args(["--schema", SCHEMA, "--output", "results"]).args(options).stdin(input);
    let (_, usage) = Process::run(&mut command)?;
    let results = fs::read_to_string(rig.path("results"))?;
    ensure!(results.matches(r#""value":"#).count() == count, "documents were lost");
    Ok(usage)
}
