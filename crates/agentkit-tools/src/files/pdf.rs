//! Read's view of a PDF: some of its pages, as a document that the model reads itself.

use std::{fs::File, io::Read, ops::RangeInclusive};

use agentkit_core::{Block, ToolOutput};
use hayro_write::{
    ChunkSettings, ExtractionQuery,
    hayro_syntax::{LoadPdfError, Pdf},
    pdf_writer::{self, Ref},
};

use crate::{
    util::{Result, text::count},
    workspace::RelativePath,
};

const MAX_FILE_BYTES: u64 = 256 << 20;
/// In Base64, it leaves room for the rest of a request of 32 MB, the least that a vendor takes.
const MAX_SHOWN_BYTES: usize = 15 << 20;
/// A page costs a model some thousands of tokens.
const DEFAULT_PAGES: usize = 10;
const MAX_PAGES: usize = 20;

/// `pages` is a page's number or a range, such as `3` or `1-5`.
pub(super) fn show(file: File, place: &RelativePath, pages: Option<&str>) -> Result<ToolOutput> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("{place} is a PDF of over 256 MiB. Split it with a command.").into());
    }
    let pdf = Pdf::new(bytes).map_err(|cause| match cause {
        LoadPdfError::Decryption(_) => format!("{place} is a PDF that needs a password."),
        LoadPdfError::Invalid => format!("{place} is a PDF file that is damaged."),
    })?;
    let total = pdf.pages().len();
    let (first, last) = pages.map_or(Ok((1, DEFAULT_PAGES)), parse_range)?;
    if first > total {
        return Err(format!("{place} has only {}.", count(total, "page")).into());
    }
    let last = last.min(total).min(first + MAX_PAGES - 1);
    // A vendor refuses an encrypted file even if it has no password, and a copy of pages is plain.
    let whole: &[u8] = pdf.data().as_ref();
    let is_whole =
        (first, last) == (1, total) && memchr::memmem::find(whole, b"/Encrypt").is_none();
    let data = if is_whole { Some(whole.to_vec()) } else { extract(&pdf, first..=last) };
    let data = data.ok_or_else(|| format!("{place} is a PDF file that is damaged."))?;
    if data.len() > MAX_SHOWN_BYTES {
        return Err(format!(
            "Pages {first}-{last} of {place} are over 15 MiB. Give fewer in `pages`."
        )
        .into());
    }
    let mut caption = format!("{place} (PDF, pages {first}-{last} of {total})");
    if last < total {
        let (next, end) = (last + 1, total.min(last + MAX_PAGES));
        caption += &format!("\n[For more, Read with pages \"{next}-{end}\".]");
    }
    Ok(vec![Block::text(caption), Block::pdf_data(data)].into())
}

fn parse_range(text: &str) -> Result<(usize, usize)> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let last = if last.trim().is_empty() { Ok(usize::MAX) } else { last.trim().parse() };
    match (first.trim().parse(), last) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok((first, last)),
        _ => Err("`pages` must be one page or one range, such as \"3\" or \"1-5\".".into()),
    }
}

/// A new PDF with these pages, which count from 1.
fn extract(pdf: &Pdf, pages: RangeInclusive<usize>) -> Option<Vec<u8>> {
    let queries: Vec<_> = pages.map(|page| ExtractionQuery::new_page(page - 1)).collect();
    let mut next = Ref::new(1);
    let catalog = next.bump();
    let new_ref = Box::new(|| next.bump());
    let copied = hayro_write::extract(pdf, new_ref, ChunkSettings::default(), &queries).ok()?;
    let pages: Vec<_> = copied.root_refs.into_iter().collect::<Result<_, _>>().ok()?;
    let mut document = pdf_writer::Pdf::new();
    document.catalog(catalog).pages(copied.page_tree_parent_ref);
    document.pages(copied.page_tree_parent_ref).count(pages.len().try_into().ok()?).kids(pages);
    document.extend(&copied.chunk);
    Some(document.finish())
}
