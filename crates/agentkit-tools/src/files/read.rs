//! The Read tool.

use std::{
    fs::File,
    io::{self, BufRead, Read as _},
};

use agentkit_core::{
    Block, CallKind, Preview, Tool, ToolContext, ToolDefinition, ToolOutput, Value, async_trait,
};

use super::{describe_lookup, notebook, pdf};
use crate::{
    Workspace,
    input::{self, FILE_PATH, Input, Parameter, correct, optional},
    util::{
        Result,
        text::{count, head, without_ending},
    },
    workspace::{
        RelativePath,
        cancel::CancelFlag,
        encoding::{self, CHUNK, ENCODING, Format},
        protected,
    },
};

const DEFAULT_LINES: usize = 2000;
/// 5 MiB in Base64, the least that a vendor takes. A larger image would fail the whole request.
pub(crate) const MAX_IMAGE_BYTES: u64 = (5 << 20) / 4 * 3;
/// A larger file is not read to its end just to count its lines.
const MAX_COUNTED_BYTES: u64 = 64 << 20;

const PARAMETERS: &[Parameter] = &[
    FILE_PATH,
    optional("offset", "integer", "Optional. First line to show"),
    optional("limit", "integer", "Optional. Most lines to show. Default 2000"),
    ENCODING,
    optional("pages", "string", "Pages of a PDF, such as 1-5").unlisted(),
];

/// `Read {path, offset?, limit?, encoding?, pages?}`: a page of numbered lines, an image, some pages
/// of a PDF, or a notebook's cells.
///
/// Memory does not grow with a text file. Dropping a call stops the reading.
#[derive(Clone, Debug)]
pub struct Read(Workspace);

impl Read {
    /// Reads files in `workspace`.
    pub fn new(workspace: &Workspace) -> Self {
        Self(workspace.clone())
    }
}

#[async_trait]
impl Tool for Read {
    fn definition(&self) -> ToolDefinition {
        // The example makes a small model less apt to ask for one line and answer from that.
        let description = "Read a text file, with line numbers, or an image, PDF or notebook. \
                           Usually give only the path: {\"path\": \"README.md\"}";
        input::definition("Read", description, PARAMETERS).read_only()
    }

    fn correct_input(&self, input: &mut Value) {
        correct::parameter_names(input, PARAMETERS);
        if let Some(page) = input.get_mut("pages").filter(|pages| pages.is_u64()) {
            *page = if *page == 0 { Value::Null } else { page.to_string().into() };
        }
    }

    async fn describe_call(&self, input: &Value, _: &ToolContext) -> Option<Preview> {
        Some(describe_lookup(&self.0, CallKind::Read, "Read", input))
    }

    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput> {
        let input = correct::if_called_directly(self, input, &context);
        let input = Input::new(input, PARAMETERS)?;
        self.0.run(move |workspace, stop| read(workspace, &input, &context, stop)).await
    }
}

fn read(
    workspace: &Workspace,
    input: &Input,
    call: &ToolContext,
    stop: &CancelFlag,
) -> Result<ToolOutput> {
    let path = input.non_empty_text("path")?;
    let (workspace, found_as) = workspace.holding(path);
    let place = workspace.resolve_for("Read", &found_as, call)?;
    let from_end = input.negative("offset");
    let mut first = if from_end.is_some() { 1 } else { input.number("offset")?.unwrap_or(1) };
    let limit = input.number("limit")?.unwrap_or(DEFAULT_LINES);
    let failed = |cause| workspace.explain(&place, &cause);

    let file = workspace.open_file(&place)?;
    let size = file.metadata().map_err(failed)?.len();
    let mut start = Vec::new();
    // This comes first, so that a change during the reading counts as unseen.
    workspace.mark_seen(&place, call);
    (&file).take(CHUNK as u64).read_to_end(&mut start).map_err(failed)?;
    let format = Format::of(&start, encoding::named_in(input)?);
    if let Some(media_type) = image_type(&start, format.is_none()) {
        return image(file, &place, media_type, size);
    }
    if start.starts_with(b"%PDF-") {
        return pdf::show(workspace.open_file(&place)?, &place, input.optional_text("pages")?);
    }
    let Some(format) = format else {
        return Err(format!(
            "{place} is a binary file of {size} bytes. Read shows only text, PDFs, and PNG, JPEG, \
             GIF and WebP images. If it is UTF-16 text, give `encoding`: utf-16le or utf-16be."
        )
        .into());
    };

    let is_locked = || !workspace.unlocks("Read", &place.0, call);
    if protected::is_private_key(&place.0, &start) && is_locked() {
        return Err(format!("{place} is a private key, which is withheld.").into());
    }
    let is_dot_env = protected::is_dot_env(path.as_ref()) || protected::is_dot_env(&place.0);
    if place.0.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("ipynb"))
        && !is_dot_env
        && let Some(cells) =
            notebook::cells(format.reader(stop.watch(workspace.open_file(&place)?)))
    {
        first += from_end.map_or(0, |wanted| cells.len().saturating_sub(wanted));
        return notebook::show(&cells, first, limit, workspace.budget());
    }
    if let Some(wanted) = from_end {
        let mut whole = format.reader(stop.watch(workspace.open_file(&place)?));
        first += skip_lines(&mut whole, usize::MAX).map_err(failed)?.saturating_sub(wanted);
    }
    let mut text: Box<dyn BufRead> = Box::new(format.reader(start.chain(stop.watch(file))));
    if is_dot_env && is_locked() {
        text = Box::new(io::Cursor::new(protected::without_values(text).map_err(failed)?));
    }
    let skipped = skip_lines(&mut text, first - 1).map_err(failed)?;
    let page = Page::read(&mut text, first, limit, workspace.budget()).map_err(failed)?;
    if page.lines == 0 && skipped == 0 {
        return Ok("[The file is empty.]".into());
    }
    if page.lines == 0 {
        let lines = count(skipped, "line");
        return Err(format!("{place} has only {lines}. Give an offset from 1 to {skipped}.").into());
    }

    let last = skipped + page.lines;
    let mut output = page.text;
    if page.cut {
        output += &format!("[Line {last} is too long and was cut. Grep can find text in it.]\n");
    }
    let extent = if size <= MAX_COUNTED_BYTES {
        let rest = skip_lines(&mut text, usize::MAX).map_err(failed)?;
        let total = (skipped + page.begun + rest).saturating_sub(usize::from(page.inside_line));
        (total > last).then(|| total.to_string())
    } else {
        let more = page.begun > page.lines || !text.fill_buf().map_err(failed)?.is_empty();
        more.then(|| format!("a file of {} MB", size / 1_000_000))
    };
    if let Some(extent) = extent {
        let next = last + 1;
        output +=
            &format!("[Lines {first}-{last} of {extent}. For more, Read with offset {next}.]\n");
    }
    if page.is_malformed {
        output += "[The file is not UTF-8: \u{FFFD} stands for other bytes. To see them, give its \
                   `encoding`, such as windows-1252.]\n";
    }
    output.pop();
    Ok(output.into())
}

#[derive(Default)]
struct Page {
    text: String,
    lines: usize,
    /// Lines taken from the reader, which can be one more than fit.
    begun: usize,
    /// Whether the reader stands inside the last of those.
    inside_line: bool,
    /// Whether the only line is longer than a page.
    cut: bool,
    /// Whether a line shows bytes that are not UTF-8.
    is_malformed: bool,
}

impl Page {
    fn read(
        text: &mut impl BufRead,
        first: usize,
        limit: usize,
        budget: usize,
    ) -> io::Result<Self> {
        let (mut page, mut bytes) = (Self::default(), Vec::new());
        while page.lines < limit && !page.cut {
            bytes.clear();
            if text.take((budget as u64).saturating_add(4)).read_until(b'\n', &mut bytes)? == 0 {
                break;
            }
            page.begun += 1;
            page.inside_line = !bytes.ends_with(b"\n") && !text.fill_buf()?.is_empty();
            let content = String::from_utf8_lossy(without_ending(&bytes));
            let line = format!("{}\t{content}", first.saturating_add(page.lines));
            if page.text.len() + line.len() > budget && page.lines > 0 {
                break;
            }
            let shown = head(&line, budget);
            page.cut = shown.len() < line.len();
            page.is_malformed |= shown.contains('\u{FFFD}') && str::from_utf8(&bytes).is_err();
            page.text.extend([shown, "\n"]);
            page.lines += 1;
        }
        Ok(page)
    }
}

/// Passes at most `limit` lines, and says how many there were.
fn skip_lines(text: &mut impl BufRead, limit: usize) -> io::Result<usize> {
    let mut skipped = 0;
    while skipped < limit && text.skip_until(b'\n')? > 0 {
        skipped += 1;
    }
    Ok(skipped)
}

/// Goes by content, since a provider refuses an image whose stated type is wrong.
pub(crate) fn image_type(start: &[u8], binary: bool) -> Option<&'static str> {
    match start {
        [0x89, b'P', b'N', b'G', b'\r', b'\n', 0x1A, b'\n', ..] => Some("image/png"),
        [0xFF, 0xD8, 0xFF, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] if binary => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

fn image(mut file: File, place: &RelativePath, media_type: &str, size: u64) -> Result<ToolOutput> {
    if size > MAX_IMAGE_BYTES {
        return Err(format!(
            "{place} is an image of {size} bytes, and the limit is {MAX_IMAGE_BYTES}. Make a \
             smaller copy and read that."
        )
        .into());
    }
    let mut data = Vec::new();
    io::Seek::rewind(&mut file)?;
    file.take(MAX_IMAGE_BYTES).read_to_end(&mut data)?;
    let caption = Block::text(format!("{place} ({media_type}, {size} bytes)"));
    Ok(vec![caption, Block::image_data(media_type, data)].into())
}
