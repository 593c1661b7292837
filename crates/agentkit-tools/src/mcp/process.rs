//! A server's program, which ends with its owner.

use std::{
    env,
    ffi::{OsStr, OsString},
    process::Stdio,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    io::AsyncReadExt,
    process::{Child, ChildStderr, ChildStdin, ChildStdout, Command},
    task::JoinHandle,
    time::timeout,
};

use super::McpServer;
use crate::util::{locked, text::one_line};

/// The variables that a server inherits. The official clients pass on the same.
const INHERITED: &[&str] = if cfg!(windows) {
    &[
        "APPDATA",
        "HOMEDRIVE",
        "HOMEPATH",
        "LOCALAPPDATA",
        "PATH",
        "PROCESSOR_ARCHITECTURE",
        "PROGRAMFILES",
        "SYSTEMDRIVE",
        "SYSTEMROOT",
        "TEMP",
        "USERNAME",
        "USERPROFILE",
    ]
} else {
    &["HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER"]
};
/// A server also inherits these, in upper or lower case, since `npx` and `uvx` must download it.
const NETWORK_VARIABLES: [&str; 18] = [
    "ALL_PROXY",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "NODE_EXTRA_CA_CERTS",
    "NODE_USE_ENV_PROXY",
    "NODE_USE_SYSTEM_CA",
    "NO_PROXY",
    "NPM_CONFIG_CAFILE",
    "NPM_CONFIG_HTTPS_PROXY",
    "NPM_CONFIG_NOPROXY",
    "NPM_CONFIG_PROXY",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "UV_NATIVE_TLS",
];
/// How much of the end of standard error is kept, to explain a failure.
const MAX_LOG_BYTES: usize = 1000;
/// How long a server gets to exit after its input closes, and again after SIGTERM.
const GRACE: Duration = Duration::from_secs(2);
/// How long a failure waits for the exit status and the last lines of the log.
const TIME_TO_EXIT: Duration = Duration::from_millis(500);

pub(super) struct Process {
    child: tokio::sync::Mutex<Child>,
    watchdog: Mutex<Option<Child>>,
    log: Arc<Mutex<Vec<u8>>>,
    log_reader: tokio::sync::Mutex<Option<JoinHandle<()>>>,
}

impl Process {
    pub(super) fn start(
        server: &McpServer,
        program: &OsStr,
        args: &[OsString],
    ) -> Result<(Self, ChildStdout, ChildStdin), String> {
        let mut command = minimal_command(program);
        let is_for_network =
            |name: &OsStr| NETWORK_VARIABLES.iter().any(|known| name.eq_ignore_ascii_case(known));
        command.envs(env::vars_os().filter(|(name, _)| is_for_network(name)));
        command.args(args).envs(&server.env);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if let Some(folder) = &server.current_dir {
            if !folder.is_dir() {
                return Err(format!("its folder `{}` does not exist", folder.display()));
            }
            command.current_dir(folder);
        }
        let watchdog = start_watchdog(&mut command);
        let mut child = command.kill_on_drop(watchdog.is_none()).spawn().map_err(|cause| {
            let has_arguments = args.is_empty() && program.to_string_lossy().contains(' ');
            let cure = if has_arguments { "; arguments belong in `args`" } else { "" };
            format!("`{}` cannot be run: {cause}{cure}", program.display())
        })?;
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(stdin), Some(stdout), Some(stderr)) = pipes else {
            return Err("its pipes cannot be opened".into());
        };
        let log = Arc::default();
        let log_reader = Some(tokio::spawn(keep_end(stderr, Arc::clone(&log)))).into();
        let process = Self { child: child.into(), watchdog: watchdog.into(), log, log_reader };
        Ok((process, stdout, stdin))
    }

    /// How the program ended and what it last logged, to follow the words for a failure.
    pub(super) async fn explanation(&self) -> String {
        let _ = timeout(TIME_TO_EXIT, async {
            self.child.lock().await.wait().await?;
            let reader = self.log_reader.lock().await.take();
            std::io::Result::Ok(futures::future::OptionFuture::from(reader).await)
        })
        .await;
        self.diagnostics()
    }

    /// As [`explanation`](Self::explanation), without waiting for the program to end.
    pub(super) fn diagnostics(&self) -> String {
        let mut facts = String::new();
        if let Ok(Ok(Some(status))) = self.child.try_lock().map(|mut child| child.try_wait()) {
            facts += &format!("; the program ended ({status})");
        }
        let log = String::from_utf8_lossy(&locked(&self.log)).replace(char::is_control, " ");
        if !log.trim().is_empty() {
            facts += &format!("; its log ends with: {}", one_line(&log));
        }
        facts
    }

    /// Waits for a program whose input was closed, and ends it if it stays.
    pub(super) async fn end(&self) {
        let mut child = self.child.lock().await;
        let _ = timeout(GRACE, child.wait()).await;
        let watchdog = locked(&self.watchdog).take();
        #[cfg(unix)]
        if let Some(mut watchdog) = watchdog {
            use rustix::process::{Pid, Signal, kill_process_group};
            // The watchdog leads the group and has not been waited for, so the id is still ours.
            if let Some(group) = watchdog.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
                let _ = kill_process_group(group, Signal::TERM);
                let _ = timeout(GRACE, child.wait()).await;
                let _ = kill_process_group(group, Signal::KILL);
            }
            let _ = timeout(TIME_TO_EXIT, watchdog.wait()).await;
        }
        #[cfg(not(unix))]
        drop(watchdog);
        let _ = timeout(TIME_TO_EXIT, child.kill()).await;
    }
}

fn minimal_command(program: &OsStr) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(INHERITED.iter().filter_map(|name| Some((name, env::var_os(name)?))));
    command
}

/// Puts `server` in a new process group, led by a shell that ends the whole group when its own
/// input closes. That happens when the returned child is dropped, and also when this process is
/// killed and can run no code. Where there is no shell, only a drop ends the server.
#[cfg(unix)]
fn start_watchdog(server: &mut Command) -> Option<Child> {
    const SCRIPT: &str =
        "trap '' HUP INT TERM TTIN TTOU; read -r line; kill -s TERM 0; sleep 2; kill -s KILL 0";
    let mut shell = minimal_command("/bin/sh".as_ref());
    shell.args(["-c", SCRIPT, "agentkit-mcp-watchdog"]).current_dir("/").process_group(0);
    let watchdog = shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let watchdog = watchdog.ok();
    // A group of its own also keeps Ctrl-C at the terminal from reaching the server.
    server.process_group(watchdog.as_ref().and_then(Child::id).map_or(0, u32::cast_signed));
    watchdog
}

#[cfg(not(unix))]
fn start_watchdog(_: &mut Command) -> Option<Child> {
    None
}

/// Reads the log to its end, so that a talkative server never blocks on it.
async fn keep_end(mut stderr: ChildStderr, log: Arc<Mutex<Vec<u8>>>) {
    let mut buffer = vec![0; 8192];
    while let Ok(length @ 1..) = stderr.read(&mut buffer).await {
        let mut log = locked(&log);
        log.extend(buffer.iter().take(length));
        let excess = log.len().saturating_sub(MAX_LOG_BYTES);
        log.drain(..excess);
    }
}
