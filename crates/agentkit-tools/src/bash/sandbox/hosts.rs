//! The hosts that a session's commands may reach.

use std::collections::BTreeSet;

use crate::util::{Result, host::Host, text::head};

const MAX_OPEN: usize = 1000;
const MAX_REFUSED: usize = 8;

#[derive(Default)]
pub(super) struct Hosts {
    open: BTreeSet<Host>,
    /// Those that nothing can open. One without a port is closed on all.
    closed: Vec<Host>,
    /// Those that the model has not yet been told of.
    refused: BTreeSet<String>,
}

impl Hosts {
    pub(super) fn set_closed(&mut self, hosts: &[String]) -> Result<()> {
        let all = || Host { name: "*".into(), port: None };
        let hosts = hosts.iter().map(|text| if text == "*" { Ok(all()) } else { parse(text) });
        self.closed = hosts.collect::<Result<_>>()?;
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
