//! Splitting a connection URL into libpq's named parameters.
//!
//! In libpq, the host, port and other parts before the `?` are parameters like those after it, and
//! a later value replaces an earlier one. The driver would add a second host instead.

use std::collections::BTreeMap;

use agentkit_core::{Error, Result};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use crate::config;

/// Decoded values by name. They are bytes, since a password or a socket's path need not be UTF-8.
pub(super) struct Parameters(BTreeMap<String, Vec<u8>>);

impl Parameters {
    pub(super) fn of(url: &str) -> Result<Self> {
        let rest = url.strip_prefix("postgres://").or_else(|| url.strip_prefix("postgresql://"));
        let rest =
            rest.ok_or_else(|| invalid("it must begin with postgres:// or postgresql://"))?;
        let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        // Otherwise a piece of a password would be taken for the host, and be looked up and shown.
        if credentials.contains(['@', '?']) {
            return Err(invalid("in a name, password or parameter, write @ as %40 and ? as %3F"));
        }
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (servers, database) = address.split_once('/').unwrap_or((address, ""));
        let (hosts, ports): (Vec<_>, Vec<_>) =
            servers.split(',').map(host_and_port).collect::<Result<_>>()?;

        let mut parameters = Self(BTreeMap::new());
        parameters.set("user", user);
        parameters.set("password", password);
        parameters.set("host", &hosts.join(","));
        parameters.set("port", &ports.join(","));
        parameters.set("dbname", database);
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) =
                pair.split_once('=').ok_or_else(|| invalid("a parameter lacks its `=`"))?;
            match (&*percent_decode_str(name).decode_utf8_lossy(), value) {
                ("ssl", "true") | ("requiressl", "1") => parameters.set("sslmode", "require"),
                ("requiressl", "0") => parameters.set("sslmode", "prefer"),
                (name, value) => parameters.set(name, value),
            }
        }
        Ok(parameters)
    }

    fn set(&mut self, name: &str, encoded: &str) {
        let empty_is_default = ["user", "password", "host", "hostaddr", "port", "dbname"];
        if encoded.is_empty() && empty_is_default.contains(&name) {
            self.0.remove(name);
        } else {
            self.0.insert(name.into(), percent_decode_str(encoded).collect());
        }
    }

    pub(super) fn take_bytes(&mut self, name: &str) -> Option<Vec<u8>> {
        self.0.remove(name)
    }

    pub(super) fn take(&mut self, name: &str) -> Option<String> {
        self.take_bytes(name).map(|value| String::from_utf8_lossy(&value).into_owned())
    }

    pub(super) fn insert(&mut self, name: &str, value: String) {
        self.0.insert(name.into(), value.into());
    }

    /// The parameters that were not taken, as a URL for the driver.
    pub(super) fn into_url(self) -> String {
        let encode = |bytes: &[u8]| percent_encode(bytes, NON_ALPHANUMERIC).to_string();
        let mut pairs = Vec::new();
        for (name, value) in &self.0 {
            // The driver takes a list of hosts only as one parameter for each.
            let values = value.split(|byte| *byte == b',' && name == "host");
            pairs.extend(values.map(|value| encode(name.as_bytes()) + "=" + &encode(value)));
        }
        format!("postgres://?{}", pairs.join("&"))
    }
}

/// Splits `host`, `host:port` or `[IPv6 address]:port`.
fn host_and_port(server: &str) -> Result<(&str, &str)> {
    let Some(bracketed) = server.strip_prefix('[') else {
        return Ok(server.split_once(':').unwrap_or((server, "")));
    };
    let bare = bracketed.strip_suffix(']').map(|host| (host, ""));
    bare.or_else(|| bracketed.split_once("]:"))
        .ok_or_else(|| invalid("write an IPv6 address as in [::1]:5432"))
}

pub(super) fn invalid(reason: &str) -> Error {
    config(format!("the PostgreSQL URL is not valid: {reason}"))
}
