//! The hosts that a session's commands may reach.

use std::{collections::BTreeSet, fmt, net::IpAddr};

use crate::util::{Result, text::head};

const WEB_PORTS: [u16; 2] = [80, 443];
const MAX_OPEN: usize = 1000;
const MAX_REFUSED: usize = 8;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Host {
    /// A name in lower case, which may start with `*.`, or an address.
    pub(super) name: String,
    pub(super) port: Option<u16>,
}

impl Host {
    /// Reads `name`, `name:port` or `[address]:port`.
    pub(super) fn parse(text: &str) -> Option<Self> {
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
    pub(super) fn may_be_at(&self, address: IpAddr) -> bool {
        let is_local = match address.to_canonical() {
            IpAddr::V4(v4) => v4.is_loopback() || v4.is_link_local() || v4.is_unspecified(),
            IpAddr::V6(v6) => v6.is_loopback() || v6.is_unicast_link_local() || v6.is_unspecified(),
        };
        !is_local || self.name == "localhost" || self.name.parse() == Ok(address)
    }

    fn covers(&self, other: &Self) -> bool {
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

#[derive(Default)]
pub(super) struct Hosts {
    open: BTreeSet<Host>,
    /// Those that nothing can open. One without a port is closed on all.
    closed: Vec<Host>,
    /// Those that the model has not yet been told of.
    refused: BTreeSet<String>,
}

impl Hosts {
    pub(super) fn close(&mut self, hosts: &[String]) -> Result<()> {
        for text in hosts {
            let all = || Host { name: "*".into(), port: None };
            self.closed.push(if text == "*" { all() } else { parse(text)? });
        }
        Ok(())
    }

    pub(super) fn open(&mut self, list: &str) -> Result<()> {
        let texts = list.split([',', ' ']).filter(|text| !text.is_empty());
        let hosts = texts.map(parse).collect::<Result<Vec<_>>>()?;
        if self.open.len() + hosts.len() > MAX_OPEN {
            return Err(
                format!("The command did not run: at most {MAX_OPEN} hosts can be open.").into()
            );
        }
        self.open.extend(hosts);
        Ok(())
    }

    /// Whether `host` is open. One that is not is noted.
    pub(super) fn admit(&mut self, host: &Host) -> bool {
        let closes = |closed: &Host| {
            closed.covers(&Host { port: closed.port.and(host.port), ..host.clone() })
        };
        let is_closed = self.closed.iter().any(closes);
        let is_open = !is_closed && self.open.iter().any(|open| open.covers(host));
        if !is_open && self.refused.len() < MAX_REFUSED {
            let note = if is_closed { " (which the settings deny for good)" } else { "" };
            self.refused.insert(format!("{host}{note}"));
        }
        is_open
    }

    pub(super) fn take_refused(&mut self) -> Vec<String> {
        std::mem::take(&mut self.refused).into_iter().collect()
    }
}

fn parse(text: &str) -> Result<Host> {
    Host::parse(text).ok_or_else(|| {
        format!(
            "The command did not run: `{}` is not a host. Give one such as example.com, \
             *.example.com or example.com:8443.",
            head(text, 80)
        )
        .into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(text: &str) -> Host {
        Host::parse(text).unwrap()
    }

    #[test]
    fn a_host_opens_only_its_own_name_and_ports() {
        let mut hosts = Hosts::default();
        hosts.open("a.test, *.b.test c.test:8443,[::1]:81").unwrap();
        for open in ["A.test:443", "a.test:80", "x.y.b.test:443", "c.test:8443", "[::1]:81"] {
            assert!(hosts.admit(&host(open)), "{open}");
        }
        for closed in ["a.test:22", "x.a.test:443", "b.test:443", "xb.test:80", "c.test:443"] {
            assert!(!hosts.admit(&host(closed)), "{closed}");
        }
        assert_eq!(hosts.take_refused(), ["a.test:22", "b.test", "c.test", "x.a.test", "xb.test"]);
        for malformed in ["*", "https://a.test", "a.test/x", "a@b.test", "a.test:", "a..test"] {
            assert!(hosts.open(malformed).is_err(), "{malformed}");
        }
    }

    #[test]
    fn a_name_does_not_lead_to_this_machine() {
        for address in ["127.0.0.1", "0.0.0.0", "169.254.0.9", "::1", "::ffff:127.0.0.1"] {
            assert!(!host("a.test").may_be_at(address.parse().unwrap()), "{address}");
        }
        assert!(host("a.test").may_be_at([192, 0, 2, 1].into()));
        assert!(host("127.0.0.2:81").may_be_at([127, 0, 0, 2].into()));
    }
}
