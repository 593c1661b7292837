//! Turns a server's result into blocks that every vendor takes, and names what is left out.

use agentkit_core::{Block, ToolOutput, Value};
use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};

use crate::{
    files::read::{MAX_IMAGE_BYTES, image_type},
    util::{Result, text::head},
    workspace::ROOM_FOR_NOTES,
};

const MAX_PDF_BYTES: usize = 10 << 20;
/// The most images and PDFs in one result.
const MAX_FILES: usize = 20;
/// How many values of a structured result are looked for in its text.
const MAX_COMPARED_VALUES: usize = 100;

/// The output for the result of a call, or the error that the result reports.
pub(super) fn convert(result: &Value, max_bytes: usize) -> Result<ToolOutput> {
    let is_error = result["isError"] == true;
    // An error is only text.
    let files_left = if is_error { 0 } else { MAX_FILES };
    let mut output =
        Output { blocks: Vec::new(), room: max_bytes - ROOM_FOR_NOTES, cut_bytes: 0, files_left };
    for block in result["content"].as_array().into_iter().flatten() {
        output.add(block);
    }
    let structured = &result["structuredContent"];
    if !structured.is_null() && !repeats(structured, &result["content"]) {
        output.text(&structured.to_string());
    }
    let Output { mut blocks, cut_bytes, .. } = output;
    if cut_bytes > 0 {
        blocks.push(Block::text(format!("\n[Cut: {cut_bytes} more bytes. Ask for less.]")));
    }
    if is_error {
        let text: String = blocks.iter().filter_map(Block::as_text).collect();
        return Err(
            if text.is_empty() { "The tool failed, and gave no reason." } else { &text }.into()
        );
    }
    Ok(if blocks.is_empty() { "[The tool gave no output.]".into() } else { blocks.into() })
}

struct Output {
    blocks: Vec<Block>,
    /// The bytes of text that may still be added.
    room: usize,
    cut_bytes: usize,
    files_left: usize,
}

impl Output {
    fn add(&mut self, block: &Value) {
        let field =
            |value: &'_ Value, key: &str| value[key].as_str().unwrap_or_default().to_owned();
        let resource = &block["resource"];
        match block["type"].as_str().unwrap_or_default() {
            "text" => self.text(&field(block, "text")),
            "image" | "audio" => self.file(&field(block, "data"), &field(block, "mimeType")),
            "resource" if resource["blob"].is_string() => {
                self.text(&format!("[{}]", field(resource, "uri")));
                self.file(&field(resource, "blob"), &field(resource, "mimeType"));
            }
            "resource" => {
                self.text(&format!("[{}]\n{}", field(resource, "uri"), field(resource, "text")));
            }
            "resource_link" => {
                let facts = ["uri", "name", "description"].map(|key| field(block, key));
                self.text(&format!("[Resource: {}]", facts.join(" ").trim_end()));
            }
            other => self.text(&format!("[Left out: content of the type {other:?}.]")),
        }
    }

    /// Adds text on a line of its own. Vendors refuse a block that has only spaces.
    fn text(&mut self, text: &str) {
        if text.trim().is_empty() {
            return;
        }
        let follows_text = self.blocks.last().is_some_and(|block| block.as_text().is_some());
        let text = if follows_text { format!("\n{text}") } else { text.to_owned() };
        let kept = head(&text, self.room);
        self.cut_bytes += text.len() - kept.len();
        self.room = if self.cut_bytes > 0 { 0 } else { self.room - kept.len() };
        if !kept.trim().is_empty() {
            self.blocks.push(Block::text(kept));
        }
    }

    /// Adds an image or a PDF. Its bytes say what it is, since a wrong label fails the request.
    fn file(&mut self, base64: &str, label: &str) {
        let label = if label.is_empty() { "a file" } else { head(label, 100) };
        let base64 = base64.split_once(";base64,").map_or(base64, |(_, data)| data);
        let Ok(data) = STANDARD_NO_PAD.decode(base64.replace(['\n', '\r', ' ', '='], "")) else {
            return self.text(&format!("[Left out: {label}, which is not valid Base64.]"));
        };
        let size = data.len();
        let block = match (image_type(&data, true), data.starts_with(b"%PDF-")) {
            (None, false) => Err("only PNG, JPEG, GIF, WebP and PDF can be shown"),
            _ if self.files_left == 0 => Err("this result has no room for it"),
            (Some(kind), _) if size as u64 <= MAX_IMAGE_BYTES => Ok(Block::image_data(kind, data)),
            (None, true) if size <= MAX_PDF_BYTES => Ok(Block::pdf_data(data)),
            _ => Err("it is too large"),
        };
        match block {
            Ok(block) => {
                self.files_left -= 1;
                self.blocks.push(block);
            }
            Err(why) => self.text(&format!("[Left out: {label} of {size} bytes; {why}.]")),
        }
    }
}

/// Whether `content` already says what `structured` does. Most servers send the same data in both,
/// but some put only a summary in the text.
fn repeats(structured: &Value, content: &Value) -> bool {
    let mut said = Vec::new();
    collect_values(content, &mut said);
    let as_json = said.iter().filter_map(|text| serde_json::from_str(text).ok());
    for json in as_json.collect::<Vec<Value>>() {
        collect_values(&json, &mut said);
    }
    let mut values = Vec::new();
    collect_values(structured, &mut values);
    let is_said = |value: &String| said.iter().any(|text| text.contains(value));
    !said.is_empty() && values.iter().take(MAX_COMPARED_VALUES).all(is_said)
}

fn collect_values(json: &Value, values: &mut Vec<String>) {
    match json {
        Value::Null => {}
        Value::String(text) => values.push(text.clone()),
        Value::Bool(_) | Value::Number(_) => values.push(json.to_string()),
        Value::Array(items) => items.iter().for_each(|item| collect_values(item, values)),
        Value::Object(object) => object.values().for_each(|item| collect_values(item, values)),
    }
}
