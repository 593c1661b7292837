//! What lasts from one call of a session to the next: its sandbox, jobs and logs.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use agentkit_core::ToolContext;

use super::{
    log::Log,
    process::Running,
    sandbox::{Confinement, Sandbox},
};
use crate::util::{Result, locked};

const MAX_SESSIONS: usize = 64;
const MAX_JOBS: usize = 16;
const MAX_LOGS: usize = 16;

/// The owners, and the session's id. An owner's calls without a session count as one session.
type Key = (Vec<String>, Option<String>);

/// The sessions that have made a call, the latest last.
#[derive(Default)]
pub(super) struct Sessions(Mutex<VecDeque<(Key, Arc<Session>)>>);

impl Sessions {
    pub(super) fn of(&self, call: &ToolContext) -> Arc<Session> {
        let key = (call.owners().to_vec(), call.session_id().map(str::to_owned));
        let mut sessions = locked(&self.0);
        let known = sessions.iter().position(|(other, _)| *other == key);
        let session = known.and_then(|at| sessions.remove(at)).map(|(_, session)| session);
        if sessions.len() >= MAX_SESSIONS {
            let idle = sessions.iter().position(|(_, session)| !session.has_running_job());
            sessions.remove(idle.unwrap_or(0));
        }
        let session = session.unwrap_or_default();
        sessions.push_back((key, Arc::clone(&session)));
        session
    }
}

impl fmt::Debug for Sessions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sessions").finish_non_exhaustive()
    }
}

/// A command, in the background or not. Dropping it kills the command.
pub(super) struct Job {
    pub(super) running: Running,
    pub(super) log: Arc<Log>,
    pub(super) confinement: Option<Arc<Confinement>>,
}

impl Drop for Job {
    fn drop(&mut self) {
        // The process may be about to exit, before the command's own thread can look.
        if let Some(confinement) = self.confinement.as_ref().filter(|_| !self.running.has_ended()) {
            self.running.kill();
            confinement.set_aside_planted_files();
        }
    }
}

#[derive(Default)]
pub(super) struct Session {
    jobs: Mutex<BTreeMap<usize, Arc<Job>>>,
    jobs_started: AtomicUsize,
    logs: Mutex<VecDeque<Arc<Log>>>,
    sandbox: Mutex<Option<Arc<Sandbox>>>,
}

impl Session {
    /// The session's sandbox. If it has none that is alive, `start` makes one.
    pub(super) fn sandbox(&self, start: impl FnOnce() -> Result<Sandbox>) -> Result<Arc<Sandbox>> {
        let mut slot = locked(&self.sandbox);
        let sandbox = match slot.take().filter(|sandbox| sandbox.is_alive()) {
            Some(sandbox) => sandbox,
            None => Arc::new(start()?),
        };
        Ok(Arc::clone(slot.insert(sandbox)))
    }

    /// Starts a background job if there is room for one, and returns it with its number.
    pub(super) fn add_job(&self, start: impl FnOnce() -> Result<Job>) -> Result<(usize, Arc<Job>)> {
        let mut jobs = locked(&self.jobs);
        if jobs.len() >= MAX_JOBS {
            let ended = jobs.iter().find(|(_, job)| job.running.has_ended()).map(|(id, _)| *id);
            let ended = ended.ok_or_else(|| {
                format!("{MAX_JOBS} jobs are running. Stop one first, with the command `kill %N`.")
            })?;
            jobs.remove(&ended);
        }
        let job = Arc::new(start()?);
        let number = self.jobs_started.fetch_add(1, Ordering::Relaxed) + 1;
        jobs.insert(number, Arc::clone(&job));
        Ok((number, job))
    }

    pub(super) fn job(&self, number: usize) -> Result<Arc<Job>> {
        let jobs = locked(&self.jobs);
        let job = jobs.get(&number).cloned().ok_or_else(|| {
            format!(
                "There is no job {number}. This session's jobs are: {:?}. One that was started before \
                 a restart, or by another process, is out of reach, and may have done part of its work.",
                jobs.keys()
            )
        })?;
        Ok(job)
    }

    pub(super) fn keep_log(&self, log: Arc<Log>) {
        let mut logs = locked(&self.logs);
        if logs.len() >= MAX_LOGS {
            logs.pop_front();
        }
        logs.push_back(log);
    }

    fn has_running_job(&self) -> bool {
        locked(&self.jobs).values().any(|job| !job.running.has_ended())
    }
}
