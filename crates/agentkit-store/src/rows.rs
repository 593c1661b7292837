//! How a session lies in rows, the same in both databases, and how damage to them is found.

use std::{
    borrow::Cow,
    fmt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use agentkit_core::store::{
    Due, Edit, Entry, Expect, Revision, Search, SessionKey, Snapshot, Write,
};

use crate::fault::Outcome;

/// The version of the tables. The layout of an entry's data is core's, and versioned apart.
pub(crate) const SCHEMA_VERSION: i32 = 2;
/// How long opening waits for a migration, unless the store's timeout is longer.
pub(crate) const MIGRATION_LIMIT: Duration = Duration::from_secs(15 * 60);
/// From 1970 to the end of the year 9999.
const TIME_SPAN: Duration = Duration::from_secs(253_402_300_800);

/// Accepts the current version, and those that can be migrated to it.
pub(crate) fn check_schema_version(found: i32) -> Outcome<()> {
    let fault = match found {
        1..=SCHEMA_VERSION => return Ok(()),
        ..=0 => format!("its schema version is {found}, which no agentkit writes"),
        _ => format!(
            "its schema has version {found}, and this agentkit knows version {SCHEMA_VERSION}; \
             upgrade agentkit"
        ),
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

impl<'a> Row<'a> {
    pub(crate) fn new(lane: Lane, position: i64, entry: &'a Entry) -> Self {
        let row = Self {
            lane: lane as i16,
            position,
            kind: entry.kind().as_bytes().into(),
            version: entry.version().into(),
            required: entry.is_required(),
            checksum: 0,
            data: entry.data().into(),
        };
        Self { checksum: row.crc32_at(position), ..row }
    }

    /// Covers the place, so that swapped rows are found, but not the session, so that a fork can
    /// copy rows as they are.
    pub(crate) fn crc32_at(&self, position: i64) -> i64 {
        let mut crc = crc32fast::Hasher::new();
        let kind_len = self.kind.len() as i64;
        for number in [self.lane.into(), position, self.version, self.required.into(), kind_len] {
            crc.update(&i64::to_be_bytes(number));
        }
        crc.update(&self.kind);
        crc.update(&self.data);
        crc.finalize().into()
    }

    fn into_entry(self) -> Option<Entry> {
        if self.crc32_at(self.position) != self.checksum {
            return None;
        }
        let kind = String::from_utf8(self.kind.into_owned()).ok()?;
        Some(Entry::new(kind, self.version.try_into().ok()?, self.required, self.data.into_owned()))
    }
}

pub(crate) fn rows(lane: Lane, start: i64, entries: &[Entry]) -> impl Iterator<Item = Row<'_>> {
    let row = move |(index, entry)| Row::new(lane, start.saturating_add(index as i64), entry);
    entries.iter().enumerate().map(row)
}

/// The entries that an edit adds to its lane.
pub(crate) fn added(edit: &Edit) -> &[Entry] {
    match edit {
        Edit::Keep => &[],
        Edit::Append(entries) | Edit::Replace(entries) => entries,
    }
}

/// A record's next due time is the earlier of its current one, if the flag keeps that, and this one.
pub(crate) fn due_change(due: Due) -> (bool, Option<SystemTime>) {
    let keeps = matches!(due, Due::Keep | Due::NoLaterThan(_));
    (keeps, due.applied_to(None).map(storable))
}

/// The nearest time that both databases hold, in whole microseconds.
pub(crate) fn storable(time: SystemTime) -> SystemTime {
    let elapsed = time.duration_since(UNIX_EPOCH).unwrap_or_default().min(TIME_SPAN);
    UNIX_EPOCH + Duration::new(elapsed.as_secs(), elapsed.subsec_micros() * 1000)
}

pub(crate) fn limit(limit: usize) -> i64 {
    i64::try_from(limit).unwrap_or(i64::MAX)
}

/// The agent id and session id that a search begins after.
pub(crate) fn search_start(search: &Search) -> (&[u8], &[u8]) {
    let after = search.after.as_ref();
    after.map_or((&[], &[]), |key| (key.agent_id.as_bytes(), key.session_id.as_bytes()))
}

/// Checks that `rows` are the log from `since` on and the journal from `skip` on, each row intact.
pub(crate) fn snapshot(
    head: Head,
    since: Option<Revision>,
    skip: i64,
    mut rows: Vec<Row<'_>>,
) -> Outcome<Snapshot> {
    // Sorting here spares the database from sorting large values.
    rows.sort_unstable_by_key(|row| (row.lane, row.position));
    let journal = rows.split_off(rows.partition_point(|row| row.lane == Lane::Log as i16));
    let Head { revision, journal_len, .. } = head;
    let (start, end) = (revision.log_start(since).cast_signed(), revision.log_len.cast_signed());
    let log = entries(Lane::Log, start, end, rows)?;
    Ok(Snapshot::new(revision, log, entries(Lane::Journal, skip, journal_len, journal)?))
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
pub(crate) fn check_absent(key: &SessionKey, exists: bool) -> Outcome<()> {
    Write::new(Expect::Absent).next_revision(key, exists.then(|| Revision::new(0, 0, 0)))?;
    Ok(())
}

/// Checks the number of rows that a fork copied. Other damage is copied, and found on reading.
pub(crate) fn check_copied(copied: u64, wanted: u64) -> Outcome<()> {
    if copied == wanted {
        return Ok(());
    }
    Err(format!("log entries are missing: {copied} of the first {wanted} are there").into())
}

pub(crate) fn id(bytes: Vec<u8>) -> Outcome<String> {
    String::from_utf8(bytes).map_err(|error| {
        format!("the id \"{}\" is damaged", error.as_bytes().escape_ascii()).into()
    })
}

pub(crate) fn key(agent_id: Vec<u8>, session_id: Vec<u8>) -> Outcome<SessionKey> {
    Ok(SessionKey::new(id(agent_id)?, id(session_id)?))
}

/// A key that tells the root agent and the owner of `agent_id`. A damaged id must not stop a migration.
pub(crate) fn key_of_agent(agent_id: &[u8]) -> SessionKey {
    SessionKey::new(String::from_utf8_lossy(agent_id), "")
}
