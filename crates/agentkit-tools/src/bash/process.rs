//! A running command, whose process group dies with it.

use std::{
    io,
    process::{Command, ExitStatus, Stdio},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use agentkit_core::{ToolContext, ToolError};
use process_wrap::tokio::{ChildWrapper, CommandWrap, ProcessSession};
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tokio::{io::AsyncReadExt, net::unix::pipe, runtime, sync::watch, time};

use super::output::Output;
use crate::util::{Result, locked};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// How long children get after the shell exits, to flush their output or to leave the group.
const GRACE: Duration = Duration::from_millis(300);
const CHUNK: usize = 64 * 1024;
/// The most that a pipe holds. Whatever comes after that was written after the command ended.
const MAX_PIPE_BYTES: usize = 1 << 20;

pub(super) enum Ending {
    Exited { status: ExitStatus, left_children: bool },
    TimedOut,
}

/// What the model is told of a command that has ended.
pub(super) type Report = Result<String, String>;

/// A command that has been started. Dropping it kills the command.
pub(super) struct Running {
    group: Group,
    report: watch::Receiver<Option<Report>>,
}

impl Running {
    /// Runs `command` until it exits or `limit` passes. `report` is called however it ends.
    ///
    /// A thread with a runtime of its own watches the command. So its output is read and its
    /// deadline holds even while nobody waits for it, or the caller's runtime is blocked.
    pub(super) fn start(
        command: Command,
        mut output: Output,
        limit: Duration,
        context: ToolContext,
        report: impl FnOnce(Output, Result<Ending>) -> Report + Send + 'static,
    ) -> Result<Self> {
        let (sender, receiver) = watch::channel(None);
        let running = Self { group: Group::default(), report: receiver };
        let group = running.group.clone();
        let watch = move || {
            let watched = async {
                let process = Process::spawn(command, group).map_err(not_started)?;
                Ok(process.finish(&mut output, limit, &context).await?)
            };
            let runtime = runtime::Builder::new_current_thread().enable_all().build();
            let ending = runtime.map_err(not_started).and_then(|runtime| runtime.block_on(watched));
            sender.send_replace(Some(report(output, ending)));
        };
        thread::Builder::new().name("agentkit-bash".into()).spawn(watch).map_err(not_started)?;
        Ok(running)
    }

    pub(super) async fn ended(&self) -> Report {
        let mut receiver = self.report.clone();
        let report = receiver.wait_for(Option::is_some).await.ok().and_then(|done| done.clone());
        report.unwrap_or_else(|| Err("The command's result was lost.".into()))
    }

    pub(super) fn has_ended(&self) -> bool {
        self.report.borrow().is_some()
    }

    pub(super) fn kill(&self) {
        drop(self.group.clone());
    }
}

fn not_started(cause: io::Error) -> ToolError {
    let cure = match cause.kind() {
        io::ErrorKind::ArgumentListTooLong => " Write it to a file, and run that.",
        _ => "",
    };
    format!("The command could not start: {cause}.{cure}").into()
}

struct Process {
    group: Group,
    started: Instant,
    shell: Box<dyn ChildWrapper>,
    pipe: pipe::Receiver,
}

impl Process {
    fn spawn(mut command: Command, group: Group) -> io::Result<Self> {
        // One pipe for both streams keeps their lines in the order in which they were written.
        let (reader, writer) = io::pipe()?;
        let pipe = pipe::Receiver::from_owned_fd(reader.into())?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        // The lock is held until the id is stored, so a call that is dropped meanwhile kills it.
        let mut state = locked(&group.0);
        if matches!(*state, GroupState::Killed) {
            return Err(io::Error::other("the call was cancelled"));
        }
        // A session of its own is a process group, and has no terminal to write to or wait on.
        let shell = CommandWrap::from(tokio::process::Command::from(command))
            .wrap(ProcessSession)
            .spawn()?;
        let id = shell.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        *state = GroupState::Running(id.ok_or_else(|| io::Error::other("it has no process id"))?);
        drop(state);
        Ok(Self { group, started: Instant::now(), shell, pipe })
    }

    /// Collects output until the shell exits or `limit` passes, then kills what is left.
    async fn finish(
        self,
        output: &mut Output,
        limit: Duration,
        context: &ToolContext,
    ) -> io::Result<Ending> {
        let Self { group, started, mut shell, mut pipe } = self;
        let mut buffer = vec![0; CHUNK];
        let ending = {
            let mut ending = std::pin::pin!(wait(&mut *shell, group, started, limit));
            let mut ticks = time::interval(PROGRESS_INTERVAL);
            ticks.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
            let mut open = true;
            loop {
                tokio::select! {
                    biased;
                    ending = &mut ending => break ending?,
                    _ = ticks.tick() => if let Some(text) = output.progress.take_note() {
                        context.progress(text);
                    },
                    read = pipe.read(&mut buffer), if open => {
                        let length = read?;
                        open = length > 0;
                        output.push(buffer.get(..length).unwrap_or_default());
                    }
                }
            }
        };
        // A process outside the group may hold the pipe for ever, so take only what is there.
        let mut drained = 0;
        while drained < MAX_PIPE_BYTES
            && let Ok(length @ 1..) = rustix::io::read(&pipe, &mut buffer[..])
        {
            output.push(buffer.get(..length).unwrap_or_default());
            drained += length;
        }
        Ok(ending)
    }
}

async fn wait(
    shell: &mut dyn ChildWrapper,
    group: Group,
    started: Instant,
    limit: Duration,
) -> io::Result<Ending> {
    // The wrapper's own `wait` would wait for the whole group.
    let shell = shell.inner_mut();
    let exited = time::timeout(limit, shell.wait()).await;
    // If this whole process was suspended, the command may have ended after its deadline.
    let Some(status) = exited.ok().filter(|_| started.elapsed() <= limit) else {
        drop(group);
        // Reaping the shell here leaves no zombie behind when the runtime ends.
        let _ = time::timeout(GRACE, shell.wait()).await;
        return Ok(Ending::TimedOut);
    };
    let emptied = async {
        while group.has_processes() {
            time::sleep(GRACE / 30).await;
        }
    };
    let left_children = time::timeout(GRACE, emptied).await.is_err();
    Ok(Ending::Exited { status: status?, left_children })
}

/// The command's process group. The first clone to be dropped kills it. No other does, since the
/// system may have reused the id by then.
#[derive(Clone, Default)]
struct Group(Arc<Mutex<GroupState>>);

#[derive(Default)]
enum GroupState {
    #[default]
    NotStarted,
    Running(Pid),
    Killed,
}

impl Group {
    fn has_processes(&self) -> bool {
        matches!(*locked(&self.0), GroupState::Running(id) if test_kill_process_group(id).is_ok())
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let GroupState::Running(id) =
            std::mem::replace(&mut *locked(&self.0), GroupState::Killed)
        {
            // It fails only if the group is already gone.
            let _ = kill_process_group(id, Signal::KILL);
        }
    }
}
