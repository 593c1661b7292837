//! Read's view of a Jupyter notebook: its cells, their outputs and their plots.

use std::io::Read;

use agentkit_core::{Block, ToolOutput, Value};
use base64::{Engine, engine::general_purpose::STANDARD};

use super::read::{MAX_IMAGE_BYTES, image_type};
use crate::util::{
    Result,
    text::{count, head},
};

const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_OUTPUT_BYTES: usize = 4000;
const MAX_IMAGES: usize = 10;

/// The cells, or `None` for a file that is no notebook of format 4, which is better seen as text.
pub(super) fn cells(text: impl Read) -> Option<Vec<Value>> {
    let mut notebook: Value = serde_json::from_reader(text.take(MAX_FILE_BYTES)).ok()?;
    serde_json::from_value(notebook.get_mut("cells")?.take()).ok()
}

/// At most `limit` cells from the `first`, which counts from 1, in `budget` bytes of text.
pub(super) fn show(
    cells: &[Value],
    first: usize,
    limit: usize,
    budget: usize,
) -> Result<ToolOutput> {
    if cells.is_empty() {
        return Ok("[The notebook has no cells.]".into());
    }
    if first > cells.len() {
        return Err(format!("The notebook has only {}.", count(cells.len(), "cell")).into());
    }
    let (mut blocks, mut room, mut images, mut last) = (Vec::new(), budget, 0, first - 1);
    for cell in cells.iter().skip(first - 1).take(limit) {
        let (text, mut plots) = render(cell, last + 1);
        if last >= first && (text.len() > room || images + plots.len() > MAX_IMAGES) {
            break;
        }
        let shown = head(&text, room);
        let is_cut = shown.len() < text.len() || plots.len() > MAX_IMAGES;
        let note = if is_cut { "\n[The cell is cut. Grep can find text in it.]\n" } else { "" };
        plots.truncate(MAX_IMAGES);
        (room, images, last) = (room - shown.len(), images + plots.len(), last + 1);
        blocks.push(Block::text(format!("{shown}{note}")));
        blocks.extend(plots);
    }
    let mut note = "[The file is JSON, which Edit must match and Grep shows.".to_owned();
    if last < cells.len() {
        let (total, next) = (cells.len(), last + 1);
        note += &format!(" Cells {first}-{last} of {total}. For more, Read with offset {next}.");
    }
    blocks.push(Block::text(note + "]"));
    Ok(blocks.into())
}

fn render(cell: &Value, number: usize) -> (String, Vec<Block>) {
    let kind = head(cell["cell_type"].as_str().unwrap_or("unknown"), 20);
    let mut text = format!("[Cell {number}: {kind}]\n{}\n", joined(&cell["source"]).trim_end());
    let mut plots = Vec::new();
    for output in cell["outputs"].as_array().into_iter().flatten() {
        let data = &output["data"];
        let plot = ["image/png", "image/jpeg", "image/gif"].iter().find_map(|k| image(&data[k]));
        let said = match output["output_type"].as_str() {
            Some("stream") => joined(&output["text"]),
            Some("error") => format!("{}: {}", joined(&output["ename"]), joined(&output["evalue"])),
            _ => {
                let forms = ["text/plain", "text/markdown", "text/html"].map(|form| &data[form]);
                forms.into_iter().find(|form| !form.is_null()).map(joined).unwrap_or_default()
            }
        };
        let shown = head(&said, MAX_OUTPUT_BYTES);
        let cut = if shown.len() < said.len() { "\n[The output is cut.]" } else { "" };
        let image = if plot.is_some() { ", with the image below" } else { "" };
        text += &format!("[Output{image}]\n{}{cut}\n", shown.trim_end());
        plots.extend(plot);
    }
    (text, plots)
}

/// A notebook holds text as a string, or as a list of its lines.
fn joined(text: &Value) -> String {
    match text {
        Value::Array(lines) => lines.iter().filter_map(Value::as_str).collect(),
        text => text.as_str().unwrap_or_default().into(),
    }
}

fn image(encoded: &Value) -> Option<Block> {
    let data = STANDARD.decode(joined(encoded).replace(['\n', '\r'], "")).ok()?;
    let media_type = image_type(&data, true).filter(|_| data.len() as u64 <= MAX_IMAGE_BYTES)?;
    Some(Block::image_data(media_type, data))
}
