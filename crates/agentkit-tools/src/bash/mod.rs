//! The Bash tool.

mod command;
mod output;
mod process;
mod progress;
mod terminal;

use std::{ffi::OsString, os::unix::process::ExitStatusExt, time::Duration};

use agentkit_core::{Tool, ToolContext, ToolDefinition, ToolOutput, Value, async_trait};

use self::{command::Variables, output::Output, process::Ending};
use crate::{
    Workspace,
    input::{self, Input, Parameter, correct, optional, required},
    util::Result,
};

/// Time to stop a command and report on it, before the agent's own limit cuts the call.
const TIME_TO_REPORT: Duration = Duration::from_secs(30);

const PARAMETERS: &[Parameter] = &[
    required("command", "The command, such as ls -l"),
    optional("timeout_secs", "integer", "Seconds until it is stopped"),
];

/// `Bash {command, timeout_secs?}`: runs a command in the root, and gives its output and exit
/// code. Unix only.
///
/// **Without [`sandbox`](Self::sandbox), a command can reach whatever the user can:** any file,
/// the network, other processes.
///
/// Each call is a new shell, with no input and no terminal. Its output also arrives as progress
/// events. When the shell exits, the time runs out or the call is dropped, its whole process
/// group is killed. A result is an error unless the exit code is 0.
#[derive(Clone, Debug)]
pub struct Bash {
    workspace: Workspace,
    default_timeout: Duration,
    max_timeout: Duration,
    sandbox: bool,
    variables: Variables,
}

impl Bash {
    /// Runs commands in `workspace`, with this process's variables except the providers' keys.
    pub fn new(workspace: &Workspace) -> Self {
        Self {
            workspace: workspace.clone(),
            default_timeout: Duration::from_secs(120),
            max_timeout: Duration::from_secs(3600),
            sandbox: false,
            variables: Variables::default(),
        }
    }

    /// The time limit of a call that names none: 2 minutes unless set. It raises
    /// [`max_timeout`](Self::max_timeout) if that is shorter.
    #[must_use]
    pub fn default_timeout(self, limit: Duration) -> Self {
        Self { default_timeout: limit, max_timeout: self.max_timeout.max(limit), ..self }
    }

    /// The longest time that a call gets, whatever it asks for: 1 hour unless set. It lowers
    /// [`default_timeout`](Self::default_timeout) if that is longer.
    #[must_use]
    pub fn max_timeout(self, limit: Duration) -> Self {
        Self { max_timeout: limit, default_timeout: self.default_timeout.min(limit), ..self }
    }

    /// Runs commands under bubblewrap (`bwrap`, Linux): no network, and no writes but in the root
    /// and a throwaway `/tmp`. Other files stay readable. Where bubblewrap is missing or cannot
    /// start, every call fails and nothing runs.
    #[must_use]
    pub fn sandbox(self, on: bool) -> Self {
        Self { sandbox: on, ..self }
    }

    /// Sets a variable for commands.
    #[must_use]
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.set(name.into(), value.into());
        self
    }

    /// Lets commands see a variable of this process that is hidden by default, such as
    /// `OPENAI_API_KEY`.
    #[must_use]
    pub fn pass_env(mut self, name: impl Into<OsString>) -> Self {
        self.variables.pass(name.into());
        self
    }

    /// Hides a variable of this process from commands.
    #[must_use]
    pub fn hide_env(mut self, name: impl Into<OsString>) -> Self {
        self.variables.hide(name.into());
        self
    }
}

#[async_trait]
impl Tool for Bash {
    fn definition(&self) -> ToolDefinition {
        let description = format!(
            "Run a command in a new shell in the workspace. Default timeout {} s.{}",
            self.default_timeout.as_secs_f64(),
            if self.sandbox { " No network, and no writes outside the workspace." } else { "" }
        );
        let mut definition = input::definition("Bash", description, PARAMETERS);
        definition.timeout = Some(self.max_timeout.saturating_add(TIME_TO_REPORT));
        definition
    }

    fn correct_input(&self, input: &mut Value) {
        correct::parameter_names(input, PARAMETERS);
    }

    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput> {
        let input = correct::if_called_directly(self, input, &context);
        let input = Input::new(input, PARAMETERS)?;
        let script = input.non_empty_text("command")?.to_owned();
        let asked = input.number("timeout_secs")?.map(|secs| Duration::from_secs(secs as u64));
        let limit = asked.unwrap_or(self.default_timeout).min(self.max_timeout);

        let (variables, sandbox) = (self.variables.clone(), self.sandbox);
        let build = move |workspace: &Workspace, _: &_| {
            command::build(&script, workspace.root(), &variables, sandbox)
        };
        let command = self.workspace.run(build).await?;
        let output = Output::new(self.workspace.budget());
        let (output, ending) = process::run(command, output, limit, context).await?;

        let mut text = output.into_text();
        if !text.is_empty() && !text.ends_with('\n') {
            text.push('\n');
        }
        let Ending::Exited { status, left_children } = ending else {
            let (seconds, most) = (limit.as_secs_f64(), self.max_timeout.as_secs());
            let cure = if limit < self.max_timeout {
                format!("If it needs longer, set `timeout_secs`, up to {most}.")
            } else {
                "That is the longest allowed, so split the work.".to_owned()
            };
            return Err(format!("{text}[Timed out and killed after {seconds} s. {cure}]").into());
        };
        if self.sandbox && !status.success() && text.starts_with("bwrap: ") {
            text += "[The sandbox could not start, so the command did not run.]\n";
        }
        if left_children && !self.sandbox {
            text += "[Background processes were killed. To keep one: setsid COMMAND >log 2>&1 &]\n";
        }
        text += &match status.code() {
            Some(code) => format!("[exit code {code}]"),
            None => format!("[killed by signal {}]", status.signal().unwrap_or_default()),
        };
        if status.success() { Ok(text.into()) } else { Err(text.into()) }
    }
}
