//! Result lines: writing them, and reading an earlier run's back.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::{self, BufWriter, Write},
    path::Path,
};

use agentkit::{Error, Usage, Value};
use anyhow::{Context, Result, bail, ensure};
use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::{json, value::RawValue};
use tempfile::NamedTempFile;

use crate::{
    ids::{Id, Ids},
    lines::{Line, lines},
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
}

impl Record {
    pub(crate) fn failure(id: Option<Id>, error: Error) -> Self {
        Self { id, outcome: Err(error), usage: Usage::default() }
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
        line.end()
    }
}

pub(crate) enum Results {
    Stdout(io::Stdout),
    File {
        file: File,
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
    /// Error lines and a torn last line are dropped, since this run writes them anew. What stays is
    /// copied and renamed into place, so a kill at any moment leaves the old file or the new.
    pub(crate) fn resume(path: &Path, ids: &mut Ids) -> Result<Self> {
        let regular = fs::metadata(path).map_or(true, |metadata| metadata.is_file());
        ensure!(regular, "it is not a regular file, so it cannot be read back");
        let old = File::options().read(true).append(true).create(true).open(path)?;
        lock(&old)?;
        if old.metadata()?.len() == 0 {
            return Ok(Self::File { file: old, _replaced: None });
        }

        // A link must go on pointing at the results.
        let path = fs::canonicalize(path)?;
        let new = temporary_copy_of(&path)?;
        new.as_file().set_permissions(old.metadata()?.permissions())?;
        lock(new.as_file())?;
        let mut kept = BufWriter::new(new.as_file());
        for line in lines(&old, MAX_LINE_BYTES) {
            let line = line?;
            match earlier_result(&line)? {
                Earlier::Finished(id) => {
                    ids.mark_finished(id);
                    kept.write_all(&line.bytes)?;
                    kept.write_all(b"\n")?;
                }
                Earlier::Failed { id, kind } => ids.mark_failed(id, &kind),
                Earlier::Unknown => {}
            }
        }
        kept.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()?;
        Ok(Self::File { file: new.persist(path)?, _replaced: Some(old) })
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

    pub(crate) fn sync(&self) -> io::Result<()> {
        match self {
            Self::Stdout(_) => Ok(()),
            Self::File { file, .. } => file.sync_data(),
        }
    }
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
enum Earlier<'a> {
    Finished(&'a RawValue),
    Failed {
        id: &'a RawValue,
        kind: String,
    },
    /// The line is torn, or the document was never sent.
    Unknown,
}

/// A line that no run wrote is an error: it is not ours to drop.
fn earlier_result(line: &Line) -> Result<Earlier<'_>> {
    let begins_like_ours = line.bytes.iter().zip(LINE_START).all(|(a, b)| a == b);
    let fields = match serde_json::from_slice::<BTreeMap<String, &RawValue>>(&line.bytes) {
        Err(_) if !line.ended && begins_like_ours => return Ok(Earlier::Unknown),
        parsed => parsed.unwrap_or_default(),
    };
    match (fields.get("id"), fields.get("value"), fields.get("error")) {
        (Some(id), Some(_), _) => Ok(Earlier::Finished(id)),
        (Some(id), None, Some(error)) => {
            let error: Value = serde_json::from_str(error.get()).unwrap_or_default();
            Ok(match (error["kind"].as_str(), error["message"].as_str()) {
                (Some(kind), Some(message)) if !message.starts_with(NOT_SENT) => {
                    Earlier::Failed { id, kind: kind.to_owned() }
                }
                _ => Earlier::Unknown,
            })
        }
        _ => bail!("line {} is not a result; remove that line, or name another file", line.number),
    }
}
