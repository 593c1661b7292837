//! Measuring agentkit beside a floor of bare commits, on each durable store.

use anyhow::Result;
use common::Figure;

use crate::catalog::{AGENTKIT, FLOOR_COMMIT, Workload};
use crate::process;
use crate::table::{Cell, Table, Target, alternate};

const STORES: [&str; 2] = ["sqlite", "postgres"];

pub fn measure(
    workload: &'static Workload,
    is_wanted: impl Fn(&str) -> bool,
    runs: usize,
) -> Result<Table> {
    let pairs = STORES.into_iter().flat_map(|store| [(FLOOR_COMMIT, store), (AGENTKIT, store)]);
    let subjects: Vec<_> = pairs.filter(|(client, _)| is_wanted(client)).collect();
    let samples = alternate(
        &subjects,
        runs,
        |(client, store)| format!("{client} on {store}"),
        |(client, store)| {
            let output = process::output(process::sibling("p-durable")?.args([store, client]))?;
            Ok(serde_json::from_str::<Figure>(&output)?.value)
        },
    )?;
    let cells = subjects.into_iter().zip(samples);
    Ok(Table {
        workload,
        unit: "turns a second",
        backends: STORES.into(),
        targets: &[
            Target::AtLeastTimes(2.0, FLOOR_COMMIT, "sqlite"),
            Target::AtLeastTimes(1.5, FLOOR_COMMIT, "postgres"),
        ],
        cells: cells.map(|((client, store), samples)| Cell::new(client, store, samples)).collect(),
    })
}
