//! The calendar periods after which a shared budget starts again.

use std::time::Duration;

use time::OffsetDateTime;

/// A calendar period, in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Period {
    /// From midnight.
    Day,
    /// From Monday.
    Week,
    /// From the first day of the month.
    Month,
}

impl Period {
    /// Names the period that holds a time. The name is a part of stored keys, so it never changes.
    pub(super) fn label(self, since_epoch: Duration) -> String {
        let at = OffsetDateTime::from_unix_timestamp(since_epoch.as_secs().cast_signed());
        let date = at.unwrap_or(OffsetDateTime::UNIX_EPOCH).date();
        let (year, month) = (date.year(), u8::from(date.month()));
        match self {
            Self::Day => format!("{year}-{month:02}-{:02}", date.day()),
            Self::Week => format!("{}-W{:02}", date.to_iso_week_date().0, date.iso_week()),
            Self::Month => format!("{year}-{month:02}"),
        }
    }
}
