//! Installing a group's Node and Python packages into the cache.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::conda::Package;
use crate::{cache, process};

const OLDEST_NODE: u32 = 22;
const NODE: Package = Package { name: "node-22", spec: "nodejs=22", megabytes: 50 };
const NODE_PINS: &str = "package-lock.json";
const PYTHON_PINS: &str = "requirements.txt";
/// Holds the pins of the last installation that succeeded.
const INSTALLED: &str = ".installed";

/// A copy of a group's folder, with `node_modules` and, if it has Python packages, `venv`.
pub(super) struct Peers {
    pub(super) folder: PathBuf,
    /// The folder of a Node that is new enough, if the one on `PATH` is not.
    node: Option<PathBuf>,
    _lock: File,
}

/// The folder in the repository that has a folder for each group.
pub(super) fn sources() -> PathBuf {
    process::root().join("xtask/interop")
}

impl Peers {
    pub(super) fn install(group: &str) -> Result<Self> {
        let name = format!("interop-{group}");
        let peers = Self { _lock: cache::lock(&name)?, folder: cache::path(&name)?, node: node()? };
        let (source, folder) = (sources().join(group), &peers.folder);
        fs::create_dir_all(folder)?;
        for entry in fs::read_dir(&source)? {
            let entry = entry?;
            if entry.file_type()?.is_file() {
                fs::copy(entry.path(), folder.join(entry.file_name()))?;
            }
        }
        let pins = [NODE_PINS, PYTHON_PINS].map(|name| fs::read(source.join(name)).ok());
        let all_pins = pins.iter().flatten().flatten().copied().collect::<Vec<_>>();
        if fs::read(folder.join(INSTALLED)).is_ok_and(|installed| installed == all_pins) {
            return Ok(peers);
        }
        eprintln!("Installing the pinned packages for `{group}` into {}.", folder.display());
        fs::write(folder.join(INSTALLED), "")?;
        let [node_pins, python_pins] = pins;
        if node_pins.is_some() {
            process::run(peers.command("npm")?.args(["ci", "--ignore-scripts", "--no-audit"]))?;
        }
        if python_pins.is_some() {
            process::run(peers.command("python3")?.args(["-m", "venv", "--clear", "venv"]))
                .context("this needs Python 3.11 or later with venv (Debian: python3-venv)")?;
            let mut pip = peers.command(folder.join("venv/bin/pip"))?;
            process::run(pip.args(["install", "--quiet", "--requirement", PYTHON_PINS]))?;
        }
        fs::write(folder.join(INSTALLED), all_pins)?;
        Ok(peers)
    }

    /// A command in the peers' folder, with the right Node first on its `PATH`.
    pub(super) fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let path = env::var_os("PATH").unwrap_or_default();
        let path = env::join_paths(self.node.iter().cloned().chain(env::split_paths(&path)))?;
        let mut command = Command::new(program);
        command.current_dir(&self.folder).env("PATH", path);
        Ok(command)
    }
}

fn node() -> Result<Option<PathBuf>> {
    let version =
        Command::new("node").args(["--print", "parseInt(process.versions.node)"]).output();
    let version = version.ok().and_then(|output| String::from_utf8(output.stdout).ok());
    if version.and_then(|text| text.trim().parse().ok()).is_some_and(|v: u32| v >= OLDEST_NODE) {
        return Ok(None);
    }
    NODE.install().map(Some).with_context(|| format!("put Node {OLDEST_NODE} or later on PATH"))
}
