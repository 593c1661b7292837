//! The Grep tool.

use std::{
    io::{self, Read, Seek},
    path::Path,
};

use agentkit_core::{
    CallKind, Preview, Tool, ToolContext, ToolDefinition, ToolOutput, Value, async_trait,
};
use encoding_rs::Encoding;
use grep_matcher::{LineTerminator, Matcher};
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{Searcher, SearcherBuilder, Sink, SinkContext, SinkMatch};
use unicode_normalization::UnicodeNormalization;

use super::{DIRECTORY, describe_lookup, results::Found, walk::Walk};
use crate::{
    Workspace,
    input::{self, Input, Parameter, correct, optional, required},
    util::{
        Result,
        text::{character_start, count, head, without_ending},
    },
    workspace::{
        cancel::CancelFlag,
        encoding::{self, CHUNK, ENCODING, Format},
        protected,
    },
};

/// A longer line is shown as this much of it, around its first match.
const MAX_SHOWN_LINE: usize = 500;
/// A file with a longer line is reported as not searched.
const MAX_LINE_BYTES: usize = 256 << 20;
const MAX_CONTEXT: usize = 1000;

const PARAMETERS: &[Parameter] = &[
    required("pattern", "A regular expression"),
    DIRECTORY,
    optional("glob", "string", "Only files that fit this glob. Default: all"),
    optional("ignore_case", "boolean", "Default false"),
    optional("context", "integer", "Lines to show around each match. Default 0"),
    optional("files_only", "boolean", "List only the file names. Default false"),
    ENCODING,
    optional("multiline", "boolean", "Let a match span lines. Default false"),
    optional("before", "integer", "Lines to show before each match").unlisted(),
    optional("after", "integer", "Lines to show after each match").unlisted(),
    optional("count", "boolean", "Show only each file's number of matching lines").unlisted(),
    optional("type", "string", "One of ripgrep's file types, such as py or rust").unlisted(),
    optional("head_limit", "integer", "Most lines of the result to show").unlisted(),
    optional("offset", "integer", "Lines of the result to skip").unlisted(),
];

/// What is shown of a file that matches.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Lines,
    Name,
    Count,
}

/// `Grep {pattern, path?, glob?, ignore_case?, context?, files_only?, encoding?, multiline?}`: the
/// lines that match a regular expression, as `path:line:text`, sorted by path. It also takes Claude
/// Code's options.
///
/// It searches in this process, on all cores, and skips binary files and what `.gitignore` and
/// `.ignore` name. Dropping a call stops the search.
#[derive(Clone, Debug)]
pub struct Grep(Workspace);

impl Grep {
    /// Searches files in `workspace`.
    pub fn new(workspace: &Workspace) -> Self {
        Self(workspace.clone())
    }
}

#[async_trait]
impl Tool for Grep {
    fn definition(&self) -> ToolDefinition {
        input::definition("Grep", "Search the text of files. Shows path:line:text.", PARAMETERS)
            .read_only()
    }

    fn correct_input(&self, input: &mut Value) {
        correct::parameter_names(input, PARAMETERS);
        correct::output_mode(input);
    }

    async fn describe_call(&self, input: &Value, _: &ToolContext) -> Option<Preview> {
        Some(describe_lookup(&self.0, CallKind::Search, "Grep", input))
    }

    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput> {
        let input = correct::if_called_directly(self, input, &context);
        let input = Input::new(input, PARAMETERS)?;
        self.0.run(move |workspace, stop| grep(workspace, &input, &context, stop)).await
    }
}

fn grep(
    workspace: &Workspace,
    input: &Input,
    call: &ToolContext,
    stop: &CancelFlag,
) -> Result<ToolOutput> {
    let (pattern, named) = (input.non_empty_text("pattern")?, encoding::named_in(input)?);
    let multiline = input.flag("multiline")?;
    let matcher = matcher(pattern, input.flag("ignore_case")?, multiline)?;
    let mode = match (input.flag("files_only")?, input.flag("count")?) {
        (_, true) => Mode::Count,
        (true, false) => Mode::Name,
        (false, false) => Mode::Lines,
    };
    let context = |side| -> Result<usize> {
        let lines = input.number(side)?.or(input.number("context")?);
        Ok(lines.filter(|_| mode == Mode::Lines).unwrap_or(0).min(MAX_CONTEXT))
    };
    let (before, after) = (context("before")?, context("after")?);
    let (workspace, path) = workspace.holding(input.optional_text("path")?.unwrap_or("."));
    let workspace = &*workspace;
    let mut walk = Walk::new("Grep", workspace, call, &path, input.optional_text("glob")?)?;
    input.optional_text("type")?.map_or(Ok(()), |name| walk.select_type(name))?;
    let (offset, limit) = (input.number("offset")?, input.number("head_limit")?);
    let budget = walk.results().show_only(offset.unwrap_or(0), limit);
    if walk.is_one_file && Format::of_file(workspace.open_file(&walk.start)?, named)?.is_none() {
        return Err(format!("{} is a binary file. Grep searches only text.", walk.start).into());
    }

    let walk = &walk;
    walk.run(stop, || {
        let searcher = SearcherBuilder::new()
            .line_terminator(LineTerminator::crlf())
            .line_number(mode == Mode::Lines)
            .multi_line(multiline)
            .before_context(before)
            .after_context(after)
            .bom_sniffing(false)
            .heap_limit(Some(MAX_LINE_BYTES))
            .build();
        let mut worker = Worker {
            workspace,
            walk,
            stop,
            matcher: matcher.clone(),
            searcher,
            start: vec![0; CHUNK],
            named,
            is_ascii_pattern: pattern.is_ascii(),
            mode,
            budget,
        };
        move |shown: &Path, real: &Path| worker.visit(shown, real)
    });

    let results = walk.results();
    let mut total = count(results.files, "file");
    if mode != Mode::Name {
        total = format!("{} in {total}", count(results.matches, "line"));
    }
    let when_cut = format!("[Cut: {total} match. Narrow `pattern`, `path` or `glob`.]");
    Ok(results.render("No matches.", &when_cut).into())
}

fn matcher(pattern: &str, ignore_case: bool, multiline: bool) -> Result<RegexMatcher> {
    let mut builder = RegexMatcherBuilder::new();
    builder.case_insensitive(ignore_case).multi_line(true).crlf(true);
    if multiline {
        builder.line_terminator(None).dot_matches_new_line(true);
    }
    let matcher = builder.build(pattern).map_err(|error| {
        format!(
            "`pattern` is not a valid regular expression: {}\nTo find any of ( ) [ ] {{ }} . * + ? | \
             as text, put \\ before it. To match a line break, set `multiline`.",
            head(&error.to_string(), 1000)
        )
    })?;
    // A file may spell `é` as two characters. Inside a class that cannot be expressed.
    if pattern.is_ascii() || pattern.contains('[') {
        return Ok(matcher);
    }
    let either_spelling = |c: char| match c.nfd().collect::<String>() {
        parts if parts.chars().count() > 1 => format!("(?:{c}|{parts})"),
        _ => c.to_string(),
    };
    Ok(builder.build(&pattern.nfc().map(either_spelling).collect::<String>()).unwrap_or(matcher))
}

struct Worker<'a> {
    workspace: &'a Workspace,
    walk: &'a Walk<'a>,
    stop: &'a CancelFlag,
    matcher: RegexMatcher,
    searcher: Searcher,
    /// Room for the start of a file, which is usually all of it.
    start: Vec<u8>,
    named: &'static Encoding,
    is_ascii_pattern: bool,
    mode: Mode,
    budget: usize,
}

impl Worker<'_> {
    fn visit(&mut self, shown: &Path, real: &Path) {
        match self.search(shown, real) {
            Ok(mut found) if found.matches > 0 => {
                match self.mode {
                    Mode::Lines => {}
                    Mode::Name => found.text = format!("{}\n", shown.display()),
                    Mode::Count => found.text = format!("{}:{}\n", shown.display(), found.matches),
                }
                self.walk.results().add(shown, found);
            }
            Err(cause) if self.workspace.dir().is_file(real) => {
                self.walk.results().fail(format_args!("{}: {cause}", shown.display()));
            }
            _ => {}
        }
    }

    fn search(&mut self, shown: &Path, real: &Path) -> io::Result<Found> {
        let file = self.workspace.open_unchecked(real)?;
        let (matcher, walk, mode) = (&self.matcher, self.walk, self.mode);
        let mut lines = Lines {
            path: shown,
            matcher,
            walk,
            mode,
            budget: self.budget,
            found: Found::default(),
        };
        let start = fill(&mut self.start, &mut self.stop.watch(&file))?;
        let Some(format) = Format::of(start, self.named) else { return Ok(lines.found) };
        let whole = start.chain(self.stop.watch(&file));
        let is_locked = || !self.workspace.unlocks("Grep", real, walk.context);
        if protected::is_private_key(real, start) && is_locked() {
            return Ok(lines.found);
        } else if (protected::is_dot_env(shown) || protected::is_dot_env(real)) && is_locked() {
            let names = protected::without_values(format.reader(whole))?;
            self.searcher.search_slice(matcher, names.as_bytes(), &mut lines)?;
        } else if !format.needs_no_decoding() {
            self.searcher.search_reader(matcher, format.reader(whole), &mut lines)?;
        } else if start.len() < CHUNK {
            self.searcher.search_slice(matcher, start, &mut lines)?;
        } else {
            self.searcher.search_reader(matcher, whole, &mut lines)?;
        }
        // Without this note, "No matches" would be a wrong answer for such a file.
        if !self.is_ascii_pattern && format.is_default() {
            (&file).rewind()?;
            if !encoding::is_utf8(self.stop.watch(&file))? {
                let cause = "it is not UTF-8; give its `encoding` to find more than ASCII";
                walk.results().fail(format_args!("{}: {cause}", shown.display()));
            }
        }
        Ok(lines.found)
    }
}

/// Reads until `buffer` is full or `source` ends.
fn fill<'a>(buffer: &'a mut [u8], source: &mut impl Read) -> io::Result<&'a [u8]> {
    let mut filled = 0;
    while let Some(room @ [_, ..]) = buffer.get_mut(filled..)
        && let length @ 1.. = source.read(room)?
    {
        filled += length;
    }
    Ok(buffer.get(..filled).unwrap_or_default())
}

/// Formats one file's lines while there is room for them, and counts its matches to the end.
struct Lines<'a> {
    path: &'a Path,
    matcher: &'a RegexMatcher,
    walk: &'a Walk<'a>,
    mode: Mode,
    budget: usize,
    found: Found,
}

impl Lines<'_> {
    fn is_full(&mut self) -> bool {
        self.found.cut = self.found.cut
            || self.found.text.len() > self.budget
            || (self.found.text.is_empty() && !self.walk.results().has_room_for(self.path));
        self.found.cut
    }

    fn push(&mut self, separator: char, number: Option<u64>, line: &[u8]) {
        if !self.is_full() {
            let (path, number) = (self.path.display(), number.unwrap_or_default());
            let text = shorten(without_ending(line), self.matcher);
            self.found.text += &format!("{path}{separator}{number}{separator}{text}\n");
        }
    }
}

impl Sink for Lines<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, found: &SinkMatch<'_>) -> io::Result<bool> {
        for (number, line) in (found.line_number().unwrap_or_default()..).zip(found.lines()) {
            self.found.matches += 1;
            if self.mode == Mode::Lines {
                self.push(':', Some(number), line);
            }
        }
        Ok(self.mode != Mode::Name)
    }

    fn context(&mut self, _: &Searcher, line: &SinkContext<'_>) -> io::Result<bool> {
        self.push('-', line.line_number(), line.bytes());
        Ok(true)
    }

    fn context_break(&mut self, _: &Searcher) -> io::Result<bool> {
        if !self.is_full() {
            self.found.text += "--\n";
        }
        Ok(true)
    }
}

fn shorten(line: &[u8], matcher: &RegexMatcher) -> String {
    if line.len() <= MAX_SHOWN_LINE {
        return String::from_utf8_lossy(line).into_owned();
    }
    let found = matcher.find(line).ok().flatten().map_or(0, |found| found.start());
    let start = character_start(line, found.saturating_sub(MAX_SHOWN_LINE / 4));
    let end = character_start(line, start + MAX_SHOWN_LINE).min(line.len());
    let dots = |left_out| if left_out { "..." } else { "" };
    format!(
        "{}{}{} [line of {} bytes shortened]",
        dots(start > 0),
        String::from_utf8_lossy(line.get(start..end).unwrap_or_default()),
        dots(end < line.len()),
        line.len()
    )
}
