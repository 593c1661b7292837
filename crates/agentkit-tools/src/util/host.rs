//! A host as a call, a program or a settings file names it.

use std::{fmt, net::IpAddr};

const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Host {
    /// A name in lower case, which may start with `*.`, or an address.
    pub(crate) name: String,
    pub(crate) port: Option<u16>,
}

impl Host {
    /// Reads `name`, `name:port` or `[address]:port`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (name, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((name, port)) => (name, Some(port.parse().ok()?)),
            None => (text, None),
        };
        let address = name.strip_prefix('[').and_then(|name| name.strip_suffix(']'));
        let is_label = |label: &str| {
            !label.is_empty()
                && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        let is_valid = match address {
            Some(address) => address.parse::<IpAddr>().is_ok(),
            None => {
                name.len() < 254 && name.strip_prefix("*.").unwrap_or(name).split('.').all(is_label)
            }
        };
        is_valid.then(|| Self { name: address.unwrap_or(name).to_ascii_lowercase(), port })
    }

    /// Whether the host may be at `address`. Whoever owns a name could point it at this machine or
    /// at a cloud's metadata service, so those must be named outright.
    #[cfg(unix)]
    pub(crate) fn may_be_at(&self, address: IpAddr) -> bool {
        let is_local = match address.to_canonical() {
            IpAddr::V4(v4) => v4.is_loopback() || v4.is_link_local() || v4.is_unspecified(),
            IpAddr::V6(v6) => v6.is_loopback() || v6.is_unicast_link_local() || v6.is_unspecified(),
        };
        !is_local || self.name == "localhost" || self.name.parse() == Ok(address)
    }

    #[cfg(unix)]
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let name_fits = match self.name.strip_prefix('*') {
            Some(ending) => other.name.ends_with(ending),
            None => self.name == other.name,
        };
        name_fits && (self.port == other.port || self.port.is_none() && other.has_web_port())
    }

    fn has_web_port(&self) -> bool {
        self.port.is_none_or(|port| WEB_PORTS.contains(&port))
    }
}

/// Shows the host as a call would ask for it.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.contains(':') {
            true => write!(f, "[{}]", self.name)?,
            false => f.write_str(&self.name)?,
        }
        self.port.filter(|_| !self.has_web_port()).map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}
