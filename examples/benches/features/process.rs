//! A process, and what it has used when it ends.

use std::{
    io::{self, BufReader},
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Pid, Signal, kill_process};
use wait4::Wait4;

use crate::memory;

pub struct Usage {
    /// With that of the programs that it ran and waited for.
    pub cpu_ms: f64,
    pub peak_megabytes: f64,
}

pub struct Process {
    /// If the command was given a pipe for it.
    pub input: Option<ChildStdin>,
    pub output: BufReader<ChildStdout>,
    /// The peak is sampled while it runs, since the figure of `wait4` starts from the parent's.
    running: Option<(Child, JoinHandle<f64>)>,
}

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.stdout(Stdio::piped()).spawn()?;
        let id = child.id();
        let peak = thread::spawn(move || {
            let mut peak = 0.0;
            while let Some(so_far) = memory::peak_megabytes(id) {
                peak = so_far;
                thread::sleep(Duration::from_millis(2));
            }
            peak
        });
        let output = BufReader::new(child.stdout.take().context("no output")?);
        Ok(Self { input: child.stdin.take(), output, running: Some((child, peak)) })
    }

    /// Runs a command to its end, and returns what it printed.
    pub fn run(command: &mut Command) -> Result<(String, Usage)> {
        let mut process = Self::start(command)?;
        Ok((io::read_to_string(&mut process.output)?, process.wait()?))
    }

    pub fn terminate(self) -> Result<Usage> {
        if let Some((child, _)) = &self.running {
            kill_process(Pid::from_child(child), Signal::TERM)?;
        }
        self.wait()
    }

    pub fn wait(mut self) -> Result<Usage> {
        let (child, peak) = self.running.take().context("it has ended already")?;
        self.input = None;
        let ended = child.wait4()?;
        ensure!(ended.status.success(), "the program ended with {}", ended.status);
        Ok(Usage {
            cpu_ms: (ended.rusage.utime + ended.rusage.stime).as_secs_f64() * 1e3,
            peak_megabytes: peak.join().map_err(|_| anyhow!("its memory was not read"))?,
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some((child, _)) = &mut self.running {
            drop(child.kill());
        }
    }
}
