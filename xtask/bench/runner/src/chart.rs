//! An SVG chart: a band for each of the main workloads, a column for each backend, and a bar for each
//! client's ratio to the floor.

use std::fmt::{self, Write};

use anyhow::{Result, ensure};

use crate::catalog::{AGENTKIT, CHARTED, CLIENTS};
use crate::report::number;
use crate::table::Table;

const MARGIN: f64 = 16.0;
const LABELS: f64 = 130.0;
const COLUMN: f64 = 230.0;
const LONGEST_BAR: f64 = 170.0;
const ROW: f64 = 20.0;

pub fn draw(tables: &[Table]) -> Result<String> {
    let mut body = String::new();
    let mut bottom = 0.0;
    for (name, floor) in CHARTED {
        if let Some(table) = tables.iter().find(|table| table.workload.name == name) {
            bottom = band(&mut body, table, floor, bottom)?;
        }
    }
    let names = CHARTED.map(|(name, _)| name).join(", ");
    ensure!(!body.is_empty(), "the chart needs one of {names}, with its floor");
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
fn band(svg: &mut String, table: &Table, floor: &str, top: f64) -> Result<f64, fmt::Error> {
    let ratio =
        |client, backend| Some(table.median(client, backend)? / table.median(floor, backend)?);
    let row = |client| table.backends.iter().map(|backend| ratio(client, backend)).collect();
    let rows: Vec<(_, Vec<_>)> =
        table.clients().into_iter().map(|client| (client, row(client))).collect();
    let ratios = rows.iter().flat_map(|(_, ratios)| ratios).flatten().copied();
    let Some(largest) = ratios.reduce(f64::max) else { return Ok(top) };
    let left = |column: usize| MARGIN + LABELS + column as f64 * COLUMN;

    let mut y = top + 1.5 * ROW;
    let title = format!("{}, as a multiple of {floor}", table.workload.title);
    text(svg, MARGIN, y, r#" font-size="14" font-weight="bold""#, &title)?;
    y += ROW;
    for (column, backend) in table.backends.iter().enumerate() {
        text(svg, left(column), y, r##" fill="#59636e""##, backend)?;
    }
    for (client, ratios) in rows {
        y += ROW;
        let (colour, style) = match client {
            AGENTKIT => ("#0969da", r#" font-weight="bold""#),
            _ if client.starts_with(AGENTKIT) => ("#54aeff", ""),
            _ if CLIENTS.iter().any(|peer| peer.name == client && peer.is_peer()) => {
                ("#818b98", "")
            }
            _ => ("#d1d9e0", ""),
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
