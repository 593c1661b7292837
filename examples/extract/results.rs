//! Result lines: writing them, and reading an earlier run's back.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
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

    /// Opens `path` to append to it, and adds the ids that have a value there to `ids`.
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
        let new = NamedTempFile::new_in(path.parent().context("it is in no folder")?)?;
        new.as_file().set_permissions(old.metadata()?.permissions())?;
        lock(new.as_file())?;
        let mut kept = BufWriter::new(new.as_file());
        for line in lines(&old, MAX_LINE_BYTES) {
            let line = line?;
            if let Some(id) = finished_id(&line)? {
                ids.mark_finished(id);
                kept.write_all(&line.bytes)?;
                kept.write_all(b"\n")?;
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

/// The id of a line with a value. A line that no run wrote is an error: it is not ours to drop.
fn finished_id(line: &Line) -> Result<Option<&RawValue>> {
    let begins_like_ours = line.bytes.iter().zip(LINE_START).all(|(a, b)| a == b);
    match serde_json::from_slice::<BTreeMap<String, &RawValue>>(&line.bytes) {
        Ok(fields) if fields.contains_key("id") && fields.contains_key("value") => {
            Ok(fields.get("id").copied())
        }
        Ok(fields) if fields.contains_key("id") && fields.contains_key("error") => Ok(None),
        Err(_) if !line.ended && begins_like_ours => Ok(None),
        _ => bail!("line {} is not a result; remove that line, or name another file", line.number),
    }
}
