//! Standard input as documents, with an error in place of each bad line.

use std::{
    fmt, fs,
    io::{self, Seek},
    thread,
};

use agentkit::{Error, ErrorKind};
use serde::{
    Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};
use serde_json::value::RawValue;
use tokio::sync::mpsc;

use crate::{
    ids::{Claim, Id, Ids},
    lines::{Line, lines},
    schema,
};

/// About four times the text of a million tokens.
const MAX_LINE_BYTES: usize = 16 << 20;
const READ_AHEAD: usize = 8;
const SHAPE: &str = r#"write each document on one line, as {"id":1,"text":"..."}"#;

pub(crate) enum Entry {
    Document {
        id: Id,
        text: String,
        text_hash: u64,
        /// Whether an earlier run has a value for another text.
        has_changed: bool,
        /// The kind of error that it got in an earlier run.
        failed_before: Option<Box<str>>,
    },
    Bad {
        id: Option<Id>,
        error: Error,
    },
    /// An earlier run has its value.
    Finished,
}

impl Entry {
    pub(crate) fn text_bytes(&self) -> usize {
        match self {
            Self::Document { text, .. } => text.len(),
            Self::Bad { .. } | Self::Finished => 0,
        }
    }
}

/// Reads on a thread of its own, which does not hold up the exit while it waits for input.
pub(crate) fn read(mut ids: Ids) -> mpsc::Receiver<io::Result<Entry>> {
    let (sender, receiver) = mpsc::channel(READ_AHEAD);
    thread::spawn(move || {
        for line in lines(io::stdin(), MAX_LINE_BYTES) {
            let failed = line.is_err();
            if sender.blocking_send(line.map(|line| entry(&line, &mut ids))).is_err() || failed {
                break;
            }
        }
    });
    receiver
}

/// How many entries [`read`] will give, if standard input is a file and so can be read twice.
pub(crate) fn count() -> io::Result<Option<u64>> {
    #[cfg(unix)]
    let handle = std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned();
    #[cfg(windows)]
    let handle = std::os::windows::io::AsHandle::as_handle(&io::stdin()).try_clone_to_owned();
    let mut file = fs::File::from(handle?);
    if !file.metadata().is_ok_and(|metadata| metadata.is_file()) {
        return Ok(None);
    }
    let start = file.stream_position()?;
    let count = lines(&file, MAX_LINE_BYTES).try_fold(0, |count, line| line.map(|_| count + 1))?;
    file.seek(io::SeekFrom::Start(start))?;
    Ok(Some(count))
}

fn entry(line: &Line, ids: &mut Ids) -> Entry {
    // Even a line that is cut or damaged further on can still tell its id.
    let valid = line.bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let mut fields = Fields::default();
    let mut json = serde_json::Deserializer::from_str(valid);
    let parsed = json.deserialize_map(&mut fields).and_then(|()| json.end());
    let id = fields.id.filter(|id| id.get() != "null");

    let bad = |kind, fault: &str| Entry::Bad {
        id: id.map(RawValue::to_owned),
        error: Error::new(kind, format!("line {}: {fault}", line.number)),
    };
    let invalid = |fault: &str| bad(ErrorKind::InvalidRequest, fault);
    if line.too_long {
        let fault = format!("it is longer than {} MiB; split it", MAX_LINE_BYTES >> 20);
        return bad(ErrorKind::LimitExceeded, &fault);
    }
    if valid.len() < line.bytes.len() {
        return invalid(&format!("byte {} is not UTF-8; save the input as UTF-8", valid.len() + 1));
    }
    if let Err(fault) = parsed {
        return invalid(&format!("it is not a JSON object ({}); {SHAPE}", describe(&fault)));
    }
    let Some(id) = id else { return invalid(&format!("`id` is missing or null; {SHAPE}")) };
    let text = match fields.text.map(RawValue::get).filter(|text| text.starts_with('"')) {
        Some(text) => serde_json::from_str::<String>(text),
        None => return invalid(&format!("`text` is missing or not a string; {SHAPE}")),
    };
    let Ok(text) = text else {
        return invalid(
            "`text` holds half of a surrogate pair; complete or remove that \\u escape",
        );
    };
    if text.trim().is_empty() {
        return invalid("`text` is empty, so there is nothing to extract");
    }
    let text_hash = schema::hash(&text);
    let document = |has_changed, failed_before| Entry::Document {
        id: id.to_owned(),
        text,
        text_hash,
        has_changed,
        failed_before,
    };
    match ids.claim(id, line.number, text_hash) {
        Claim::Unfinished { failed_before } => document(false, failed_before),
        Claim::Changed => document(true, None),
        Claim::Finished => Entry::Finished,
        Claim::Repeated { first_line } => {
            invalid(&format!("its id repeats that of line {first_line}; give each its own"))
        }
    }
}

/// The parser's words, without its "line 1" and without quoting the line.
fn describe(fault: &serde_json::Error) -> String {
    let words = fault.to_string();
    if words.starts_with("invalid type") {
        return "it begins as another type".into();
    }
    words.replace(" at line 1 column ", " at column ")
}

/// Filled as the line is read, so it keeps what came before a fault.
#[derive(Default)]
struct Fields<'a> {
    id: Option<&'a RawValue>,
    text: Option<&'a RawValue>,
}

impl<'a> Visitor<'a> for &mut Fields<'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some(key) = map.next_key::<String>()? {
            let field = match key.as_str() {
                "id" => &mut self.id,
                "text" => &mut self.text,
                _ => {
                    map.next_value::<IgnoredAny>()?;
                    continue;
                }
            };
            if field.is_some() {
                return Err(serde::de::Error::custom(format!("a second `{key}`")));
            }
            *field = Some(map.next_value()?);
        }
        Ok(())
    }
}
