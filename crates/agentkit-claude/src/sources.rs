//! Sources in Claude's own forms, whose citations the server checks and quotes.

use agentkit_core::{
    Block, BlockKind, History, Source, ToolResult,
    kit::{self, List, Members, Sources, Writer},
};

use crate::messages::parts;

/// Whether a result goes as search results. The server takes nothing else beside them.
pub(crate) fn fill(result: &ToolResult) -> bool {
    let is_source = |block: &Block| block.source.is_some() && block.as_text().is_some();
    !result.is_error && result.content.iter().any(|b| is_source(b) && !kit::is_blank(b))
}

/// Whether any PDF is a source. The server takes citations for all documents or for none.
pub(crate) fn include_a_pdf(messages: &History) -> bool {
    let mut blocks = messages.iter().flat_map(|message| parts(message));
    blocks.any(|block| block.source.is_some() && matches!(block.kind, BlockKind::Document { .. }))
}

/// Writes a text that is not blank. The model cites whole blocks, so each paragraph is one.
pub(crate) fn write_text(source: &Source, text: &str, json: &mut Writer<'_>) {
    let [title, address] = Sources::names(source);
    json.typed("search_result").field("source", address).field("title", title).list("content");
    let paragraphs = text.split_inclusive("\n\n").flat_map(|part| part.split_inclusive("\r\n\r\n"));
    for paragraph in paragraphs.filter(|paragraph| !paragraph.trim().is_empty()) {
        json.typed("text").field("text", paragraph).end();
    }
    enable(json.end_list());
    json.end();
}

/// Adds the members that make an open document citable.
pub(crate) fn enable_for_pdf(source: Option<&Source>, json: &mut Writer<'_>) {
    let title = source.map(Sources::names).map(|[title, _]| title);
    enable(json.optional("title", title));
}

fn enable(json: &mut Writer<'_>) {
    json.key("citations").raw(r#"{"enabled":true}"#);
}

/// Whether a text's members cite a source by its place in the request, which the server checks.
pub(crate) fn cite_by_place(members: &Members<'_>) -> bool {
    let citations: List<Members<'_>> = members.parse("citations").unwrap_or_default();
    let mut kinds = citations.0.iter().map(|citation| citation.text("type"));
    kinds.any(|kind| kind.is_none_or(|kind| kind != "web_search_result_location"))
}
