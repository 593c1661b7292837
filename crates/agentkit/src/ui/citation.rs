//! A reply's citations as a client gets them.

use std::{collections::HashMap, sync::Arc};

use super::sse::without_nulls;
use crate::{Block, Citation, Message, Source, Value, json};

/// Leaves out an address that is not safe as a link, and the quote, which can be from a hook's message.
pub(super) fn make_public(citation: &mut Citation) {
    citation.source.url.take_if(|url| !is_safe_link(url));
    citation.quote = None;
}

pub(super) fn with_public_citations(message: &Arc<Message>) -> Arc<Message> {
    if message.citations().is_empty() {
        return message.clone();
    }
    let public = |block: &Block| {
        let mut citations = block.citations();
        citations.iter_mut().for_each(make_public);
        // A vendor's own form of the block has the citations too.
        match block.as_text() {
            Some(text) => Block::text(text).with_citations(citations),
            None => block.clone(),
        }
    };
    Arc::new(Message::new(message.role, message.content.iter().map(public)))
}

/// A web address with no user or password. Browsers drop some characters from a URL and read `\` as
/// `/`, so one with those may not lead where it seems to.
fn is_safe_link(url: &str) -> bool {
    let Some((scheme, rest)) = url.split_once("://") else { return false };
    let host = rest.split(['/', '?', '#']).next().unwrap_or_default();
    ["http", "https"].iter().any(|web| scheme.eq_ignore_ascii_case(web))
        && !host.is_empty()
        && !host.contains('@')
        && !url.contains(|c: char| c.is_control() || c == '\\')
}

/// A source that a reply cites.
pub(super) struct Cited {
    pub(super) source: Source,
    /// Each citation's `start` and `end` in the reply's text, and its `page` of a PDF. They count
    /// UTF-16 units, as JavaScript does.
    pub(super) spans: Vec<Value>,
}

/// The sources of a reply, each once, in the order of their first citations.
pub(super) fn cited_by(reply: &Message) -> Vec<Cited> {
    let citations = reply.citations();
    if citations.is_empty() {
        return Vec::new();
    }
    let mut units_before = vec![0];
    for c in reply.text().chars() {
        let units = units_before[units_before.len() - 1] + c.len_utf16();
        units_before.extend(std::iter::repeat_n(units, c.len_utf8()));
    }
    let (mut all, mut positions) = (Vec::<Cited>::new(), HashMap::new());
    for Citation { source, span, page, .. } in citations {
        let at = *positions.entry(source.clone()).or_insert_with(|| {
            all.push(Cited { source, spans: Vec::new() });
            all.len() - 1
        });
        let [start, end] = [span.start, span.end].map(|byte| units_before.get(byte));
        all[at].spans.push(without_nulls(json!({"start": start, "end": end, "page": page})));
    }
    all
}
