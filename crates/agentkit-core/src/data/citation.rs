//! The sources that a prompt or a tool supplies, and a model's citations of them and of the web.
//!
//! A source is an ordinary block with a name, so whatever redacts, shortens or measures text does the
//! same to a source. A vendor's own citations stay in a block's native data, where they must be for
//! replay and where every release has stored them, and are read from there.

use std::{collections::HashMap, ops::Range};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{block::Block, block::Native, history::History};
use crate::util::ids::stable_hash;

/// The most citations of one block.
pub(super) const MAX_CITATIONS: usize = 4096;
/// The letters and digits of a label. Two of a thousand sources share one in under 1% of cases.
const LABEL_LEN: u32 = 5;
/// The native formats that hold a text's `citations` or `annotations`.
const FORMATS: [&str; 3] = ["claude.block", "openai.item", "openai-chat.block"];

/// Something that a model can cite.
///
/// ```
/// use agentkit_core::{Block, Message, Source};
///
/// let policy = Source::new("Returns").url("https://example.com/returns").id("kb-17");
/// let prompt = Message::user("How long do I have?").with(Block::text("30 days.").with_source(policy));
/// assert!(prompt.content[1].source.is_some());
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Source {
    /// Its title or file name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    /// Its address. It can come from a web page, so check the scheme before you make it a link.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// Your own key for it, which no model is sent, or a vendor's id of a file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
}

impl Source {
    /// A source with this title.
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: Some(title.into()), ..Self::default() }
    }

    /// Sets its address.
    #[must_use]
    pub fn url(self, url: impl Into<String>) -> Self {
        Self { url: Some(url.into()), ..self }
    }

    /// Sets your own key for it.
    #[must_use]
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    pub(crate) fn texts(&self) -> impl Iterator<Item = &String> {
        [&self.title, &self.url, &self.id].into_iter().flatten()
    }

    pub(crate) fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        [&mut self.title, &mut self.url, &mut self.id].into_iter().flatten()
    }

    /// What a model writes to cite it, such as `#k3f9a`. A number would come to mean another source
    /// once a view leaves out earlier ones.
    pub(crate) fn label(&self) -> String {
        let hash = self.texts().fold(0, |hash, text| stable_hash(hash, text.as_bytes()));
        let digits = (0..LABEL_LEN).map(|place| (hash / 36_u64.pow(place) % 36) as u32);
        ['#'].into_iter().chain(digits.filter_map(|digit| char::from_digit(digit, 36))).collect()
    }

    /// Its title and address, for a protocol that needs both. The vendor's citations repeat them.
    pub(crate) fn names(&self) -> [String; 2] {
        let given = [&self.title, &self.url].map(|name| name.clone());
        given
            .map(|name| name.filter(|name| !name.trim().is_empty()).unwrap_or_else(|| self.label()))
    }
}

/// A model's reference to a source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Citation {
    /// What is cited. One that you supplied comes back as you gave it.
    pub source: Source,
    /// The passage of the source, if the vendor gives it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quote: Option<String>,
    /// The page of a PDF on which that passage begins, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub page: Option<u64>,
    /// The bytes of the reply's text that it belongs to: the statement, or the model's own mark or
    /// link after it. A footnote goes at their end.
    pub span: Range<usize>,
}

impl Citation {
    /// A citation with no quote.
    pub fn new(source: Source, span: Range<usize>) -> Self {
        Self { source, quote: None, page: None, span }
    }

    /// Reads a vendor's citation of a block whose characters begin at the offsets `starts`, the last of
    /// which is its end.
    fn from_native(native: &Value, starts: &[usize]) -> Option<Self> {
        let kind = native["type"].as_str()?;
        let fields = native.get(kind).unwrap_or(native);
        let text = |names: &[&str]| {
            let mut texts = names.iter().filter_map(|name| fields[name].as_str());
            texts.find(|text| !text.is_empty()).map(str::to_owned)
        };
        let end = *starts.last()?;
        let offset = |name| {
            let index = usize::try_from(fields[name].as_u64()?).ok()?;
            Some(starts.get(index).copied().unwrap_or(end))
        };
        let span = match (offset("start_index"), offset("end_index").or(offset("index"))) {
            (_, None | Some(0)) => 0..end,
            (start, Some(end)) => start.unwrap_or(end)..end,
        };
        (kind.ends_with("_citation") || kind.ends_with("_location")).then(|| Self {
            source: Source {
                title: text(&["title", "document_title", "filename"]),
                url: text(&["url"]),
                id: text(&["source", "file_id"]),
            },
            quote: text(&["cited_text", "content"]),
            page: fields["start_page_number"].as_u64(),
            span,
        })
    }

    /// The one source among `supplied` that a vendor's citation names. The quote tells apart the
    /// parts of one page.
    fn named_source<'a>(&self, supplied: &[(&'a Source, &Block)]) -> Option<&'a Source> {
        let Source { title, url: None, id } = &self.source else { return None };
        let passage = self.quote.as_deref().and_then(|quote| quote.trim().lines().next());
        let mut named = supplied.iter().filter(|(source, block)| {
            let [sent_title, address] = source.names();
            title.as_ref() == Some(&sent_title)
                && match block.as_text() {
                    Some(text) => *id == Some(address) && passage.is_none_or(|p| text.contains(p)),
                    None => id.is_none(),
                }
        });
        let (first, block) = named.next()?;
        (block.as_text().is_some() || named.all(|(other, _)| other == first)).then_some(*first)
    }
}

/// The citations of `text` that a vendor has put in its block's native data.
pub(super) fn from_native(native: &Native, text: &str) -> Option<Vec<Citation>> {
    // Most native data holds only ids, and is not worth parsing.
    if !FORMATS.contains(&&*native.format) || !native.json.contains("citation") {
        return None;
    }
    let native: Value = serde_json::from_str(&native.json).ok()?;
    let listed = native.get("citations").unwrap_or(&native["annotations"]).as_array()?;
    let starts: Vec<_> = text.char_indices().map(|(at, _)| at).chain([text.len()]).collect();
    let read = listed.iter().filter_map(|each| Citation::from_native(each, &starts));
    Some(read.take(MAX_CITATIONS).collect())
}

/// Ties the citations of a `reply` to the sources in `sent`, whether the vendor reported them or the
/// model wrote their labels.
pub(super) fn resolve(reply: &mut [Block], sent: &History) {
    let mut supplied: Option<Vec<(&Source, &Block)>> = None;
    for block in reply {
        let mut citations = block.citations();
        let Some(text) = block.as_text() else { continue };
        if citations.is_empty() && !text.contains("[#") {
            continue;
        }
        let supplied = supplied.get_or_insert_with(|| {
            let parts = sent.iter().flat_map(|message| &message.content).flat_map(Block::parts);
            parts.filter_map(|part| Some((part.source.as_deref()?, part))).collect()
        });
        if supplied.is_empty() {
            return;
        }
        for citation in &mut citations {
            if let Some(source) = citation.named_source(supplied) {
                citation.source = source.clone();
            }
        }
        let labelled = supplied.iter().map(|(source, _)| (source.label(), *source)).collect();
        let cited = citations.into_iter().chain(cited_by_label(text, &labelled));
        block.citations = cited.take(MAX_CITATIONS).collect();
    }
}

/// The citations of `blocks`, with spans in the text that these make together.
pub(crate) fn citations_of<'a>(blocks: impl IntoIterator<Item = &'a Block>) -> Vec<Citation> {
    let (mut all, mut offset) = (Vec::new(), 0);
    for block in blocks {
        all.extend(block.citations().into_iter().map(|citation| Citation {
            span: citation.span.start + offset..citation.span.end + offset,
            ..citation
        }));
        offset += block.as_text().map_or(0, str::len);
    }
    all
}

/// A span takes in the brackets beside its label. A model may put several labels in one pair.
fn cited_by_label(
    text: &str,
    sources: &HashMap<String, &Source>,
) -> impl Iterator<Item = Citation> {
    text.match_indices('#').filter_map(|(start, _)| {
        let (before, rest) = text.split_at_checked(start)?;
        let (label, after) = rest.split_at_checked(1 + LABEL_LEN as usize)?;
        let source = sources.get(label).filter(|_| !after.starts_with(char::is_alphanumeric))?;
        let end = start + label.len() + usize::from(after.starts_with(']'));
        Some(Citation::new(Source::clone(source), start - usize::from(before.ends_with('['))..end))
    })
}
