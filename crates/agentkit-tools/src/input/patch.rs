//! The patch format that OpenAI's models are trained to write. ApplyPatch and the permission rules
//! both read it here, so they see the same files.

use crate::util::{Result, text::head};

pub(crate) const TOOL_NAME: &str = "apply_patch";
const MAX_FILES: usize = 200;

pub(crate) struct FilePatch<'a> {
    pub(crate) path: &'a str,
    pub(crate) action: Action<'a>,
}

pub(crate) enum Action<'a> {
    Add(String),
    Delete,
    Update { move_to: Option<&'a str>, hunks: Vec<Hunk<'a>> },
}

#[derive(Default)]
pub(crate) struct Hunk<'a> {
    /// The text after each `@@`: lines to pass, in order, before the hunk is looked for.
    pub(crate) anchors: Vec<&'a str>,
    /// Each line with its mark: a space, `-` or `+`.
    pub(crate) lines: Vec<(char, &'a str)>,
    pub(crate) ends_file: bool,
}

impl<'a> FilePatch<'a> {
    /// Returns `None` if the line cannot stand here.
    fn push(&mut self, line: &'a str) -> Option<()> {
        match &mut self.action {
            // Models leave out the mark of an empty line.
            Action::Add(content) if line.is_empty() => content.push('\n'),
            Action::Add(content) => content.extend([line.strip_prefix('+')?, "\n"]),
            Action::Delete => return None,
            Action::Update { move_to, hunks } => match line.strip_prefix("*** Move to:") {
                Some(target) => *move_to = Some(target.trim()),
                None => push_to_hunks(hunks, line)?,
            },
        }
        Some(())
    }
}

fn push_to_hunks<'a>(hunks: &mut Vec<Hunk<'a>>, line: &'a str) -> Option<()> {
    let anchor = line.strip_prefix("@@").map(str::trim);
    if hunks.last().is_none_or(|last| anchor.is_some() && !last.lines.is_empty()) {
        hunks.push(Hunk::default());
    }
    let (hunk, mut characters) = (hunks.last_mut()?, line.chars());
    match (anchor, characters.next().unwrap_or(' ')) {
        // A unified diff's line numbers are no line of the file.
        (Some(text), _) if text.is_empty() || text.starts_with('-') && text.contains("@@") => {}
        (Some(text), _) => hunk.anchors.push(text),
        (None, mark @ (' ' | '-' | '+')) => hunk.lines.push((mark, characters.as_str())),
        _ if line.trim_end() == "*** End of File" => hunk.ends_file = true,
        _ => return None,
    }
    Some(())
}

/// Each path of a patch, with the tool whose rules hold for it. A malformed patch has none.
pub(crate) fn paths(text: &str) -> Vec<(&'static str, &str)> {
    let files = parse(text).unwrap_or_default().into_iter();
    let paths = files.flat_map(|FilePatch { path, action }| match action {
        Action::Add(_) => vec![("Write", path)],
        Action::Update { move_to: Some(target), .. } => vec![("Edit", path), ("Write", target)],
        _ => vec![("Edit", path)],
    });
    paths.collect()
}

pub(crate) fn parse(text: &str) -> Result<Vec<FilePatch<'_>>> {
    let body = text.trim().strip_prefix("*** Begin Patch");
    let body = body.and_then(|body| body.strip_suffix("\n*** End Patch")).ok_or(
        "The patch must start with the line `*** Begin Patch` and end with `*** End Patch`.",
    )?;
    let mut files = Vec::<FilePatch<'_>>::new();
    // Empty lines count only once a line of the same file follows them.
    let mut empty_lines = 0;
    for line in body.trim_start().lines() {
        if line.trim_end_matches('\r').is_empty() {
            empty_lines += 1;
            continue;
        }
        let mut lines = std::iter::repeat_n("", std::mem::take(&mut empty_lines)).chain([line]);
        let (heading, path) = line.split_once(':').unwrap_or_default();
        let action = match heading {
            "*** Add File" => Action::Add(String::new()),
            "*** Delete File" => Action::Delete,
            "*** Update File" => Action::Update { move_to: None, hunks: Vec::new() },
            _ => {
                let pushed = files.last_mut().and_then(|file| lines.try_for_each(|l| file.push(l)));
                pushed.ok_or_else(|| {
                    format!(
                        "The patch cannot have the line {:?} there. After `*** Add File: PATH` \
                         each line starts with +, and after `*** Update File: PATH` with @@, a \
                         space, - or +.",
                        head(line, 80)
                    )
                })?;
                continue;
            }
        };
        let path = path.trim();
        // Models replace a file by deleting and adding it.
        files.pop_if(|last| {
            last.path == path && matches!((&last.action, &action), (Action::Delete, Action::Add(_)))
        });
        files.push(FilePatch { path, action });
    }
    match files.len() {
        1..=MAX_FILES => Ok(files),
        _ => Err(format!("A patch must name from 1 to {MAX_FILES} files.").into()),
    }
}
