//! Result lines: writing them, and reading an earlier run's back.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::{self, BufWriter, Seek, Write},
    path::{Path, PathBuf},
};

use agentkit::{Error, Usage, Value};
use anyhow::{Context, Result, bail, ensure};
use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::{json, value::RawValue};
use tempfile::NamedTempFile;

use crate::{
    ids::{Id, Ids},
    lines::{Line, lines},
    schema::{Schema, Source},
};

/// Above the longest id and the longest reply together.
const MAX_LINE_BYTES: usize = 256 << 20;
const LINE_START: &[u8] = br#"{"id":"#;
/// How the error of a document begins that the server never saw.
pub(crate) const NOT_SENT: &str = "not sent, because the run had stopped";

pub(crate) struct Record {
    /// `None` for a bad line that tells none.
    pub(crate) id: Option<Id>,
    pub(crate) outcome: Result<Value, Error>,
    pub(crate) usage: Usage,
    /// `None` for a bad line, and on standard output.
    pub(crate) source: Option<Source>,
}

impl Record {
    pub(crate) fn failure(id: Option<Id>, error: Error) -> Self {
        Self { id, outcome: Err(error), usage: Usage::default(), source: None }
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut line = serializer.serialize_map(None)?;
        line.serialize_entry("id", &self.id)?;
        match &self.outcome {
            Ok(value) => line.serialize_entry("value", value)?,
            Err(error) => {
                let mut shown = json!({"kind": error.kind(), "message": error.message()});
                if let Some(raw) = error.raw_output() {
                    shown["raw_output"] = raw.into();
                }
                line.serialize_entry("error", &shown)?;
            }
        }
        if self.outcome.is_ok() || self.usage != Usage::default() {
            line.serialize_entry("usage", &self.usage)?;
        }
        if let Some(source) = self.source {
            line.serialize_entry("hash", &source.to_string())?;
        }
        line.end()
    }
}

pub(crate) enum Results {
    Stdout(io::Stdout),
    File {
        file: File,
        path: PathBuf,
        has_outdated_lines: bool,
        /// Stays locked, against a run that opened it just before it was replaced.
        _replaced: Option<File>,
    },
}

impl Results {
    pub(crate) fn stdout() -> Self {
        Self::Stdout(io::stdout())
    }

    /// Opens `path` to append to it, and tells `ids` which have a value or an error there.
    ///
    /// Error lines and a torn last line are dropped, since this run writes them anew.
    pub(crate) fn resume(path: &Path, schema: &Schema, ids: &mut Ids) -> Result<Self> {
        let regular = fs::metadata(path).map_or(true, |metadata| metadata.is_file());
        ensure!(regular, "it is not a regular file, so it cannot be read back");
        let old = File::options().read(true).append(true).create(true).open(path)?;
        lock(&old)?;
        // A link must go on pointing at the results.
        let path = fs::canonicalize(path)?;
        let (file, _replaced) = match old.metadata()?.len() {
            0 => (old, None),
            _ => (rewrite(&path, &old, schema, ids, Errors::Drop)?, Some(old)),
        };
        Ok(Self::File { file, path, has_outdated_lines: false, _replaced })
    }

    /// Tells that a document with a value in the file is being extracted again.
    pub(crate) fn note_outdated_line(&mut self) {
        if let Self::File { has_outdated_lines, .. } = self {
            *has_outdated_lines = true;
        }
    }

    /// Hands the whole line to the system at once, so it outlives a kill.
    pub(crate) fn write(&mut self, record: &Record) -> io::Result<()> {
        let mut line = serde_json::to_vec(record)?;
        line.push(b'\n');
        match self {
            Self::Stdout(out) => out.write_all(&line).and_then(|()| out.flush()),
            Self::File { file, .. } => file.write_all(&line),
        }
    }

    pub(crate) fn finish(&self, schema: &Schema) -> Result<()> {
        match self {
            Self::Stdout(_) => Ok(()),
            Self::File { file, has_outdated_lines: false, .. } => Ok(file.sync_data()?),
            Self::File { file, path, .. } => {
                rewrite(path, file, schema, &mut Ids::default(), Errors::Keep).map(drop)
            }
        }
    }
}

#[derive(PartialEq)]
enum Errors {
    Keep,
    Drop,
}

/// Replaces the file with one that has only the values of each document's latest text, and tells
/// `ids` of them. It is copied and renamed into place, so a kill leaves the old file or the new.
fn rewrite(
    path: &Path,
    mut old: &File,
    schema: &Schema,
    ids: &mut Ids,
    errors: Errors,
) -> Result<File> {
    let new = temporary_copy_of(path)?;
    new.as_file().set_permissions(old.metadata()?.permissions())?;
    lock(new.as_file())?;
    old.rewind()?;
    for line in lines(old, MAX_LINE_BYTES) {
        note_earlier_result(&line?, schema, ids)?;
    }
    old.rewind()?;
    let mut kept = BufWriter::new(new.as_file());
    for line in lines(old, MAX_LINE_BYTES) {
        let line = line?;
        let stays = match earlier_result(&line)? {
            Some(Earlier { id, source, outcome: Ok(_) }) => {
                ids.is_finished(id, source.map(|source| source.text))
            }
            Some(_) => errors == Errors::Keep,
            None => false,
        };
        if stays {
            kept.write_all(&line.bytes)?;
            kept.write_all(b"\n")?;
        }
    }
    kept.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()?;
    Ok(new.persist(path)?)
}

/// A value for another schema is an error. It was paid for, and the schema may be the mistake.
fn note_earlier_result(line: &Line, schema: &Schema, ids: &mut Ids) -> Result<()> {
    let Some(Earlier { id, source, outcome }) = earlier_result(line)? else { return Ok(()) };
    match outcome {
        Ok(value) => {
            let fits = match source {
                Some(source) => source.schema == schema.hash,
                None => schema.output.check(&serde_json::from_str(value.get())?).is_ok(),
            };
            let cure = "give the schema that it was made with, or name another file";
            ensure!(fits, "line {} has a value for another schema; {cure}", line.number);
            ids.mark_finished(id, source.map(|source| source.text));
        }
        Err(error) => {
            // Only a document that had no value, or whose text had changed, gets such a line.
            if source.is_some() {
                ids.mark_unfinished(id);
            }
            let error: Value = serde_json::from_str(error.get()).unwrap_or_default();
            if let (Some(kind), Some(message)) = (error["kind"].as_str(), error["message"].as_str())
                && !message.starts_with(NOT_SENT)
            {
                ids.mark_failed(id, kind);
            }
        }
    }
    Ok(())
}

fn lock(file: &File) -> Result<()> {
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another run is writing it; wait for that to end"),
        Err(TryLockError::Error(error)) if error.kind() == io::ErrorKind::Unsupported => Ok(()),
        locked => Ok(locked?),
    }
}

/// An empty file beside `path`, whose lock the caller holds. Its name depends only on that of
/// `path`, so it takes the place of one that a killed run left behind.
fn temporary_copy_of(path: &Path) -> Result<NamedTempFile> {
    let folder = path.parent().context("it is in no folder")?;
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(path.file_name());
    let name = format!(".extract-{hash:016x}.tmp");
    // If it is there and cannot be removed, creating it fails.
    let _ = fs::remove_file(folder.join(&name));
    Ok(tempfile::Builder::new().prefix(&name).rand_bytes(0).tempfile_in(folder)?)
}

/// What a line of an earlier run tells about its document.
struct Earlier<'a> {
    id: &'a RawValue,
    source: Option<Source>,
    /// Its value or its error.
    outcome: Result<&'a RawValue, &'a RawValue>,
}

/// `None` for a torn line. A line that no run wrote is an error: it is not ours to drop.
fn earlier_result(line: &Line) -> Result<Option<Earlier<'_>>> {
    let begins_like_ours = line.bytes.iter().zip(LINE_START).all(|(a, b)| a == b);
    let fields = match serde_json::from_slice::<BTreeMap<String, &RawValue>>(&line.bytes) {
        Err(_) if !line.ended && begins_like_ours => return Ok(None),
        parsed => parsed.unwrap_or_default(),
    };
    let field = |name| fields.get(name).copied();
    let source = field("hash").and_then(|hash| Source::parse(hash.get().trim_matches('"')));
    match (field("id"), field("value").map(Ok).or(field("error").map(Err))) {
        (Some(id), Some(outcome)) => Ok(Some(Earlier { id, source, outcome })),
        _ => bail!("line {} is not a result; remove that line, or name another file", line.number),
    }
}
