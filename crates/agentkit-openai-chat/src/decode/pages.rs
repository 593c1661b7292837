//! The pages that Perplexity lists beside its choices, and that its text cites by number.

use agentkit_core::{
    Citation, Source,
    kit::{List, Members, Text},
};
use serde_json::value::RawValue;

/// Each citation has its own copy of an address and a title, so longer ones are left out.
const MAX_NAME_BYTES: usize = 8192;

pub(super) struct Pages(Vec<Option<Source>>);

impl Pages {
    /// Reads the addresses, and the titles from the search results. Any other shape lists no page.
    pub(super) fn read(urls: &RawValue, results: Option<&RawValue>) -> Self {
        let urls: List<Text<'_>> = serde_json::from_str(urls.get()).unwrap_or_default();
        let results = results.and_then(|results| serde_json::from_str(results.get()).ok());
        let results: List<Members<'_>> = results.unwrap_or_default();
        let pages = urls.0.iter().enumerate().map(|(index, url)| {
            let result = results.0.get(index).filter(|r| r.text("url").as_ref() == Some(&url.0));
            let title = result.and_then(|result| result.text("title"));
            let mut source = Source::default().url(&**url);
            source.title = title.filter(|title| title.len() <= MAX_NAME_BYTES).map(String::from);
            (url.len() <= MAX_NAME_BYTES).then_some(source)
        });
        Self(pages.collect())
    }

    /// A citation for each mark such as `[2]`. A text with no mark cites every page as a whole.
    pub(super) fn cited_in(&self, text: &str) -> impl Iterator<Item = Citation> {
        let marks = text.match_indices('[').filter_map(|(start, _)| {
            let rest = text.get(start + 1..)?;
            let (number, after) =
                rest.split_at_checked(rest.find(|c: char| !c.is_ascii_digit())?)?;
            let page = self.0.get(number.parse::<usize>().ok()?.checked_sub(1)?)?.clone()?;
            after.starts_with(']').then(|| Citation::new(page, start..text.len() - after.len() + 1))
        });
        let mut marks = marks.peekable();
        let unmarked = if marks.peek().is_none() { &self.0[..] } else { &[] };
        marks
            .chain(unmarked.iter().flatten().map(|page| Citation::new(page.clone(), 0..text.len())))
    }
}
