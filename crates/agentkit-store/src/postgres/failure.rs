//! What a failure says about its statement and its connection.

use std::{error::Error, fmt, sync::Arc};

use tokio_postgres::error::Severity;

use crate::fault::Fault;

/// Whether the connection failed during a statement, which may or may not have taken effect.
pub(super) fn is_broken(fault: &Fault) -> bool {
    Kind::of(fault) == Kind::Broken
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// The server rolled the statement back, and the connection is sound.
    Refusal,
    Broken,
    Other,
}

impl Kind {
    fn of(fault: &Fault) -> Self {
        let Some(error) = fault.downcast_ref::<tokio_postgres::Error>() else {
            return fault.downcast_ref::<Failure>().map_or(Self::Other, |failure| failure.kind);
        };
        // A pooler's lost server, a cancellation and a lack of memory can follow a procedure's commit.
        let is_refusal = error.as_db_error().is_some_and(|error| {
            error.parsed_severity() == Some(Severity::Error)
                && !["08", "57", "53200"].iter().any(|code| error.code().code().starts_with(code))
        });
        if is_refusal { Self::Refusal } else { Self::Broken }
    }
}

/// A fault that several calls can share.
#[derive(Clone, Debug)]
pub(super) struct Failure {
    kind: Kind,
    cause: Arc<dyn Error + Send + Sync>,
}

impl Failure {
    pub(super) fn of(fault: Fault) -> Self {
        Self { kind: Kind::of(&fault), cause: fault.into() }
    }

    /// No statement was sent, so nothing is in doubt.
    pub(super) fn to_connect(fault: Fault) -> Self {
        Self { kind: Kind::Other, cause: fault.into() }
    }

    /// Whether the statement is certain to have had no effect.
    pub(super) fn is_refusal(&self) -> bool {
        self.kind == Kind::Refusal
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cause.fmt(f)
    }
}

impl Error for Failure {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.cause.source()
    }
}
