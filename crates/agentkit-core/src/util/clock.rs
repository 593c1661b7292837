//! Times and durations as they are stored and sent.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Deserializer, Serializer, de};
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

/// Stands in for a longer limit, so that adding it to the time cannot overflow.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub(crate) fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}

pub(crate) fn since_epoch() -> Duration {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

/// Writes RFC 3339, for `#[serde(with = "crate::util::clock")]`. It cannot fail: a time outside the
/// years 1970 to 9999, which only a broken clock gives, is written as 1970.
pub(crate) fn serialize<S: Serializer>(at: &SystemTime, out: S) -> Result<S::Ok, S::Error> {
    let text = || {
        let nanos = at.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_nanos().try_into().ok()?;
        OffsetDateTime::from_unix_timestamp_nanos(nanos).ok()?.format(&Rfc3339).ok()
    };
    out.serialize_str(text().as_deref().unwrap_or("1970-01-01T00:00:00Z"))
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<SystemTime, D::Error> {
    let text = String::deserialize(input)?;
    let at = OffsetDateTime::parse(&text, &Rfc3339).map_err(de::Error::custom)?;
    if at < OffsetDateTime::UNIX_EPOCH {
        return Err(de::Error::custom(format!("the time {text} is before 1970")));
    }
    Ok(at.into())
}
