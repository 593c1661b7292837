//! The YAML at the top of a `SKILL.md`.

use yaml_rust2::{Event, parser::Parser};

/// The front matter's lines. Each field is parsed alone, so that a mistake in a field that is not
/// used costs nothing.
pub(super) struct FrontMatter<'a>(Vec<&'a str>);

/// The front matter of `text`, and the Markdown after it.
pub(super) fn split(text: &str) -> Result<(FrontMatter<'_>, String), String> {
    let is_fence = |line: &str| line.trim_end() == "---";
    let mut lines = text.trim_start().lines();
    if !lines.next().is_some_and(is_fence) {
        return Err("it does not start with `---` and a `description`".into());
    }
    let length = lines.clone().position(is_fence).ok_or("its front matter has no closing `---`")?;
    let fields = lines.by_ref().take(length).collect();
    let body: Vec<_> = lines.skip(1).collect();
    Ok((FrontMatter(fields), body.join("\n").trim().to_owned()))
}

impl FrontMatter<'_> {
    /// The text of the field `key`, if it has any.
    pub(super) fn text(&self, key: &str) -> Result<Option<String>, String> {
        let mut lines = self.0.iter().copied();
        let first = lines.find_map(|line| {
            let (name, value) = line.split_once(':')?;
            (name.trim_end().trim_matches(['"', '\'']) == key).then_some(value)
        });
        let Some(first) = first else { return Ok(None) };
        let continued = lines.take_while(|line| line.is_empty() || line.starts_with([' ', '\t']));
        let value = continued.fold(first.to_owned(), |value, line| value + "\n" + line);
        let text = match scalar(&format!("key: {value}\n")) {
            Some(text) => text,
            // People write `description: Use when: ...`, which is not YAML but has one meaning.
            None if !value.trim_start().starts_with(['"', '\'', '|', '>', '{', '&']) => value,
            None => return Err(format!("its `{key}` is not valid YAML text; check the quotes")),
        };
        Ok(Some(text.trim().to_owned()).filter(|text| !text.is_empty()))
    }
}

/// The value of a YAML mapping of one key, if that value is text.
fn scalar(yaml: &str) -> Option<String> {
    let mut parser = Parser::new_from_str(yaml);
    let mut scalars = Vec::new();
    loop {
        match parser.next_token().ok()?.0 {
            Event::Scalar(text, ..) => scalars.push(text),
            Event::MappingStart(..) | Event::SequenceStart(..) if !scalars.is_empty() => {
                return None;
            }
            Event::StreamEnd => return <[String; 2]>::try_from(scalars).ok().map(|[_, text]| text),
            _ => {}
        }
    }
}
