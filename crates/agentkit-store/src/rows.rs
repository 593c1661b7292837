//! How a session lies in rows, the same in both databases, and how damage to them is found.

use std::{borrow::Cow, cmp::Ordering, fmt};

use agentkit_core::store::{Edit, Entry, Expect, Revision, SessionKey, Snapshot, Write};

use crate::fault::Outcome;

/// The version of the tables. The layout of an entry's data is core's, and versioned apart.
pub(crate) const SCHEMA_VERSION: i32 = 1;

pub(crate) fn check_schema_version(found: i32) -> Outcome<()> {
    let fault = match found.cmp(&SCHEMA_VERSION) {
        Ordering::Equal => return Ok(()),
        Ordering::Greater => format!(
            "its schema has version {found}, and this agentkit knows version {SCHEMA_VERSION}; \
             upgrade agentkit"
        ),
        Ordering::Less => format!("its schema version is {found}, which no agentkit writes"),
    };
    Err(fault.into())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    Log = 0,
    Journal = 1,
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Log { "log" } else { "journal" })
    }
}

/// A session's row.
#[derive(Clone, Copy)]
pub(crate) struct Head {
    pub(crate) id: i64,
    pub(crate) revision: Revision,
    pub(crate) journal_len: i64,
}

impl Head {
    /// From the columns `id, epoch, sequence, log_len, journal_len`.
    pub(crate) fn read<E>(column: impl Fn(usize) -> Result<i64, E>) -> Result<Self, E> {
        let unsigned = |index| column(index).map(i64::cast_unsigned);
        let revision = Revision::new(unsigned(1)?, unsigned(2)?, unsigned(3)?);
        Ok(Self { id: column(0)?, revision, journal_len: column(4)? })
    }
}

/// The columns `epoch, sequence, log_len`.
pub(crate) fn columns(revision: Revision) -> [i64; 3] {
    [revision.epoch, revision.sequence, revision.log_len].map(u64::cast_signed)
}

/// An entry's row.
pub(crate) struct Row<'a> {
    pub(crate) lane: i16,
    pub(crate) position: i64,
    pub(crate) kind: Cow<'a, [u8]>,
    pub(crate) version: i64,
    pub(crate) required: bool,
    pub(crate) checksum: i64,
    pub(crate) data: Cow<'a, [u8]>,
}

impl Row<'_> {
    /// Covers the place, so that swapped rows are found, but not the session, so that a fork can
    /// copy rows as they are.
    fn crc32(&self) -> i64 {
        let mut crc = crc32fast::Hasher::new();
        let kind_len = self.kind.len() as i64;
        for number in
            [self.lane.into(), self.position, self.version, self.required.into(), kind_len]
        {
            crc.update(&i64::to_be_bytes(number));
        }
        crc.update(&self.kind);
        crc.update(&self.data);
        crc.finalize().into()
    }

    fn into_entry(self) -> Option<Entry> {
        if self.crc32() != self.checksum {
            return None;
        }
        let kind = String::from_utf8(self.kind.into_owned()).ok()?;
        Some(Entry::new(kind, self.version.try_into().ok()?, self.required, self.data.into_owned()))
    }
}

pub(crate) fn rows(lane: Lane, start: i64, entries: &[Entry]) -> impl Iterator<Item = Row<'_>> {
    entries.iter().enumerate().map(move |(index, entry)| {
        let row = Row {
            lane: lane as i16,
            position: start.saturating_add(index as i64),
            kind: entry.kind().as_bytes().into(),
            version: entry.version().into(),
            required: entry.is_required(),
            checksum: 0,
            data: entry.data().into(),
        };
        Row { checksum: row.crc32(), ..row }
    })
}

/// What a write does to the rows.
pub(crate) struct Change<'a> {
    pub(crate) cleared_lanes: Vec<i16>,
    pub(crate) added: Vec<Row<'a>>,
    pub(crate) journal_len: i64,
    pub(crate) log_changed: bool,
}

impl<'a> Change<'a> {
    pub(crate) fn new(write: &'a Write, head: Option<Head>) -> Self {
        let (mut cleared_lanes, mut added) = (Vec::new(), Vec::new());
        let mut apply = |lane, edit: &'a Edit, len: i64| {
            let (start, entries) = match edit {
                Edit::Keep => return len,
                Edit::Append(entries) => (len, entries),
                Edit::Replace(entries) => {
                    cleared_lanes.push(lane as i16);
                    (0, entries)
                }
            };
            added.extend(rows(lane, start, entries));
            start.saturating_add(entries.len() as i64)
        };
        apply(Lane::Log, &write.log, head.map_or(0, |head| head.revision.log_len.cast_signed()));
        let journal_len =
            apply(Lane::Journal, &write.journal, head.map_or(0, |head| head.journal_len));
        Self { cleared_lanes, added, journal_len, log_changed: write.log != Edit::Keep }
    }
}

/// Checks that `rows` are the log from `since` on and the whole journal, each row intact.
pub(crate) fn snapshot(
    head: Head,
    since: Option<Revision>,
    mut rows: Vec<Row<'_>>,
) -> Outcome<Snapshot> {
    // Sorting here spares the database from sorting large values.
    rows.sort_unstable_by_key(|row| (row.lane, row.position));
    let journal = rows.split_off(rows.partition_point(|row| row.lane == Lane::Log as i16));
    let Head { revision, journal_len, .. } = head;
    let (start, end) = (revision.log_start(since).cast_signed(), revision.log_len.cast_signed());
    let log = entries(Lane::Log, start, end, rows)?;
    Ok(Snapshot::new(revision, log, entries(Lane::Journal, 0, journal_len, journal)?))
}

fn entries(lane: Lane, start: i64, end: i64, rows: Vec<Row<'_>>) -> Outcome<Vec<Entry>> {
    let damage = |position: i64, what: &str| {
        format!("{lane} entry {position} {what}; restore the session from a backup or delete it")
    };
    let mut entries = Vec::with_capacity(rows.len());
    let mut rows = rows.into_iter();
    for position in start..end {
        let row = rows.next().filter(|row| row.position == position);
        let entry = row.ok_or_else(|| damage(position, "is missing"))?.into_entry();
        entries.push(entry.ok_or_else(|| damage(position, "is damaged (wrong checksum)"))?);
    }
    match rows.next() {
        Some(row) => Err(damage(row.position, "lies beyond the recorded end").into()),
        None => Ok(entries),
    }
}

/// Checks that a fork's key is free.
pub(crate) fn check_absent(key: &SessionKey, head: Option<Head>) -> Outcome<()> {
    Write::new(Expect::Absent).next_revision(key, head.map(|head| head.revision))?;
    Ok(())
}

/// Checks the number of rows that a fork copied. Other damage is copied, and found on reading.
pub(crate) fn check_copied(copied: u64, wanted: u64) -> Outcome<()> {
    if copied == wanted {
        return Ok(());
    }
    Err(format!("log entries are missing: {copied} of the first {wanted} are there").into())
}

pub(crate) fn session_id(bytes: Vec<u8>) -> Outcome<String> {
    String::from_utf8(bytes).map_err(|error| {
        format!("the session id \"{}\" is damaged", error.as_bytes().escape_ascii()).into()
    })
}
