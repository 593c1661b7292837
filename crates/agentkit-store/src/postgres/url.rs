//! What a connection URL means. The driver knows some of libpq's parameters, and few about TLS.

use std::{collections::BTreeMap, error::Error as _, path::PathBuf};

use agentkit_core::{Error, Result};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use rustls::{
    SupportedProtocolVersion,
    version::{TLS12, TLS13},
};
use tokio_postgres::{
    Config,
    config::{Host, SslMode},
};

use super::tls::{Check, Roots, Tls};
use crate::config;

/// Parameters with the values that describe what the store does anyway.
const ALREADY_SO: [(&str, &[&str]); 5] = [
    ("client_encoding", &["UTF8", "UTF-8", "UNICODE", "auto"]),
    ("gssencmode", &["disable", "prefer"]),
    ("gssdelegation", &["0"]),
    ("sslcertmode", &["allow"]),
    ("sslcompression", &["0"]),
];

pub(super) struct Target {
    pub(super) driver: Config,
    /// `sslmode=allow`: TLS is used only if the server refuses a plain connection.
    pub(super) tls_after_refusal: bool,
    pub(super) tls: Tls,
    /// Names the database in errors.
    pub(super) place: String,
}

pub(super) fn parse(url: &str) -> Result<Target> {
    let mut parameters = Parameters::of(url)?;
    let mode = parameters.take("sslmode");
    let (mut encryption, check) = security(mode.as_deref(), parameters.take("sslrootcert"))?;
    let mut tls = Tls {
        check,
        identity: identity(&mut parameters)?,
        versions: versions(&mut parameters)?,
        send_name: one_of(&mut parameters, "sslsni", &["0", "1"])? != Some(0),
    };
    let mut driver = driver(parameters)?;
    let is_tcp = |host: &Host| matches!(host, Host::Tcp(_));
    if driver.get_hostaddrs().is_empty() && !driver.get_hosts().iter().any(is_tcp) {
        // A Unix socket never has TLS, and libpq ignores the settings there.
        (encryption, tls.check, tls.identity) = (SslMode::Disable, Check::Nothing, None);
    }
    driver.ssl_mode(encryption);
    let tls_after_refusal = mode.as_deref() == Some("allow");
    Ok(Target { place: place(&driver)?, driver, tls_after_refusal, tls })
}

/// Gives the parameters that are not about TLS to the driver, in the words that it knows.
fn driver(mut parameters: Parameters) -> Result<Config> {
    for (name, values) in ALREADY_SO {
        one_of(&mut parameters, name, values)?;
    }
    if let Some(count) = parameters.take("keepalives_count").filter(|count| count != "0") {
        count.parse::<u32>().map_err(|_| invalid("keepalives_count must be a number"))?;
        parameters.insert("keepalives_retries", count);
    }
    if let Some(kind) = parameters.take("target_session_attrs") {
        // A primary that takes no writes would be of no use to a store.
        let kind = if kind == "primary" { "read-write".into() } else { kind };
        parameters.insert("target_session_attrs", kind);
    }
    let fallback_name = parameters.take("fallback_application_name");
    let password = parameters.take_bytes("password");

    let mut driver: Config =
        parameters.into_url().parse().map_err(|error: tokio_postgres::Error| {
            invalid(&error.source().map_or(error.to_string(), ToString::to_string))
        })?;
    if let Some(password) = password {
        driver.password(password);
    }
    if driver.get_application_name().is_none() {
        driver.application_name(fallback_name.as_deref().unwrap_or("agentkit"));
    }
    if driver.get_hosts().is_empty() {
        // The driver starts no TLS without a host's name.
        for address in driver.get_hostaddrs().to_vec() {
            driver.host(address.to_string());
        }
    }
    Ok(driver)
}

/// Takes a parameter, and returns the position of its value among `values`.
fn one_of(parameters: &mut Parameters, name: &str, values: &[&str]) -> Result<Option<usize>> {
    let position = |given: String| {
        let found = values.iter().position(|value| value.eq_ignore_ascii_case(&given));
        found.ok_or_else(|| invalid(&format!("{name} can only be {} here", values.join(" or "))))
    };
    parameters.take(name).map(position).transpose()
}

fn identity(parameters: &mut Parameters) -> Result<Option<(PathBuf, PathBuf)>> {
    match (parameters.take("sslcert"), parameters.take("sslkey")) {
        (Some(certificate), Some(key)) => Ok(Some((certificate.into(), key.into()))),
        (None, None) => Ok(None),
        _ => Err(invalid("sslcert and sslkey must be given together")),
    }
}

fn versions(parameters: &mut Parameters) -> Result<Vec<&'static SupportedProtocolVersion>> {
    let names = ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];
    let oldest = one_of(parameters, "ssl_min_protocol_version", &names)?.unwrap_or(0);
    let newest = one_of(parameters, "ssl_max_protocol_version", &names)?.unwrap_or(names.len());
    let known = [(3, &TLS13), (2, &TLS12)].into_iter();
    let allowed = known.filter(|(position, _)| (oldest..=newest).contains(position));
    let versions: Vec<_> = allowed.map(|(_, version)| version).collect();
    if versions.is_empty() {
        return Err(invalid("its protocol versions must allow TLSv1.2 or TLSv1.3"));
    }
    Ok(versions)
}

/// libpq's rules: a file of roots makes every mode check the chain, and `system` needs the name
/// checked too, since anyone can get a certificate from a public authority.
fn security(mode: Option<&str>, roots: Option<String>) -> Result<(SslMode, Check)> {
    let roots = roots
        .map(|roots| if roots == "system" { Roots::System } else { Roots::File(roots.into()) });
    let default = if matches!(roots, Some(Roots::System)) { "verify-full" } else { "prefer" };
    let mode = mode.unwrap_or(default);
    let encryption = match mode {
        "disable" => return Ok((SslMode::Disable, Check::Nothing)),
        "allow" => SslMode::Disable,
        "prefer" => SslMode::Prefer,
        "require" | "verify-ca" | "verify-full" => SslMode::Require,
        _ => {
            return Err(invalid(
                "sslmode must be allow, disable, prefer, require, verify-ca or verify-full",
            ));
        }
    };
    let check = match (mode, roots) {
        ("verify-full", roots) => Check::ChainAndName(roots.unwrap_or(Roots::System)),
        (_, Some(Roots::File(roots))) => Check::Chain(roots),
        (_, Some(Roots::System)) => {
            return Err(invalid("sslrootcert=system needs sslmode=verify-full"));
        }
        ("verify-ca", None) => return Err(invalid("sslmode=verify-ca needs sslrootcert=FILE")),
        (_, None) => Check::Nothing,
    };
    Ok((encryption, check))
}

fn place(driver: &Config) -> Result<String> {
    let hosts: Vec<_> = driver
        .get_hosts()
        .iter()
        .map(|host| match host {
            Host::Tcp(name) => name.clone(),
            #[cfg(unix)]
            Host::Unix(folder) => folder.display().to_string(),
        })
        .collect();
    if hosts.is_empty() {
        return Err(invalid("it names no host; for a Unix socket add ?host=/var/run/postgresql"));
    }
    let port = driver.get_ports().first().unwrap_or(&5432);
    let database = driver.get_dbname().unwrap_or_default();
    Ok(format!("PostgreSQL at {}:{port}/{database}", hosts.join(",")))
}

/// Decoded values by name. They are bytes, since a password or a socket's path need not be UTF-8.
///
/// In libpq, the host, port and other parts before the `?` are parameters like those after it, and
/// a later value replaces an earlier one. The driver would add a second host instead.
struct Parameters(BTreeMap<String, Vec<u8>>);

impl Parameters {
    fn of(url: &str) -> Result<Self> {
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

    fn take_bytes(&mut self, name: &str) -> Option<Vec<u8>> {
        self.0.remove(name)
    }

    fn take(&mut self, name: &str) -> Option<String> {
        self.take_bytes(name).map(|value| String::from_utf8_lossy(&value).into_owned())
    }

    fn insert(&mut self, name: &str, value: String) {
        self.0.insert(name.into(), value.into());
    }

    /// The parameters that were not taken, as a URL for the driver.
    fn into_url(self) -> String {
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

fn invalid(reason: &str) -> Error {
    config(format!("the PostgreSQL URL is not valid: {reason}"))
}
