//! What some tests need beyond the checkout, and whether this machine has it.
//!
//! Such a test is marked `#[ignore = "needs NAME"]`, and fails if it is run without its input.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::process::Command;

use anyhow::{Result, bail, ensure};

use crate::postgres;

const RECORDINGS_VARIABLE: &str = "AGENTKIT_STREAMS";

/// Each input's name, with the way to get it if it is missing.
pub(crate) struct Inputs(BTreeMap<&'static str, Option<String>>);

impl Inputs {
    /// Looks for every input. `postgres` is the outcome of looking for an installation.
    pub(crate) fn find<T>(postgres: &Result<T>) -> Self {
        let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
        let unless = |present: bool, cure: &str| (!present).then(|| cure.to_owned());
        let installation = postgres.as_ref().err().map(|error| format!("install it ({error:#})"));
        let any_server = postgres.is_ok() || is_set(postgres::URL_VARIABLE);
        let pooler = postgres.is_ok() && (works("pgbouncer -V") || works("/usr/sbin/pgbouncer -V"));
        let mount = works("unshare -rm mount -t tmpfs probe /tmp");
        let sandbox = works("bwrap --unshare-all --ro-bind / / --proc /proc true");
        Self(BTreeMap::from([
            ("recordings", unless(is_set(RECORDINGS_VARIABLE), "set AGENTKIT_STREAMS")),
            ("PostgreSQL", unless(any_server, "install it, or set AGENTKIT_TEST_PG_URL")),
            ("a PostgreSQL installation", installation),
            ("PgBouncer", unless(pooler, "install it and PostgreSQL")),
            ("unshare", unless(mount, "install util-linux, and allow user namespaces")),
            ("bubblewrap", unless(sandbox, "install it, and allow user namespaces")),
            ("Chromium", unless(works("chromedriver --version"), "install it and chromedriver")),
        ]))
    }

    pub(crate) fn require_all(&self) -> Result<()> {
        let missing =
            self.0.iter().filter_map(|(name, cure)| Some(format!("{name}: {}", cure.as_ref()?)));
        let missing: Vec<_> = missing.collect();
        ensure!(missing.is_empty(), "inputs of the tests are missing:\n{}", missing.join("\n"));
        Ok(())
    }

    /// Sorts the tests that `output` of the test harness shows as ignored.
    pub(crate) fn sort_ignored<'a>(&self, output: &'a str) -> Result<Ignored<'a>> {
        let mut ignored = Ignored::default();
        for line in output.lines().filter_map(|line| line.strip_prefix("test ")) {
            let Some((test, reason)) = line.split_once(" ... ignored") else { continue };
            let name = reason.strip_prefix(", needs ").unwrap_or_default();
            match self.0.get(name) {
                Some(None) => drop(ignored.runnable.insert(test)),
                Some(Some(cure)) => {
                    *ignored.lacking.entry(format!("{name}: {cure}")).or_default() += 1;
                }
                None => bail!(
                    "nothing would ever run the ignored test {test}; give it the reason \
                     \"needs NAME\", with a name from xtask/src/inputs.rs"
                ),
            }
        }
        Ok(ignored)
    }
}

#[derive(Default)]
pub(crate) struct Ignored<'a> {
    /// The tests whose input is here.
    pub(crate) runnable: BTreeSet<&'a str>,
    /// Each missing input with its cure, and how many tests need it.
    pub(crate) lacking: BTreeMap<String, usize>,
}

fn works(command_line: &str) -> bool {
    let mut words = command_line.split(' ');
    let output = Command::new(words.next().unwrap_or_default()).args(words).output();
    output.is_ok_and(|output| output.status.success())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ignored_test_is_run_or_reported_or_refused() {
        let inputs = Inputs(BTreeMap::from([("air", None), ("water", Some("dig".into()))]));
        let output = "test a ... ok\ntest b::c ... ignored, needs air\n\
                      test d ... ignored, needs water\ntest result: ok. 1 passed; 2 ignored";
        let ignored = inputs.sort_ignored(output).unwrap();
        assert_eq!(ignored.runnable, ["b::c"].into());
        assert_eq!(ignored.lacking, [("water: dig".to_owned(), 1)].into());
        assert!(inputs.require_all().unwrap_err().to_string().ends_with("water: dig"));
        for forgotten in ["test e ... ignored", "test e ... ignored, needs fire"] {
            assert!(inputs.sort_ignored(forgotten).is_err());
        }
    }
}
