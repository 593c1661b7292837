//! The documents of the `extract` benchmarks, and the check of their results.

use std::{
    fs::File,
    io::{BufRead, BufReader, BufWriter, Write},
    path::Path,
};

use anyhow::{Context, Result};
use serde_json::Value;

pub const SCHEMA: &str =
    r#"{"type":"object","properties":{"n":{"type":"integer"}},"required":["n"]}"#;

fn id(n: usize) -> String {
    format!("00000000-0000-4000-8000-{n:012}")
}

pub fn write_input(folder: &Path, documents: usize) -> Result<()> {
    let mut input = BufWriter::new(File::create(folder.join("in"))?);
    let filler = "Some words of an invoice. ".repeat(40);
    for n in 0..documents {
        writeln!(input, r#"{{"id":"{}","text":"Number {n}. {filler}"}}"#, id(n))?;
    }
    Ok(input.flush()?)
}

/// How many documents have no line with their own value, and how many have more than one.
pub fn audit(folder: &Path, documents: usize) -> Result<(usize, usize)> {
    let mut counts = vec![0_u32; documents];
    for line in BufReader::new(File::open(folder.join("out"))?).lines() {
        let line: Value = serde_json::from_str(&line?)?;
        let n = line["value"]["n"].as_u64().map(|n| n as usize).filter(|n| line["id"] == id(*n));
        *n.and_then(|n| counts.get_mut(n)).with_context(|| format!("a wrong line: {line}"))? += 1;
    }
    let count = |wanted: fn(&&u32) -> bool| counts.iter().filter(wanted).count();
    Ok((count(|lines| **lines == 0), count(|lines| **lines > 1)))
}
