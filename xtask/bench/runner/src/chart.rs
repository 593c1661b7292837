//! An SVG chart: a band for each headline workload, a column for each backend, and a bar for each
//! client's ratio to the floor.

use std::fmt::{self, Write};

use anyhow::{Result, ensure};
use common::Backend;

use crate::catalog::{AGENTKIT, CLIENTS};
use crate::compare::Table;
use crate::report::number;

const MARGIN: f64 = 16.0;
const LABELS: f64 = 110.0;
const COLUMN: f64 = 230.0;
const LONGEST_BAR: f64 = 170.0;
const ROW: f64 = 20.0;

pub fn draw(tables: &[Table]) -> Result<String> {
    let mut body = String::new();
    let mut bottom = 0.0;
    for table in tables.iter().filter(|table| table.workload.headline().is_some()) {
        bottom = band(&mut body, table, bottom)?;
    }
    ensure!(!body.is_empty(), "the chart needs delta, loop, memory or large, with its floor");
    let (width, height) = (MARGIN + LABELS + 3.0 * COLUMN, bottom + MARGIN);
    Ok(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">
<title>Cost as a multiple of the floor; shorter is better</title>
<rect width="100%" height="100%" fill="#fff"/>
{body}</svg>
"##
    ))
}

/// Draws one workload from `top` down, on a linear scale of its own, and returns where it ends.
fn band(svg: &mut String, table: &Table, top: f64) -> Result<f64, fmt::Error> {
    let floor = table.comparison.floor;
    let rows: Vec<_> = CLIENTS
        .iter()
        .filter(|client| client.name == floor || client.name == AGENTKIT || client.is_peer())
        .map(|client| (client.name, Backend::ALL.map(|backend| table.ratio(client.name, backend))))
        .filter(|(_, ratios)| ratios.iter().any(Option::is_some))
        .collect();
    let ratios = rows.iter().flat_map(|(_, ratios)| ratios).flatten().copied();
    let Some(largest) = ratios.reduce(f64::max) else { return Ok(top) };
    let left = |column: usize| MARGIN + LABELS + column as f64 * COLUMN;

    let mut y = top + 1.5 * ROW;
    let title = format!("{}, as a multiple of {floor}", table.workload.title);
    text(svg, MARGIN, y, r#" font-size="14" font-weight="bold""#, &title)?;
    y += ROW;
    for (column, backend) in Backend::ALL.into_iter().enumerate() {
        text(svg, left(column), y, r##" fill="#59636e""##, backend.name())?;
    }
    for (client, ratios) in rows {
        y += ROW;
        let (colour, style) = match client {
            AGENTKIT => ("#0969da", r#" font-weight="bold""#),
            _ if client == floor => ("#d1d9e0", ""),
            _ => ("#818b98", ""),
        };
        text(svg, MARGIN, y, style, client)?;
        for (column, ratio) in ratios.into_iter().enumerate() {
            let Some(ratio) = ratio else { continue };
            let (x, length) = (left(column), (ratio / largest * LONGEST_BAR).max(1.0));
            writeln!(
                svg,
                r#"<rect x="{x}" y="{}" width="{length:.1}" height="14" fill="{colour}"/>"#,
                y - 11.0
            )?;
            text(svg, x + length + 5.0, y, style, &number(ratio))?;
        }
    }
    Ok(y)
}

fn text(svg: &mut String, x: f64, y: f64, attributes: &str, content: &str) -> fmt::Result {
    let content = content.replace('&', "&amp;").replace('<', "&lt;");
    writeln!(svg, r#"<text x="{x:.1}" y="{y}"{attributes}>{content}</text>"#)
}
