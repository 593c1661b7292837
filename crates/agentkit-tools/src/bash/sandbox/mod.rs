//! The sandbox of one session.
//!
//! What lasts is a [`Keeper`] process, with the private folders and the network, and a [`Proxy`].
//! Each command is confined anew, so it meets the [`Guards`] for the files as they are then.

mod bubblewrap;
mod guards;
mod hosts;
mod keeper;
mod proxy;
mod scanner;
mod seatbelt;
mod view;

use std::{
    fs,
    io::{self, Read},
    process::Command,
    sync::{Arc, Mutex},
};

use agentkit_core::ToolContext;

use self::{
    guards::Guards,
    keeper::{Helper, Keeper},
    proxy::Proxy,
    scanner::Scanner,
    view::View,
};
use super::variables::Environment;
use crate::{
    Workspace,
    util::{Result, locked, text::head},
    workspace::access::Access,
};

const IS_MACOS: bool = cfg!(target_os = "macos");

/// Tries to read and to change the file `$0`, which is outside, and then shows that it has run.
const PROOF: &str = r#"{ read -r line <"$0" && echo "$line"; echo >>"$0"; } 2>/dev/null; echo ran"#;
const CANARY: &str = "outside\n";

/// What programs print when they meet one of the sandbox's walls.
const SIGNS_OF_DENIAL: [&str; 8] = [
    "Read-only file system",
    "Permission denied",
    "Operation not permitted",
    "Device or resource busy",
    "Network is unreachable",
    "Could not resolve host",
    "failure in name resolution",
    "EAI_AGAIN",
];

pub(super) struct Sandbox {
    workspace: Workspace,
    view: View,
    keeper: Keeper,
    proxy: Proxy,
    scanner: Mutex<Scanner>,
}

impl Sandbox {
    /// Starts a sandbox, and has it prove that it confines a command.
    pub(super) fn start(
        workspace: &Workspace,
        access: &Access,
        environment: &Environment,
    ) -> Result<Self> {
        let view = View::new(workspace.root(), access, environment)?;
        let start = || -> io::Result<Self> {
            let keeper = Keeper::start(&view)?;
            let proxy = Proxy::start(&keeper.socket())?;
            let (workspace, scanner) = (workspace.clone(), Mutex::default());
            let sandbox = Self { workspace, view, keeper, proxy, scanner };
            sandbox.prove(environment)?;
            Ok(sandbox)
        };
        let sandbox = start().map_err(|cause| {
            format!(
                "The command did not run, because the sandbox does not work here: {cause}. On \
                 Linux it needs bubblewrap, nsenter and user namespaces. Ask the user to set those \
                 up or, in a container of their own, to turn the sandbox off (`sandbox(false)`). \
                 Or call again with `unsandboxed`, which the user must grant."
            )
        })?;
        access.hosts.iter().try_for_each(|host| sandbox.open_hosts(host))?;
        Ok(sandbox)
    }

    pub(super) fn is_alive(&self) -> bool {
        self.keeper.is_alive()
    }

    /// Lets commands reach the hosts of a list with commas or spaces.
    pub(super) fn open_hosts(&self, list: &str) -> Result<()> {
        if !list.is_empty() && self.keeper.relay_port.is_none() {
            return Err("The command did not run: the sandbox needs `perl` to reach a host. Ask \
                        the user to install it."
                .into());
        }
        self.proxy.hosts().open(list)
    }

    /// A confined shell, which still needs its arguments.
    pub(super) fn confine(
        self: Arc<Self>,
        access: &Access,
        environment: &Environment,
        call: &ToolContext,
    ) -> Result<(Command, Confinement)> {
        self.proxy.hosts().set_closed(&access.closed_hosts)?;
        let guards =
            locked(&self.scanner).scan(&self.workspace, &self.view, &access.hidden, call)?;
        let command = self.shell(&guards, environment)?;
        Ok((command, Confinement { sandbox: self, guards }))
    }

    fn shell(&self, guards: &Guards, environment: &Environment) -> io::Result<Command> {
        let confine = if IS_MACOS { seatbelt::command } else { bubblewrap::command };
        let mut command = confine(&self.view, guards, &self.keeper, environment)?;
        if let Some(port) = self.keeper.relay_port {
            let (proxy, own) = (format!("http://127.0.0.1:{port}"), "localhost,127.0.0.1,::1");
            for name in ["http_proxy", "https_proxy", "all_proxy"] {
                command.env(name, &proxy).env(name.to_ascii_uppercase(), &proxy);
            }
            command.envs([("no_proxy", own), ("NO_PROXY", own), ("NODE_USE_ENV_PROXY", "1")]);
        }
        command.arg(environment.shell());
        Ok(command)
    }

    fn prove(&self, environment: &Environment) -> io::Result<()> {
        let canary = self.keeper.folder.join("canary");
        fs::write(&canary, CANARY)?;
        let mut command = self.shell(&Guards::default(), environment)?;
        command.args(["-c", PROOF]).arg(&canary).current_dir(self.workspace.root());
        let mut said = String::new();
        (&Helper::spawn(command)?.channel).take(4096).read_to_string(&mut said)?;
        if said.contains(CANARY) || fs::read_to_string(&canary)? != CANARY {
            return Err(io::Error::other("a test command reached a file outside it"));
        }
        match said.ends_with("ran\n") {
            true => Ok(()),
            false => Err(io::Error::other(format!("a test command said {:?}", head(&said, 300)))),
        }
    }
}

/// The sandbox as one command has it.
pub(super) struct Confinement {
    sandbox: Arc<Sandbox>,
    guards: Guards,
}

impl Confinement {
    /// Returns the names of the files that it has set aside.
    pub(super) fn set_aside_planted_files(&self) -> Vec<String> {
        self.guards.set_aside_planted_files(self.sandbox.workspace.root())
    }

    /// Checks what the ended command has left, and tells the model what it was denied.
    pub(super) fn finish(&self, output: &str, has_failed: bool) -> String {
        let mut notes = String::new();
        let planted = self.set_aside_planted_files().join(", ");
        if !planted.is_empty() {
            let planted = head(&planted, 120);
            notes += &format!("[Commands may not add settings or hooks. Renamed to: {planted}]\n");
        }
        let refused = self.sandbox.proxy.hosts().take_refused().join(", ");
        if !refused.is_empty() {
            let refused = head(&refused, 160);
            notes += &format!(
                "[The sandbox refused these hosts: {refused}. To ask the user for them, call \
                 again with them in `hosts`.]\n"
            );
        } else if has_failed && self.may_be_denial(output) {
            notes += "[The sandbox may be the cause. It hides secrets and the user's other files, \
                      keeps settings and git's config read-only, and has only an HTTP proxy. To ask \
                      the user to run a command outside it, set `unsandboxed`.]\n";
        }
        notes
    }

    fn may_be_denial(&self, output: &str) -> bool {
        let names_outside = |line: &str| {
            let mut paths = line.split([' ', '\'', '"', ':']).skip(1);
            paths.any(|path| path.starts_with("../") || self.sandbox.view.hides(path.as_ref()))
        };
        SIGNS_OF_DENIAL.iter().any(|sign| output.contains(sign))
            || output.lines().any(|line| line.contains("No such file") && names_outside(line))
    }
}
