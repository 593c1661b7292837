//! Confinement on Linux.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::Command,
};

use super::{
    guards::Guards,
    keeper::Keeper,
    view::{GIT_IGNORE, View, is_within},
};
use crate::bash::{LEFT_CHILDREN, variables::Environment};

/// Runs the shell, gives its children 0.3 s to end, and prints `$0` if some have not. It is the
/// sandbox's first process, so the kernel kills them when it exits.
const SUPERVISOR: &str = r#"
"$@"; status=$?
for _ in 1 2 3 4 5 6 7 8 9 10; do
    set -- /proc/[0-9]*
    [ $# -gt 1 ] || exit $status
    sleep 0.03
done
echo "$0"; exit $status
"#;

/// A shell in new user and network namespaces, which the session's commands will join.
pub(super) fn shell_in_new_network(view: &View) -> io::Result<Command> {
    let mut command = Command::new(view.trusted_program("bwrap")?);
    command.args(["--unshare-user", "--unshare-net", "--dev-bind", "/", "/", "--", "/bin/sh"]);
    Ok(command)
}

/// The command that confines the program given as its further arguments.
pub(super) fn command(
    view: &View,
    guards: &Guards,
    keeper: &Keeper,
    environment: &Environment,
) -> io::Result<Command> {
    let mut command = Command::new(view.trusted_program("nsenter")?);
    command.args(["--preserve-credentials", "-U", "-n", "-t", &keeper.pid.to_string()]);
    command.arg(view.trusted_program("bwrap")?);
    // Root would otherwise keep the capability to undo the mounts.
    command.args(["--unshare-all", "--share-net", "--die-with-parent", "--cap-drop", "ALL"]);

    command.env_clear();
    for (name, value) in &environment.0 {
        // These could load a command's library into the programs that confine it.
        match name.as_encoded_bytes().starts_with(b"LD_") {
            true => command.arg("--setenv").args([name, value]),
            false => command.env(name, value),
        };
    }
    command.env("HOME", &view.home).args(["--setenv", "TMPDIR", "/tmp"]);

    mount_view(&mut command, view, guards, keeper)?;
    mount_guards(&mut command, view, guards, keeper);
    command.args(["--remount-ro", "/", "--chdir"]).arg(&view.root);
    command.args(["--as-pid-1", "--", "/bin/sh", "-c", SUPERVISOR, LEFT_CHILDREN]);
    Ok(command)
}

fn mount_view(
    bwrap: &mut Command,
    view: &View,
    guards: &Guards,
    keeper: &Keeper,
) -> io::Result<()> {
    let mut private = vec![(PathBuf::from("/tmp"), keeper.folder.join("tmp"))];
    let has_own_home = !is_within(&view.home, &view.named);
    if has_own_home {
        private.push((view.home.clone(), keeper.folder.join("home")));
    }
    let mut mounts: Vec<_> = private.iter().map(|(at, from)| (at, "--bind", from)).collect();
    mounts.extend(view.readable.iter().map(|path| (path, "--ro-bind-try", path)));
    mounts.extend(view.writable.iter().map(|path| (path, "--bind", path)));
    let (ignore, own_ignore) = (view.home.join(GIT_IGNORE), keeper.folder.join("ignore"));
    if has_own_home {
        fs::write(&own_ignore, ignore_list(view, guards))?;
        mounts.push((&ignore, "--ro-bind", &own_ignore));
    }
    // A mount covers the earlier ones below it.
    mounts.sort_by_key(|(at, ..)| *at);
    for (at, option, from) in mounts {
        for (top, folder) in &private {
            at.strip_prefix(top).map_or(Ok(()), |inside| remove_links(folder, inside))?;
        }
        bwrap.arg(option).args([from, at]);
        // A mount point cannot be renamed, even when it is covered. Covering it lets files move in
        // and out, which they cannot between mounts.
        let mut pinned = guards.pinned.iter().filter(|folder| folder.starts_with(at)).peekable();
        if view.writable.contains(from) && pinned.peek().is_some() {
            pinned.for_each(|folder| _ = bwrap.arg("--bind").args([folder, folder]));
            bwrap.arg(option).args([from, at]);
        }
    }
    bwrap.args(["--dev", "/dev", "--proc", "/proc"]);
    Ok(())
}

fn mount_guards(bwrap: &mut Command, view: &View, guards: &Guards, keeper: &Keeper) {
    for path in &guards.read_only {
        bwrap.arg("--ro-bind-try").args([path, path]);
    }
    let own_folder = Some(&keeper.folder).filter(|folder| view.shows(folder));
    for path in guards.hidden.iter().chain(own_folder) {
        // Both fail to open. An empty file or folder would pass for the real one, and git would
        // commit it.
        if path.is_dir() {
            bwrap.args(["--perms", "0", "--tmpfs"]).arg(path).arg("--remount-ro").arg(path);
        } else {
            bwrap.args(["--ro-bind", "/dev/null"]).arg(path);
        }
    }
}

/// The user's own list for git, and the hidden files, on which `git add -A` would fail.
fn ignore_list(view: &View, guards: &Guards) -> String {
    let own = Some(view.home.join(GIT_IGNORE)).filter(|file| view.readable.contains(file));
    let mut list = own.and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
    for path in guards.hidden.iter().flat_map(|path| path.strip_prefix(&view.root)) {
        list += "\n/";
        for character in path.to_string_lossy().chars() {
            list.extend(r"\*?[ ".contains(character).then_some('\\'));
            list.push(character);
        }
    }
    list
}

/// Bubblewrap makes its mount points, and would follow a link that a command has left on the way.
fn remove_links(folder: &Path, inside: &Path) -> io::Result<()> {
    let mut path = folder.to_owned();
    for name in inside {
        path.push(name);
        if path.is_symlink() {
            return fs::remove_file(path);
        }
    }
    Ok(())
}
