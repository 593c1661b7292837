//! The process that keeps a session's private folders and network between its commands.
//!
//! It ends when its input closes, and removes the folders. So nothing is left even if the agent's
//! process is killed.

use std::{
    fs::{self, DirBuilder},
    io::{self, BufRead, BufReader, Read},
    net::Shutdown,
    os::{
        fd::OwnedFd,
        unix::{fs::DirBuilderExt, net::UnixStream, process::CommandExt},
    },
    path::PathBuf,
    process::{Child, Command},
    sync::Mutex,
    thread,
    time::Duration,
};

use super::{IS_MACOS, bubblewrap, view::View};
use crate::util::locked;

const START_TIMEOUT: Duration = Duration::from_secs(20);

/// Prints its process id and the relay's port. Without Perl, there is no relay and no port.
const SCRIPT: &str = r#"
printf '%s ' $$
perl -e "$1" "$2/proxy" 2>/dev/null || { echo; read -r _; }
chmod -R u+rwx "$2"; rm -rf "$2"
"#;
/// Only a process inside the private network can listen there, and this one cannot move into it
/// without `unsafe`. Perl is the one interpreter that nearly every system has.
const RELAY: &str = include_str!("relay.pl");

pub(super) struct Keeper {
    /// Holds `home` and `tmp`, which commands see, and the proxy's socket, which they do not.
    pub(super) folder: PathBuf,
    pub(super) pid: u32,
    /// Where the proxy is on the sandbox's loopback.
    pub(super) relay_port: Option<u16>,
    helper: Helper,
}

impl Keeper {
    pub(super) fn start(view: &View) -> io::Result<Self> {
        let mut command = if IS_MACOS {
            Command::new("/bin/sh")
        } else {
            bubblewrap::shell_in_new_network(view)?
        };
        let path = std::env::join_paths(&view.trusted_path).map_err(io::Error::other)?;
        let name = format!("agentkit-{:016x}", fastrand::u64(..));
        let folder = std::env::temp_dir().canonicalize()?.join(name);
        DirBuilder::new().mode(0o700).create(&folder)?;
        command.args(["-c", SCRIPT, "agentkit-sandbox", RELAY]).arg(&folder);
        command.env_clear().env("PATH", path).current_dir("/");
        Self::spawn(command, folder.clone()).inspect_err(|_| drop(fs::remove_dir_all(&folder)))
    }

    fn spawn(command: Command, folder: PathBuf) -> io::Result<Self> {
        fs::create_dir(folder.join("home"))?;
        fs::create_dir(folder.join("tmp"))?;
        let helper = Helper::spawn(command)?;
        let mut line = String::new();
        BufReader::new((&helper.channel).take(300)).read_line(&mut line)?;
        let (pid, port) = line.split_once(' ').unwrap_or_default();
        let pid =
            pid.parse().map_err(|_| io::Error::other(format!("it said {:?}", line.trim())))?;
        Ok(Self { folder, pid, relay_port: port.trim().parse().ok(), helper })
    }

    pub(super) fn socket(&self) -> PathBuf {
        self.folder.join("proxy")
    }

    pub(super) fn is_alive(&self) -> bool {
        let mut child = locked(&self.helper.child);
        child.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)))
            && self.folder.join("tmp").exists()
    }
}

/// A process of the sandbox's own, with one channel for its input and output.
pub(super) struct Helper {
    pub(super) channel: UnixStream,
    child: Mutex<Option<Child>>,
}

impl Helper {
    pub(super) fn spawn(mut command: Command) -> io::Result<Self> {
        let (channel, theirs) = UnixStream::pair()?;
        channel.set_read_timeout(Some(START_TIMEOUT))?;
        let theirs = OwnedFd::from(theirs);
        command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
        // In a group of its own, it does not get the terminal's Ctrl-C.
        let child = command.process_group(0).spawn()?;
        Ok(Self { channel, child: Mutex::new(Some(child)) })
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        // If either step fails, the process still ends with the channel, and is left as a zombie.
        let _ = self.channel.shutdown(Shutdown::Write);
        if let Some(mut child) = locked(&self.child).take() {
            let _ = thread::Builder::new().spawn(move || child.wait());
        }
    }
}
