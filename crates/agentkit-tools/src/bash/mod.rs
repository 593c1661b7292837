//! The Bash tool.

mod grant;
mod log;
mod output;
mod process;
mod progress;
mod sandbox;
mod session;
mod terminal;
mod variables;

use std::{
    ffi::OsString, os::unix::process::ExitStatusExt, path::Path, process::Command, sync::Arc,
    time::Duration,
};

use agentkit_core::{
    CallKind, Decision, Preview, Tool, ToolContext, ToolDefinition, ToolOutput, ToolUse, Value,
    async_trait,
};

use self::{
    log::Log,
    output::Output,
    process::{Ending, Report, Running},
    sandbox::{Confinement, Sandbox},
    session::{Job, Session, Sessions},
    variables::Variables,
};
use crate::{
    Workspace,
    input::{
        self, Input, Parameter,
        bash::{JobCommand, asks_for_access},
        correct, optional, required,
    },
    util::{Result, text::title},
    workspace::access::Access,
};

/// Time to stop a command and report on it, before the agent's own limit cuts the call.
const TIME_TO_REPORT: Duration = Duration::from_secs(30);
/// How long the call that starts a job waits, so that it can report one that fails at once.
const JOB_START: Duration = Duration::from_millis(500);

const PARAMETERS: &[Parameter] = &[
    required("command", "The command, such as ls -l"),
    optional("timeout_secs", "integer", "Seconds until it is stopped"),
    optional("workdir", "string", "Folder to run it in"),
    optional("run_in_background", "boolean", "Leave it running, as for a server"),
    optional("hosts", "string", "Ask the user for these hosts, comma-separated"),
    optional("unsandboxed", "boolean", "Ask the user to run it outside the sandbox"),
];
/// How many of the parameters have a meaning without the sandbox.
const GENERAL_PARAMETERS: usize = 4;

const LEFT_CHILDREN: &str = "[Background processes were killed. To keep one, start it in a call \
                             of its own with `run_in_background`.]";
const NOT_GRANTED: &str = "The command did not run: `hosts` and `unsandboxed` need an approver's \
                           grant (`Bash::grant`), and none was given. Do without them, or tell \
                           the user what you need.";

/// `Bash {command, timeout_secs?, workdir?, run_in_background?, hosts?, unsandboxed?}`: runs a
/// command in a sandbox, and gives its output and exit code. Unix only.
///
/// A command can change only the workspace, and sees neither the user's other files, nor secrets,
/// nor the network. The sandbox is bubblewrap on Linux and `sandbox-exec` on macOS. Where it does
/// not work, a command runs only with a [`grant`](Self::grant).
///
/// Each call is a new shell, with no input and no terminal. Its output also arrives as progress
/// events. When the shell exits, the time runs out or the call is dropped, its processes are
/// killed. A result is an error unless the exit code is 0.
///
/// A session's calls share a temporary folder, a loopback network and background jobs. Those end
/// when the last clone of this value is dropped.
#[derive(Clone, Debug)]
pub struct Bash {
    workspace: Workspace,
    default_timeout: Duration,
    max_timeout: Duration,
    sandbox: bool,
    launcher: Vec<OsString>,
    access: Access,
    variables: Variables,
    sessions: Arc<Sessions>,
}

impl Bash {
    /// Runs commands in `workspace`, with this process's variables except the secret ones.
    pub fn new(workspace: &Workspace) -> Self {
        Self {
            workspace: workspace.clone(),
            default_timeout: Duration::from_secs(120),
            max_timeout: Duration::from_secs(3600),
            sandbox: true,
            launcher: Vec::new(),
            access: Access {
                readable: workspace.further.iter().map(|folder| folder.root().into()).collect(),
                ..Access::default()
            },
            variables: Variables::default(),
            sessions: Arc::default(),
        }
    }

    /// The time limit of a call that names none: 2 minutes unless set. It raises
    /// [`max_timeout`](Self::max_timeout) if that is shorter.
    #[must_use]
    pub fn default_timeout(self, limit: Duration) -> Self {
        Self { default_timeout: limit, max_timeout: self.max_timeout.max(limit), ..self }
    }

    /// The longest time that a call or a job gets, whatever it asks for: 1 hour unless set. It
    /// lowers [`default_timeout`](Self::default_timeout) if that is longer.
    #[must_use]
    pub fn max_timeout(self, limit: Duration) -> Self {
        Self { max_timeout: limit, default_timeout: self.default_timeout.min(limit), ..self }
    }

    /// Turns the sandbox off, for a program that runs in a container of its own. **A command can
    /// then reach whatever the user can:** any file, the network, other processes.
    #[must_use]
    pub fn sandbox(self, on: bool) -> Self {
        Self { sandbox: on, ..self }
    }

    /// Starts each command with this program and its arguments, in place of the sandbox, as in
    /// `["docker", "exec", "-w", "/src", "dev"]`. They are followed by `bash -c -- COMMAND`.
    #[must_use]
    pub fn launcher(self, words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self { launcher: words.into_iter().map(Into::into).collect(), ..self }
    }

    /// Lets commands read a further file or folder. It may start with `~/`, or be relative to the
    /// root. While it does not exist, every call fails.
    #[must_use]
    pub fn allow_read(mut self, path: impl AsRef<Path>) -> Self {
        self.access.readable.push(self.workspace.locate_or_join(path));
        self.with_new_sandboxes()
    }

    /// As [`allow_read`](Self::allow_read), and commands can change it too.
    #[must_use]
    pub fn allow_write(mut self, path: impl AsRef<Path>) -> Self {
        self.access.writable.push(self.workspace.locate_or_join(path));
        self.with_new_sandboxes()
    }

    /// Lets commands reach a host through the sandbox's HTTP proxy: `example.com` or
    /// `*.example.com` on the ports 80 and 443, or `example.com:8443`. While one is malformed,
    /// every call fails.
    #[must_use]
    pub fn allow_host(mut self, host: impl Into<String>) -> Self {
        self.access.hosts.push(host.into());
        self.with_new_sandboxes()
    }

    /// Sets a variable for commands.
    #[must_use]
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.set(name.into(), value.into());
        self.with_new_sandboxes()
    }

    /// Lets commands see a variable of this process that is hidden by default, such as
    /// `GITHUB_TOKEN`.
    #[must_use]
    pub fn pass_env(mut self, name: impl Into<OsString>) -> Self {
        self.variables.pass(name.into());
        self.with_new_sandboxes()
    }

    /// Hides a variable of this process from commands.
    #[must_use]
    pub fn hide_env(mut self, name: impl Into<OsString>) -> Self {
        self.variables.hide(name.into());
        self.with_new_sandboxes()
    }

    /// What `call` asks for beyond the sandbox, as a sentence to show to the user. `None` if it
    /// asks for nothing, or is a call of another tool.
    pub fn requested_access(call: &ToolUse) -> Option<String> {
        let mut input: Value = call.input().ok().filter(|_| call.name == "Bash")?;
        correct_input(&mut input);
        grant::remove(&mut input);
        let input = Input::new(Some(input).filter(asks_for_access)?, PARAMETERS).ok()?;
        Some(match input.flag("unsandboxed").ok()? {
            true => "It runs outside the sandbox, and can reach whatever you can.".to_owned(),
            false => {
                let hosts = input.optional_text("hosts").ok()??;
                format!("It opens these hosts to the session's commands: {hosts}")
            }
        })
    }

    /// The decision that allows `call` together with its
    /// [`requested_access`](Self::requested_access), which [`Decision::Allow`] does not grant. It
    /// holds once, for this call and in this process. For any other call it is `Allow`.
    pub fn grant(call: &ToolUse) -> Decision {
        let Some(mut input) = Self::requested_access(call).and_then(|_| call.input().ok()) else {
            return Decision::Allow;
        };
        correct_input(&mut input);
        grant::add(&call.id, &mut input);
        Decision::AllowWith(input)
    }

    /// A clone that is set up differently must not use the original's sandboxes.
    fn with_new_sandboxes(self) -> Self {
        Self { sessions: Arc::default(), ..self }
    }

    pub(crate) fn is_confined(&self) -> bool {
        self.sandbox && self.launcher.is_empty()
    }

    /// The call's command, after a change to its folder, which so works under a launcher too.
    fn script(&self, input: &Input) -> Result<String> {
        let command = input.non_empty_text("command")?;
        let Some(folder) = input.optional_text("workdir")? else { return Ok(command.into()) };
        let folder = self.workspace.resolve(folder)?;
        if !self.workspace.dir().is_dir(&folder.0) {
            self.workspace.open_file(&folder)?;
            return Err(format!("{folder} is a file. Give a folder as `workdir`.").into());
        }
        Ok(format!("cd './{}' || exit; {command}", folder.to_string().replace('\'', r"'\''")))
    }

    /// What the program, the rules and the checkpoints open and close.
    fn access(&self) -> Access {
        let mut access = self.access.clone();
        self.workspace.observers.current().iter().for_each(|other| access.append(other.access()));
        access
    }

    /// Tells the observers of a command, until what this returns is dropped. It blocks.
    fn announce(&self, is_job: bool, call: &ToolContext) -> Vec<Box<dyn Send + Sync>> {
        let (writable, observers) = (self.access().writable, self.workspace.observers.current());
        observers.iter().filter_map(|other| other.command_starts(&writable, is_job, call)).collect()
    }

    /// The process that runs the call. It blocks, since a sandbox may have to start.
    fn prepare(
        &self,
        input: &Input,
        session: &Session,
        call: &ToolContext,
    ) -> Result<(Command, Option<Confinement>)> {
        let (script, access) = (self.script(input)?, self.access());
        let mut environment = self.variables.resolve();
        environment
            .0
            .retain(|name, _| access.hidden_variables.iter().all(|hidden| name != &**hidden));
        let (mut command, confinement) = if self.is_confined() && !input.flag("unsandboxed")? {
            let sandbox =
                session.sandbox(|| Sandbox::start(&self.workspace, &access, &environment))?;
            sandbox.open_hosts(input.optional_text("hosts")?.unwrap_or_default())?;
            let (command, confinement) = sandbox.confine(&access, &environment, call)?;
            (command, Some(confinement))
        } else {
            let shell = if self.launcher.is_empty() { environment.shell() } else { "bash".into() };
            let mut words = self.launcher.iter().map(Path::new).chain([shell.as_path()]);
            let mut command = Command::new(words.next().unwrap_or(&shell));
            command.args(words).env_clear().envs(&environment.0);
            (command, None)
        };
        let root = self.workspace.root();
        command.args(["-c", "--", &script]).current_dir(root).env("PWD", root);
        Ok((command, confinement))
    }

    fn start(
        &self,
        (command, confinement): (Command, Option<Confinement>),
        limit: Duration,
        call: ToolContext,
    ) -> Result<Job> {
        let (log, confinement) = (Arc::new(Log::new(&self.workspace)), confinement.map(Arc::new));
        let output = Output::new(self.workspace.budget(), Arc::clone(&log));
        let (watched, max_timeout) = (confinement.clone(), self.max_timeout);
        let report = move |output: Output, ending| {
            let mut text = output.into_text();
            if !text.is_empty() && !text.ends_with('\n') {
                text.push('\n');
            }
            let ending = describe(ending, limit, max_timeout);
            if let Some(confinement) = watched {
                text += &confinement.finish(&text, ending.is_err());
            }
            ending.map(|last| format!("{text}{last}")).map_err(|last| format!("{text}{last}"))
        };
        let running = Running::start(command, output, limit, call, report)?;
        Ok(Job { running, log, confinement })
    }
}

#[async_trait]
impl Tool for Bash {
    fn definition(&self) -> ToolDefinition {
        let mut description = format!(
            "Run a command in a new shell in the workspace. Default timeout {} s.",
            self.default_timeout.as_secs_f64(),
        );
        let mut parameters = PARAMETERS;
        if self.is_confined() {
            description += " Sandboxed: no network, and /tmp and ~ are private.";
        } else {
            parameters = PARAMETERS.split_at(GENERAL_PARAMETERS).0;
        }
        let mut definition = input::definition("Bash", description, parameters);
        definition.timeout = Some(self.max_timeout.saturating_add(TIME_TO_REPORT));
        definition
    }

    fn correct_input(&self, input: &mut Value) {
        correct_input(input);
    }

    async fn describe_call(&self, input: &Value, _: &ToolContext) -> Option<Preview> {
        Some(Preview::new(CallKind::Execute, title(input["command"].as_str()?)))
    }

    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput> {
        let mut input = correct::if_called_directly(self, input, &context);
        let is_granted = grant::redeem(context.tool_use_id(), &mut input);
        let needs_grant = self.is_confined() && asks_for_access(&input);
        if let Some(values) = input.as_object_mut().filter(|_| !needs_grant) {
            // A blank such as "false" must not be taken for a host's name.
            values.shift_remove("hosts");
        }
        let input = Input::new(input, PARAMETERS)?;
        if needs_grant && !is_granted {
            return Err(NOT_GRANTED.into());
        }
        let in_background = input.flag("run_in_background")?;
        let asked = input.number("timeout_secs")?.map(|secs| Duration::from_secs(secs as u64));
        let usual = if in_background { self.max_timeout } else { self.default_timeout };
        let limit = asked.unwrap_or(usual).min(self.max_timeout);

        let session = self.sessions.of(&context);
        let (bash, call) = (self.clone(), context.clone());
        let _announced =
            self.workspace.run(move |_, _| Ok(bash.announce(in_background, &call))).await?;
        if let Some(JobCommand { job: number, kills }) = JobCommand::parse(input.text("command")?) {
            let job = session.job(number)?;
            if kills && !job.running.has_ended() {
                job.running.kill();
                let (Ok(text) | Err(text)) = job.running.ended().await;
                return Ok(text.into());
            }
            return wait(number, &job, limit).await;
        }
        let (bash, shared, call) = (self.clone(), Arc::clone(&session), context.clone());
        let prepared = self.workspace.run(move |_, _| bash.prepare(&input, &shared, &call)).await?;
        if in_background {
            let (number, job) = session.add_job(|| self.start(prepared, limit, context))?;
            return wait(number, &job, JOB_START).await;
        }
        let job = self.start(prepared, limit, context)?;
        let report = job.running.ended().await;
        if job.log.is_kept() {
            session.keep_log(Arc::clone(&job.log));
        }
        Ok(report?.into())
    }
}

fn correct_input(input: &mut Value) {
    correct::parameter_names(input, PARAMETERS);
    correct::timeout(input);
    // A rule such as `Bash(unsandboxed:true)` must meet every spelling that the tool takes.
    if let Some(flag) = input.get_mut("unsandboxed")
        && ["true", "1"].contains(&flag.to_string().to_ascii_lowercase().trim_matches('"'))
    {
        *flag = true.into();
    }
    if let Some(hosts) = input.get_mut("hosts")
        && let Value::Array(list) = hosts
        && let Some(names) = list.iter().map(Value::as_str).collect::<Option<Vec<_>>>()
    {
        *hosts = names.join(", ").into();
    }
}

/// The job's result if it ends within `limit`, and otherwise how to follow it.
async fn wait(number: usize, job: &Job, limit: Duration) -> Result<ToolOutput> {
    let report = tokio::time::timeout(limit, job.running.ended()).await.unwrap_or_else(|_| {
        Ok(format!(
            "[Job {number} is running. The command `wait %{number}` waits for its result, and \
             `kill %{number}` stops it. {}]",
            job.log.keep()
        ))
    });
    Ok(report?.into())
}

/// The last lines of a result.
fn describe(ending: Result<Ending>, limit: Duration, max_timeout: Duration) -> Report {
    let ending = ending.map_err(|error| error.message().to_owned())?;
    let Ending::Exited { status, left_children } = ending else {
        let cure = if limit < max_timeout {
            format!("If it needs longer, set `timeout_secs`, up to {}.", max_timeout.as_secs())
        } else {
            "That is the longest allowed, so split the work.".to_owned()
        };
        return Err(format!("[Timed out and killed after {} s. {cure}]", limit.as_secs_f64()));
    };
    let mut text = if left_children { format!("{LEFT_CHILDREN}\n") } else { String::new() };
    text += &match status.code() {
        Some(code) => format!("[exit code {code}]"),
        None => format!("[killed by signal {}]", status.signal().unwrap_or_default()),
    };
    if status.success() { Ok(text) } else { Err(text) }
}
