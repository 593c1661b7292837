//! Messages that workers answer, through a kill at each write and through a failover.

use std::{
    collections::BTreeSet,
    env, fs,
    io::Write as _,
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process,
    sync::{Arc, atomic::AtomicUsize, atomic::Ordering::SeqCst},
    time::Duration,
};

use agentkit_core::{
    Agent, Decision, Error, ErrorKind, FunctionTool, Mail, QueryOptions, Result, Resume, Session,
    SessionManager, SessionStore, TurnStatus, async_trait, json,
    store::{Claim, Edit, Revision, Search, SessionKey, Snapshot, Write},
    testing::{ScriptedProvider, ScriptedReply},
};
use futures::{StreamExt, future::join_all, stream};
use nix::sys::signal::{Signal, raise};
use serde::{Deserialize, Serialize};
use tokio::{process::Command, task::spawn_blocking, time::sleep, time::timeout};

use super::world::{PATIENCE, until};
use crate::{database::Database, network::synchronous_pair};

const ORDER: &str = "AGENTKIT_TEST_JOB";
const LEASE: Duration = Duration::from_millis(600);
/// Most of a run is spent waiting for a dead process's lease.
const RUNS_AT_ONCE: usize = 4;
/// The writes that the kills must hit, each as a side record's purpose and what it adds.
const WRITES: [&str; 16] = [
    "inbox message",
    "inbox withdrawn",
    "inbox notified",
    "claim",
    "turn_start",
    "events run",
    "pause failed",
    "pause suspended",
    "attempt",
    "tool_start",
    "turn",
    "due time",
    "rewind",
    "closing",
    "inbox deletion",
    "deletion",
];

/// Lines that outlive their process.
#[derive(Clone, Serialize, Deserialize)]
struct Notes(PathBuf);

impl Notes {
    fn add(&self, line: impl AsRef<str>) {
        let mut file = fs::File::options().create(true).append(true).open(&self.0).unwrap();
        file.write_all(format!("{}\n", line.as_ref()).as_bytes()).unwrap();
    }

    /// The rest of each line that begins with `start`.
    fn after(&self, start: &str) -> Vec<String> {
        let text = fs::read_to_string(&self.0).unwrap_or_default();
        text.lines().filter_map(|line| line.strip_prefix(start)).map(Into::into).collect()
    }

    fn distinct_after(&self, start: &str) -> BTreeSet<String> {
        self.after(start).into_iter().collect()
    }
}

/// Notes each change of a store, and can kill its process at one.
struct Killer {
    store: Arc<dyn SessionStore>,
    notes: Notes,
    /// A kind of change, and how many of its moments pass first. Each has one before and one after it.
    kill: Option<(String, usize)>,
    moments: AtomicUsize,
}

impl Killer {
    fn pass(&self, kinds: &[String]) {
        if let Some((kind, moments)) = &self.kill
            && kinds.contains(kind)
            && self.moments.fetch_add(1, SeqCst) == *moments
        {
            raise(Signal::SIGKILL).unwrap();
        }
    }

    async fn around<T>(
        &self,
        key: &SessionKey,
        kinds: Vec<String>,
        change: impl Future<Output = T>,
    ) -> T {
        let purpose = key.agent_id.strip_prefix("agentkit:").and_then(|id| id.split(':').next());
        let prefix = purpose.map(|purpose| format!("{purpose} ")).unwrap_or_default();
        let kinds: Vec<_> = kinds.iter().map(|kind| format!("{prefix}{kind}")).collect();
        kinds.iter().for_each(|kind| self.notes.add(format!("write {kind}")));
        self.pass(&kinds);
        let outcome = change.await;
        self.pass(&kinds);
        outcome
    }
}

fn kinds_in(write: &Write) -> Vec<String> {
    let entries = [&write.log, &write.journal].into_iter().flat_map(|edit| match edit {
        Edit::Keep => &[][..],
        Edit::Append(entries) | Edit::Replace(entries) => entries,
    });
    let kinds = entries.map(|entry| {
        let data: agentkit_core::Value = serde_json::from_slice(entry.data()).unwrap();
        match entry.kind() {
            "pause" => format!("pause {}", data["cause"].as_str().unwrap()),
            "lease" if data["owner"].as_str().unwrap().starts_with("closing") => "closing".into(),
            kind => kind.into(),
        }
    });
    let mut kinds: BTreeSet<_> = kinds.collect();
    kinds.extend(kinds.is_empty().then(|| "due time".into()));
    kinds.into_iter().collect()
}

#[async_trait]
impl SessionStore for Killer {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        self.around(key, kinds_in(&write), self.store.write(key, write)).await
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        self.store.read(key, since).await
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        self.store.delete(key).await
    }

    async fn delete_at(&self, key: &SessionKey, revision: Revision) -> Result<()> {
        self.around(key, vec!["deletion".into()], self.store.delete_at(key, revision)).await
    }

    async fn claim_due(&self, claim: Claim) -> Result<Vec<SessionKey>> {
        let keys = self.store.claim_due(claim).await?;
        if !keys.is_empty() {
            self.around(&SessionKey::new("", ""), vec!["claim".into()], async {}).await;
        }
        Ok(keys)
    }

    async fn find(&self, search: Search) -> Result<Vec<SessionKey>> {
        self.store.find(search).await
    }
}

/// An agent with a running worker. It pays with an idempotent tool, and then says `paid`. The prompt
/// `ask` needs an approval for that, and its first model call is overloaded.
async fn start_worker(id: &str, store: impl SessionStore, notes: &Notes) -> Agent {
    let seen = notes.clone();
    let model = ScriptedProvider::from_fn(move |request| {
        let last = request.messages.last().unwrap();
        if last.text() == "ask" && seen.after("overloaded").is_empty() {
            seen.add("overloaded");
            ScriptedReply::error(Error::new(ErrorKind::Overloaded, "try again"))
        } else if last.tool_results().next().is_some() {
            ScriptedReply::text("paid").delay(Duration::from_millis(20))
        } else {
            ScriptedReply::tool_call("pay", json!({"item": last.text()}))
        }
    });
    let paid = notes.clone();
    let pay =
        FunctionTool::raw("pay", "Pays.", json!({"type": "object"}), move |input, context| {
            paid.add(format!(
                "paid {} {}",
                input["item"].as_str().unwrap(),
                context.idempotency_key()
            ));
            async { Ok("ok") }
        });
    let agent = Agent::builder().id(id).provider(model).tool(pay.idempotent());
    let agent = agent.approver(|call| async move {
        if call.input["item"] == "ask" { Decision::Suspend } else { Decision::Allow }
    });
    let agent = agent.session_manager(SessionManager::new(store).lease(LEASE)).build().unwrap();
    let ended = notes.clone();
    let worker = agent.worker().retries(12, Duration::from_millis(20)).on_end(move |_, turn| {
        if turn.result.is_ok_and(|turn| turn.text == "paid") {
            ended.add(format!("ended {}", turn.keys.join("+")));
        }
        async { Ok(()) }
    });
    worker.start().await.unwrap();
    agent
}

/// The message whose key and text are `key` has one turn, one effect and a call of `on_end`.
async fn check_answered_once(session: &Session, key: &str, notes: &Notes) {
    assert_eq!(session.answer(key, PATIENCE).await.unwrap().text, "paid");
    until(async || notes.after("ended ").iter().any(|ended| ended == key)).await;
    let turns = session.turns().await.unwrap();
    assert_eq!(turns.iter().filter(|turn| turn.input.text() == key).count(), 1, "{key}");
    assert_eq!(notes.distinct_after(&format!("paid {key} ")).len(), 1, "{key}");
    let mut results = turns.iter().flat_map(|turn| &turn.output).flat_map(|it| it.tool_results());
    assert!(results.all(|result| !result.is_error), "{turns:?}");
}

#[derive(Clone, Serialize, Deserialize)]
struct Scene {
    store: String,
    agent: String,
    notes: Notes,
    kill: Option<(String, usize)>,
}

impl Scene {
    fn new(database: &Database, kill: Option<(String, usize)>) -> Self {
        let agent = format!("agent-{}", fastrand::u64(..));
        let notes = Notes(database.folder.path().join(&agent));
        Self { store: database.url.clone(), agent, notes, kill }
    }

    /// A session's life from its first message to its deletion. After a kill it does what is left,
    /// and like a webhook's sender it repeats only the sends that were not acknowledged.
    async fn play(&self) {
        let (store, notes) = (agentkit_store::open(&self.store).await.unwrap(), &self.notes);
        let killer = Killer {
            store: store.clone(),
            notes: notes.clone(),
            kill: self.kill.clone(),
            moments: 0.into(),
        };
        let agent = start_worker(&self.agent, killer, notes).await;
        if notes.after("checked").is_empty() {
            self.converse(&agent.open_session("chat", QueryOptions::new()).await.unwrap()).await;
            notes.add("checked");
        }
        // The last run's events are stored after its commit.
        agent.drain(PATIENCE).await;
        until(async || {
            agent.delete_idle_sessions(Duration::ZERO).await.unwrap();
            store.find(Search::new(&self.agent, 9)).await.unwrap().is_empty()
        })
        .await;
    }

    async fn converse(&self, session: &Session) {
        let send = async |key: &str, delay_ms| {
            if self.notes.after(&format!("sent {key}")).is_empty() {
                let mail = Mail::new(key, key).after(Duration::from_millis(delay_ms));
                session.send(mail).await.unwrap();
                self.notes.add(format!("sent {key}"));
            }
        };
        send("never", 3_600_000).await;
        session.withdraw("never").await.unwrap();
        send("ask", 0).await;
        until(async || {
            let waiting = session.pending().await.unwrap();
            let waiting = waiting.filter(|turn| turn.status == TurnStatus::Suspended);
            if let Some(approval) = waiting.and_then(|turn| turn.approval) {
                let resume = Resume::new().decide(approval.id, Decision::Allow);
                // It may lose to the worker, and is then tried again.
                drop(session.resume_turn(resume).detach().await);
            }
            !session.turns().await.unwrap().is_empty()
        })
        .await;
        send("timer", 100).await;
        for key in ["ask", "timer"] {
            check_answered_once(session, key, &self.notes).await;
        }
        session.rewind(1).await.unwrap();
        // A key stays known, even after its turn is rewound.
        session.send(Mail::new("timer", "timer")).await.unwrap();
        assert!(session.unread().await.unwrap().is_empty());
        let turns = session.turns().await.unwrap();
        assert_eq!(turns.iter().map(|turn| turn.rewound).collect::<Vec<_>>(), [false, true]);
    }

    /// Plays it in a new process, and tells whether SIGKILL ended that.
    async fn is_killed(&self) -> bool {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "sessions::jobs::crash::the_scene_ends_when_nothing_kills_it"]);
        command.env(ORDER, json!(self).to_string()).kill_on_drop(true);
        let output = timeout(2 * PATIENCE, command.output()).await.unwrap().unwrap();
        let is_killed = output.status.signal() == Some(Signal::SIGKILL as i32);
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(is_killed || output.status.success(), "{:?}: {printed}", self.notes.after(""));
        is_killed
    }
}

/// The ordinary suite kills at the first of each of `WRITES`. `cargo xtask crash` takes every write.
mod crash {
    use super::*;

    on_both!(a_message_is_answered_once_after_a_kill_at_a_write);

    /// Also where every process that is to be killed begins.
    #[tokio::test]
    async fn the_scene_ends_when_nothing_kills_it() {
        if let Ok(order) = env::var(ORDER) {
            serde_json::from_str::<Scene>(&order).unwrap().play().await;
            process::exit(0);
        }
        let database = Database::sqlite();
        assert!(!Scene::new(&database, None).is_killed().await);
    }

    async fn a_message_is_answered_once_after_a_kill_at_a_write(database: Database) {
        let mut writes: Vec<String> = WRITES.map(Into::into).into();
        if env::var_os("AGENTKIT_CRASH_SEED").is_some() {
            let rehearsal = Scene::new(&database, None);
            rehearsal.play().await;
            writes = rehearsal.notes.after("write ");
        }
        writes.sort();
        let kills = writes
            .chunk_by(String::eq)
            .flat_map(|same| (0..2 * same.len()).map(|moments| (same[0].clone(), moments)));
        let runs = stream::iter(kills).map(|kill| async {
            let scene = Scene::new(&database, Some(kill.clone()));
            // How often a worker looks at a session depends on timing, so a late moment may not come.
            let is_killed = scene.is_killed().await;
            assert!(!Scene { kill: None, ..scene }.is_killed().await);
            is_killed.then_some(kill)
        });
        let hit: Vec<_> = runs.buffer_unordered(RUNS_AT_ONCE).collect().await;
        println!("{} writes, {} kills", writes.len(), hit.iter().flatten().count());
        for (kind, moments) in WRITES.into_iter().flat_map(|kind| [(kind, 0), (kind, 1)]) {
            assert!(hit.contains(&Some((kind.into(), moments))), "the kills missed a {kind}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a PostgreSQL installation"]
async fn jobs_are_answered_once_through_a_failover_to_a_synchronous_standby() {
    const JOBS: usize = 200;
    let (primary, standby, url) = synchronous_pair().await;
    let folder = tempfile::tempdir().unwrap();
    let notes = Notes(folder.path().join("notes"));
    let mut workers = Vec::new();
    for _ in 0..2 {
        workers
            .push(start_worker("agent", agentkit_store::open(&url).await.unwrap(), &notes).await);
    }
    let failures = &AtomicUsize::new(0);
    let session = async |job: usize| {
        workers[job % 2].open_session(&job.to_string(), QueryOptions::new()).await
    };
    let send = async |job: usize| {
        sleep(Duration::from_millis(5 * job as u64)).await;
        if job == JOBS - 1 {
            until(async || !notes.after("crashed").is_empty()).await;
        }
        until(async || {
            let sent = async {
                session(job).await?.send(Mail::new(job.to_string(), job.to_string())).await
            };
            let Err(error) = sent.await else { return true };
            assert_eq!(error.kind(), ErrorKind::Store, "{error}");
            failures.fetch_add(1, SeqCst);
            false
        })
        .await;
    };
    let fail_over = async {
        until(async || notes.after("ended ").len() >= JOBS / 10).await;
        spawn_blocking(move || primary.crash()).await.unwrap();
        notes.add("crashed");
        until(async || failures.load(SeqCst) > 0).await;
        Database::at(standby.url()).execute("SELECT pg_promote()").await;
    };
    tokio::join!(join_all((0..JOBS).map(send)), fail_over);
    for job in 0..JOBS {
        check_answered_once(&session(job).await.unwrap(), &job.to_string(), &notes).await;
    }
    assert!(workers[0].unfinished_turns(None, 9).await.unwrap().is_empty());
}
