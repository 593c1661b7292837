//! How the sandbox of a command differs from the default one.

use std::path::PathBuf;

/// What commands can reach besides the workspace, and what they cannot whatever else says.
#[derive(Clone, Debug, Default)]
pub(crate) struct Access {
    pub(crate) readable: Vec<PathBuf>,
    pub(crate) writable: Vec<PathBuf>,
    pub(crate) hosts: Vec<String>,
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) closed_hosts: Vec<String>,
    pub(crate) hidden_variables: Vec<String>,
}

impl Access {
    pub(crate) fn append(&mut self, other: Self) {
        self.readable.extend(other.readable);
        self.writable.extend(other.writable);
        self.hosts.extend(other.hosts);
        self.hidden.extend(other.hidden);
        self.closed_hosts.extend(other.closed_hosts);
        self.hidden_variables.extend(other.hidden_variables);
    }
}
