//! Reading a connection URL. The driver reads most of it, but knows few of libpq's TLS parameters.

use std::{error::Error as _, path::PathBuf};

use agentkit_core::{Error, Result};
use percent_encoding::percent_decode_str;
use tokio_postgres::{
    Config,
    config::{Host, SslMode},
};

use super::tls::{Check, Roots, Tls};
use crate::config;

pub(super) struct Target {
    pub(super) driver: Config,
    pub(super) tls: Tls,
    /// Names the database in errors.
    pub(super) place: String,
}

pub(super) fn parse(url: &str) -> Result<Target> {
    if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
        return Err(invalid("it must begin with postgres:// or postgresql://"));
    }
    // Otherwise a piece of a password would be taken for the host, and be looked up and shown.
    if url.rsplit_once('@').is_some_and(|(credentials, _)| credentials.contains(['@', '?'])) {
        return Err(invalid("in a name, password or parameter, write @ as %40 and ? as %3F"));
    }

    let (address, query) = url.split_once('?').unwrap_or((url, ""));
    let [mut mode, mut roots, mut certificate, mut key] = [const { None }; 4];
    let mut others = Vec::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        let slot = match name {
            "sslmode" => &mut mode,
            "sslrootcert" => &mut roots,
            "sslcert" => &mut certificate,
            "sslkey" => &mut key,
            _ => {
                others.push(pair);
                continue;
            }
        };
        *slot = Some(percent_decode_str(value).decode_utf8_lossy().into_owned());
    }

    let mut driver: Config = format!("{address}?{}", others.join("&")).parse().map_err(
        |error: tokio_postgres::Error| {
            invalid(&error.source().map_or(error.to_string(), ToString::to_string))
        },
    )?;
    if driver.get_application_name().is_none() {
        driver.application_name("agentkit");
    }
    let (encryption, check) = security(mode.as_deref(), roots)?;
    driver.ssl_mode(encryption);
    let identity = match (certificate, key) {
        (Some(certificate), Some(key)) => Some((PathBuf::from(certificate), PathBuf::from(key))),
        (None, None) => None,
        _ => return Err(invalid("sslcert and sslkey must be given together")),
    };
    Ok(Target { place: place(&driver)?, driver, tls: Tls { check, identity } })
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
        "prefer" => SslMode::Prefer,
        "require" | "verify-ca" | "verify-full" => SslMode::Require,
        _ => {
            return Err(invalid(
                "sslmode must be disable, prefer, require, verify-ca or verify-full",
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
    let mut hosts: Vec<_> = driver
        .get_hosts()
        .iter()
        .map(|host| match host {
            Host::Tcp(name) => name.clone(),
            #[cfg(unix)]
            Host::Unix(folder) => folder.display().to_string(),
        })
        .collect();
    if hosts.is_empty() {
        hosts.extend(driver.get_hostaddrs().iter().map(ToString::to_string));
    }
    if hosts.is_empty() {
        return Err(invalid("it names no host; for a Unix socket add ?host=/var/run/postgresql"));
    }
    let port = driver.get_ports().first().unwrap_or(&5432);
    let database = driver.get_dbname().unwrap_or_default();
    Ok(format!("PostgreSQL at {}:{port}/{database}", hosts.join(",")))
}

fn invalid(reason: &str) -> Error {
    config(format!("the PostgreSQL URL is not valid: {reason}"))
}
