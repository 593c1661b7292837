//! A running command, whose process group dies with it.

use std::{
    io,
    process::{Command, ExitStatus, Stdio},
    time::Duration,
};

use agentkit_core::ToolContext;
use process_wrap::tokio::{ChildWrapper, CommandWrap, ProcessSession};
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tokio::{io::AsyncReadExt, net::unix::pipe, time};

use super::output::Output;
use crate::Result;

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

pub(super) struct Process {
    group: Group,
    shell: Box<dyn ChildWrapper>,
    pipe: pipe::Receiver,
}

impl Process {
    pub(super) fn start(command: Command) -> Result<Self> {
        Self::spawn(command).map_err(|cause| {
            let cure = match cause.kind() {
                io::ErrorKind::ArgumentListTooLong => " Write it to a file, and run that.",
                _ => "",
            };
            format!("The command could not start: {cause}.{cure}").into()
        })
    }

    fn spawn(mut command: Command) -> io::Result<Self> {
        // One pipe for both streams keeps their lines in the order in which they were written.
        let (reader, writer) = io::pipe()?;
        let pipe = pipe::Receiver::from_owned_fd(reader.into())?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        // A session of its own is a process group, and has no terminal to write to or wait on.
        let shell = CommandWrap::from(tokio::process::Command::from(command))
            .wrap(ProcessSession)
            .spawn()?;
        let id = shell.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        let group = Group(id.ok_or_else(|| io::Error::other("it has no process id"))?);
        Ok(Self { group, shell, pipe })
    }

    /// Collects output until the shell exits or `limit` passes, then kills what is left.
    pub(super) async fn finish(
        self,
        output: &mut Output,
        limit: Duration,
        context: &ToolContext,
    ) -> io::Result<Ending> {
        let Self { group, mut shell, mut pipe } = self;
        let mut buffer = vec![0; CHUNK];
        let ending = {
            let mut ending = std::pin::pin!(wait(&mut *shell, group, limit));
            let mut ticks = time::interval(PROGRESS_INTERVAL);
            ticks.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
            let mut open = true;
            loop {
                tokio::select! {
                    biased;
                    ending = &mut ending => break ending?,
                    _ = ticks.tick() => if let Some(text) = output.take_progress() {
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

async fn wait(shell: &mut dyn ChildWrapper, group: Group, limit: Duration) -> io::Result<Ending> {
    // The wrapper's own `wait` would wait for the whole group.
    let Ok(status) = time::timeout(limit, shell.inner_mut().wait()).await else {
        return Ok(Ending::TimedOut);
    };
    let emptied = async {
        while test_kill_process_group(group.0).is_ok() {
            time::sleep(GRACE / 30).await;
        }
    };
    let left_children = time::timeout(GRACE, emptied).await.is_err();
    Ok(Ending::Exited { status: status?, left_children })
}

struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        // It fails only if the group is already gone.
        let _ = kill_process_group(self.0, Signal::KILL);
    }
}
