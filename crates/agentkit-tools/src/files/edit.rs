//! The Edit tool.

use std::collections::BTreeSet;

use agentkit_core::{
    Preview, Tool, ToolContext, ToolDefinition, ToolError, ToolOutput, Value, async_trait,
};
use memchr::{memchr_iter, memmem};
use unicode_normalization::UnicodeNormalization;

use super::{
    plan::Plan,
    planner::{Open, Planner},
};
use crate::{
    Change, Workspace,
    input::{self, FILE_PATH, Input, correct, optional, required},
    util::{
        Result,
        text::{count, head, plain_character},
    },
    workspace::{
        RelativePath,
        encoding::{ENCODING, has_cr_endings},
    },
};

/// The most that one call may add, which `replace_all` could otherwise multiply without end.
const MAX_ADDED_BYTES: usize = 256 << 20;

const NAME: &str = "Edit";
const EDIT: Planner = Planner {
    verb: NAME,
    parameters: &[
        FILE_PATH,
        required("old_string", "The exact text to replace, without line numbers"),
        required("new_string", "The text to put in its place"),
        optional("replace_all", "boolean", "Replace every occurrence. Default false"),
        ENCODING,
    ],
    paths: |input| input["path"].as_str().map(|path| (NAME, path)).into_iter().collect(),
    plan,
};

/// `Edit {path, old_string, new_string, replace_all?, encoding?}`: replaces text that occurs once.
///
/// Every other byte stays, and new text takes the file's encoding and line endings. The change is
/// atomic: after an error, a crash or a dropped call, the file is wholly old or wholly new.
#[derive(Clone, Debug)]
pub struct Edit(Workspace);

impl Edit {
    /// Edits files in `workspace`.
    pub fn new(workspace: &Workspace) -> Self {
        Self(workspace.clone())
    }

    /// What a call with `input` would change. Nothing is written.
    ///
    /// # Errors
    /// The error that the call would give for this input and the file as it is now.
    pub async fn preview(&self, mut input: Value) -> Result<Change, ToolError> {
        self.correct_input(&mut input);
        EDIT.preview(&self.0, input).await?.pop().ok_or_else(|| "Nothing would change.".into())
    }
}

#[async_trait]
impl Tool for Edit {
    fn definition(&self) -> ToolDefinition {
        let description = "Replace text in a file. old_string must occur exactly once.";
        input::definition(NAME, description, EDIT.parameters)
    }

    fn correct_input(&self, input: &mut Value) {
        correct::parameter_names(input, EDIT.parameters);
    }

    async fn describe_call(&self, input: &Value, context: &ToolContext) -> Option<Preview> {
        EDIT.describe(&self.0, input, context).await
    }

    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput> {
        let input = correct::if_called_directly(self, input, &context);
        EDIT.apply(&self.0, input, context).await
    }
}

fn plan(workspace: &Workspace, input: &Input, open: Open<'_>) -> Result<Vec<Plan>> {
    let path = input.non_empty_text("path")?;
    let (old, new) = (input.text("old_string")?, input.text("new_string")?);
    let replace_all = input.flag("replace_all")?;
    if old.is_empty() {
        return Err("`old_string` is empty. To add text, put a line next to it in both \
                    `old_string` and `new_string`. To make a file, use Write."
            .into());
    }
    if old == new {
        return Err("`old_string` and `new_string` are the same. Put the changed text in \
                    `new_string`."
            .into());
    }
    let target = open(NAME, path)?;
    let (place, original) = (&target.place, target.existing(workspace)?);
    let format = original.format.ok_or_else(|| format!("{place} is binary. Edit needs text."))?;
    let encoding = format.name();
    if format.encode(&original.text).as_ref() != Ok(&original.bytes) {
        return Err(format!(
            "Some bytes of {place} are not {encoding}, and an edit would change them. Give its \
             real `encoding`, or convert the file to UTF-8 first."
        )
        .into());
    }

    // A call that spells out a CR means the bytes as they are.
    let view =
        if old.contains('\r') { View::exact(&original.text) } else { View::of(&original.text) };
    let is_unknown = original.has_unknown_encoding();
    let (old, new) = spelling_in(&view.text, old, new).ok_or_else(|| {
        if target.is_secret() {
            format!("`old_string` is not in {place}, whose values are withheld.").into()
        } else if is_unknown && !old.is_ascii() {
            needs_encoding(place, "only its ASCII text can be found")
        } else {
            not_found(place, &view.text, old, workspace.budget() / 2)
        }
    })?;
    let starts: Vec<_> = memmem::find_iter(&view.text, &old).collect();
    let first = starts.first().copied().unwrap_or_default();
    // Searching from the end also finds an occurrence that overlaps the first.
    if !replace_all && memmem::rfind(&view.text, old.as_bytes()) != Some(first) {
        let lines: Vec<_> = starts.iter().take(10).map(|&at| view.line(at).to_string()).collect();
        return Err(format!(
            "`old_string` occurs {} times in {place} (line {}). Add the text around it to make it \
             unique, or set `replace_all` to true.",
            starts.len().max(2),
            lines.join(", ")
        )
        .into());
    }
    if starts.len().saturating_mul(new.len()) > MAX_ADDED_BYTES {
        return Err(format!("This would add over 256 MiB to {place}. Replace less.").into());
    }

    if is_unknown && new.chars().any(|c| !c.is_ascii() && !old.contains(c)) {
        return Err(needs_encoding(place, "only ASCII text can be added"));
    }
    if is_unknown && starts.iter().any(|&start| may_split_character(&view.text, start)) {
        return Err(needs_encoding(place, "`old_string` may begin inside a character"));
    }

    let text = view.replace(&starts, old.as_bytes(), new.as_bytes());
    let bytes = format.encode(&text).map_err(|lacking| {
        format!(
            "{encoding} has no {lacking:?}. Use another character, or convert {place} to UTF-8."
        )
    })?;
    let is_utf8 = |bytes: &[u8]| !bytes.is_ascii() && str::from_utf8(bytes).is_ok();
    if is_utf8(&original.bytes) && str::from_utf8(&bytes).is_err() {
        return Err(format!("{place} is UTF-8, not {encoding}. Leave `encoding` out.").into());
    }
    let report = match starts.len() {
        1 => format!("Edited {place} at line {}.", view.line(first)),
        n => format!("Edited {place} in {}, from line {}.", count(n, "place"), view.line(first)),
    };
    Ok(vec![Plan::saving(target, text, bytes, report)])
}

fn needs_encoding(place: &RelativePath, consequence: &str) -> ToolError {
    format!("{place} is not UTF-8, so {consequence}. Give its `encoding`, such as windows-1252.")
        .into()
}

/// In Shift_JIS, GBK and Big5, a character's second byte can look like a digit, a letter or `\`.
fn may_split_character(text: &[u8], start: usize) -> bool {
    matches!(text.get(start.wrapping_sub(1)..), Some([0x80..=0xFF, b'0'..=b'~', ..]))
}

/// `old` and `new` as the file spells accents, as one character or two, if it holds `old`.
fn spelling_in(text: &[u8], old: &str, new: &str) -> Option<(String, String)> {
    let spellings: [fn(&str) -> String; 3] =
        [str::to_owned, |s| s.nfc().collect(), |s| s.nfd().collect()];
    let spell =
        spellings.into_iter().find(|spell| memmem::find(text, spell(old).as_bytes()).is_some())?;
    Some((spell(old), spell(new)))
}

/// A file's text as Read shows it, with LF for every line ending, and the way back.
struct View<'a> {
    original: &'a [u8],
    text: Vec<u8>,
    /// The place in `text` of each LF that stands for CRLF.
    crlf: Vec<usize>,
    cr_endings: bool,
}

impl<'a> View<'a> {
    fn exact(original: &'a [u8]) -> Self {
        Self { original, text: original.to_vec(), crlf: Vec::new(), cr_endings: false }
    }

    fn of(original: &'a [u8]) -> Self {
        let cr_endings = has_cr_endings(original);
        let (mut text, mut crlf) = (Vec::with_capacity(original.len()), Vec::new());
        let mut bytes = original.iter().copied().peekable();
        while let Some(byte) = bytes.next() {
            match byte {
                b'\r' if bytes.peek() == Some(&b'\n') => crlf.push(text.len()),
                b'\r' if cr_endings => text.push(b'\n'),
                _ => text.push(byte),
            }
        }
        Self { original, text, crlf, cr_endings }
    }

    fn line(&self, at: usize) -> usize {
        1 + memchr_iter(b'\n', self.text.get(..at).unwrap_or_default()).count()
    }

    /// The original with `new` for the `old` at each of `starts`.
    fn replace(&self, starts: &[usize], old: &[u8], new: &[u8]) -> Vec<u8> {
        // What both share at their ends stays untouched, so mixed line endings there survive.
        let same = |(a, b): &(&u8, &u8)| a == b;
        let before = old.iter().zip(new).take_while(same).count();
        let after = old.iter().rev().zip(new.iter().rev()).take_while(same).count();
        let after = after.min(old.len().min(new.len()) - before);
        let middle = new.get(before..new.len() - after).unwrap_or_default();

        let in_original = |at: usize| at + self.crlf.partition_point(|&ending| ending < at);
        let line_ends: Vec<_> = memchr_iter(b'\n', &self.text).collect();
        let (mut result, mut copied) = (Vec::with_capacity(self.original.len()), 0);
        for start in starts {
            let (from, to) = (start + before, start + old.len() - after);
            result.extend(self.original.get(copied..in_original(from)).unwrap_or_default());
            // The new lines take the endings of the replaced ones in turn, then repeat the last.
            let [mut line, last] = [from, to].map(|at| line_ends.partition_point(|&end| end < at));
            for &byte in middle {
                if byte != b'\n' {
                    result.push(byte);
                    continue;
                }
                let end = line_ends.get(line.min(last)).or(line_ends.last());
                let crlf = end.is_some_and(|end| self.crlf.binary_search(end).is_ok());
                if crlf && !result.ends_with(b"\r") {
                    result.push(b'\r');
                }
                result.push(if self.cr_endings { b'\r' } else { b'\n' });
                line += 1;
            }
            copied = in_original(to);
        }
        result.extend(self.original.get(copied..).unwrap_or_default());
        result
    }
}

/// Shows the lines that the model most likely meant, so that it can copy them.
fn not_found(place: &RelativePath, text: &[u8], old: &str, budget: usize) -> ToolError {
    let fault = format!("`old_string` is not in {place}.");
    if text.is_empty() {
        return format!("{place} is empty. Use Write to fill it.").into();
    }
    let numbered =
        |line: &str| line.split_once('\t').is_some_and(|(n, _)| n.trim().parse::<u64>().is_ok());
    if old.lines().all(numbered) {
        return format!(
            "{fault} Leave out the line numbers and the tab that Read puts after them."
        )
        .into();
    }
    let loosely = |line: &str| {
        let visible = line.chars().filter(|c| !c.is_whitespace());
        visible.map(plain_character).collect::<String>().to_lowercase()
    };
    let text = String::from_utf8_lossy(text);
    let wanted: Vec<_> = old.lines().map(loosely).collect();
    // The longest lines are the least likely to match by chance.
    let mut anchors: Vec<_> = wanted.iter().enumerate().filter(|(_, l)| !l.is_empty()).collect();
    anchors.sort_by_key(|(_, line)| std::cmp::Reverse(line.len()));
    let nearest = anchors.into_iter().take(3).find_map(|(index, anchor)| {
        Some(text.lines().position(|line| loosely(line).contains(anchor))?.saturating_sub(index))
    });
    let Some(start) = nearest else {
        return format!("{fault} Read the file, and copy the text exactly.").into();
    };
    let lines: Vec<_> = text.lines().skip(start).take(wanted.len()).collect();
    let nearest = lines.join("\n");
    let fault = fault + &special_characters("The file", &nearest, "");
    let fault = fault + &special_characters("`old_string`", old, &nearest);
    format!(
        "{fault} Spaces, tabs and case must match. The nearest text, at line {}, is:\n{}",
        start + 1,
        head(&nearest, budget)
    )
    .into()
}

/// Names the special spaces and quotes that are in `text` and not in `except`. A model writes the
/// plain character for each of them unless it is given the code point.
fn special_characters(owner: &str, text: &str, except: &str) -> String {
    let special: BTreeSet<_> = text.chars().filter(|&c| plain_character(c) != c).collect();
    let name = |c: char| {
        let kind = if c.is_whitespace() { "special space" } else { "curly quote" };
        format!("the {kind} U+{0:04X} (\\u{0:04X} in JSON)", u32::from(c))
    };
    let names: Vec<_> =
        special.into_iter().filter(|&c| !except.contains(c)).take(6).map(name).collect();
    if names.is_empty() { String::new() } else { format!(" {owner} has {}.", names.join(", ")) }
}
