//! Confinement on macOS. It has no mounts and no private network, so a profile says what a command
//! may do with the real ones.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use super::{guards::Guards, keeper::Keeper, view::View};
use crate::bash::variables::Environment;

/// Of the rules that match, the last one holds.
const BASE: &str = r#"(version 1)
(deny default)
(allow process-exec process-fork sysctl-read file-read-metadata ipc-posix-sem pseudo-tty)
(allow signal process-info* (target same-sandbox))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow file-read* (literal "/") (subpath "/dev") (subpath "/Library") (subpath "/System/Library")
  (subpath "/System/Volumes/Preboot") (subpath "/Applications/Xcode.app")
  (subpath "/private/var/db/timezone") (subpath "/private/var/select"))
(allow file-write-data (literal "/dev/null") (subpath "/dev/fd"))
(allow network-bind network-inbound (local ip "localhost:*"))
(allow network-outbound (remote ip "localhost:*"))
"#;

/// The command that confines the program given as its further arguments.
pub(super) fn command(
    view: &View,
    guards: &Guards,
    keeper: &Keeper,
    environment: &Environment,
) -> io::Result<Command> {
    let (home, tmp) = (keeper.folder.join("home"), keeper.folder.join("tmp"));
    for path in &view.readable {
        path.strip_prefix(&view.home).map_or(Ok(()), |inside| link(path, &home, inside))?;
    }
    let readable: Vec<_> = view.readable.iter().flat_map(fs::canonicalize).collect();
    let watched: Vec<_> = guards.watched.iter().map(|(path, _)| path.clone()).collect();
    let rules: [(&str, &str, &[PathBuf]); 7] = [
        ("allow file-read*", "subpath", &readable),
        ("allow file-read* file-write*", "subpath", &view.writable),
        ("allow file-read* file-write*", "subpath", &[home.clone(), tmp.clone()]),
        ("deny file-write*", "subpath", &guards.read_only),
        ("deny file-write*", "subpath", &watched),
        ("deny file-write-unlink", "literal", &guards.pinned),
        ("deny file-read-data file-write*", "subpath", &guards.hidden),
    ];
    let (mut command, mut profile) = (Command::new("/usr/bin/sandbox-exec"), BASE.to_owned());
    let each =
        rules.iter().flat_map(|(rule, how, paths)| paths.iter().map(move |p| (rule, how, p)));
    for (number, (rule, how, path)) in each.enumerate() {
        // A parameter needs no quoting, whatever is in the path.
        let mut parameter = std::ffi::OsString::from(format!("P{number}="));
        parameter.push(path);
        command.arg("-D").arg(parameter);
        profile += &format!("({rule} ({how} (param \"P{number}\")))\n");
    }
    command.args(["-p", &profile, "--"]).env_clear().envs(&environment.0);
    command.env("HOME", home).env("TMPDIR", tmp);
    Ok(command)
}

/// Makes `target` appear in the private home, unless a command has put something in its way.
fn link(target: &Path, home: &Path, inside: &Path) -> io::Result<()> {
    let link = home.join(inside);
    if link.exists() || link.ancestors().any(Path::is_symlink) {
        return Ok(());
    }
    link.parent().map_or(Ok(()), fs::create_dir_all)?;
    symlink(target, link)
}
