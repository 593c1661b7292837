//! Eight real processes race for one shared budget. `--nocapture` shows the figures.

use std::{
    env, fs, io::Write as _, path::Path, path::PathBuf, process::Stdio, sync::Arc, time::Duration,
};

use agentkit_core::{
    Agent, Budget, ErrorKind, QueryOptions, Result, SessionStore, SharedBudget, Usage, async_trait,
    store::{Revision, SessionKey, Snapshot, Write},
    testing::{ScriptedProvider, ScriptedReply},
};
use tokio::{process::Child, process::Command, time::sleep, time::timeout};

use crate::database::Database;

const STORE: &str = "BUDGET_TEST_STORE";
const TALLY: &str = "BUDGET_TEST_TALLY";
const PROCESSES: usize = 8;
const TOKENS_PER_CALL: u64 = 500;
const CAP: u64 = 10_000 * TOKENS_PER_CALL;
const PATIENCE: Duration = Duration::from_secs(300);

const CALL: u8 = b'c';
const WRITE: u8 = b'w';
const LOST_RACE: u8 = b'l';

on_both!(racing_processes_use_the_cap_and_no_more, killed_processes_never_overspend);

/// A file that all processes append a byte to for each event, so that a kill loses no count.
#[derive(Clone)]
struct Tally(Arc<fs::File>);

impl Tally {
    fn open(path: &Path) -> Self {
        Self(Arc::new(fs::File::options().create(true).append(true).open(path).unwrap()))
    }

    fn add(&self, event: u8) {
        (&*self.0).write_all(&[event]).unwrap();
    }
}

struct Counted(Arc<dyn SessionStore>, Tally);

#[async_trait]
impl SessionStore for Counted {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        let outcome = self.0.write(key, write).await;
        self.1.add(if outcome.is_ok() { WRITE } else { LOST_RACE });
        outcome
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        self.0.read(key, since).await
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        self.0.delete(key).await
    }
}

fn budget(store: impl SessionStore) -> SharedBudget {
    Budget::tokens(CAP).shared(store, "race")
}

/// Makes four calls at a time until each is refused. Each reserves about twice what it costs.
async fn spend_all(url: &str, tally: Tally) {
    let budget = budget(Counted(agentkit_store::open(url).await.unwrap(), tally.clone()));
    let model = ScriptedProvider::from_fn(move |_| {
        tally.add(CALL);
        let usage = Usage::new(100, TOKENS_PER_CALL - 100);
        ScriptedReply::text("ok").usage(usage).delay(Duration::from_millis(5))
    });
    let agent = Agent::builder().provider(budget.wrap(model));
    let agent = agent.options(QueryOptions::new().max_tokens(800)).build().unwrap();
    let caller = async |_| loop {
        if let Err(error) = agent.stream("hi").finish().await {
            assert_eq!(error.kind(), ErrorKind::BudgetExceeded, "{error}");
            break;
        }
    };
    futures::future::join_all((0..4).map(caller)).await;
}

struct Race {
    database: Database,
    tally: PathBuf,
}

impl Race {
    async fn new(database: Database) -> Self {
        database.open().await;
        let tally = database.folder.path().join("tally");
        fs::write(&tally, "").unwrap();
        Self { database, tally }
    }

    fn start(&self) -> Child {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "budgets::one_process_uses_the_whole_cap", "--nocapture"]);
        command.env(STORE, &self.database.url).env(TALLY, &self.tally);
        command.stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap()
    }

    fn count(&self, event: u8) -> u64 {
        fs::read(&self.tally).unwrap().into_iter().filter(|byte| *byte == event).count() as u64
    }

    /// Waits for the processes, and returns what the model billed and what the store has charged.
    async fn finish(&self, processes: Vec<Child>, title: &str) -> (u64, u64) {
        for mut process in processes {
            assert!(timeout(PATIENCE, process.wait()).await.unwrap().unwrap().success());
        }
        let charged = CAP - budget(self.database.open().await).remaining().await.unwrap() as u64;
        let [calls, writes, lost] = [CALL, WRITE, LOST_RACE].map(|event| self.count(event));
        let billed = calls * TOKENS_PER_CALL;
        println!(
            "{title}, {}: billed {billed} and charged {charged} of {CAP}; \
             {calls} calls, {writes} writes, {lost} lost races",
            if self.database.is_sqlite() { "SQLite" } else { "PostgreSQL" },
        );
        assert!(billed <= charged && writes * 5 < calls);
        (billed, charged)
    }
}

/// Also where every process begins.
#[tokio::test]
async fn one_process_uses_the_whole_cap() {
    if let (Ok(url), Ok(tally)) = (env::var(STORE), env::var(TALLY)) {
        return spend_all(&url, Tally::open(tally.as_ref())).await;
    }
    let race = Race::new(Database::sqlite()).await;
    let (billed, charged) = race.finish(vec![race.start()], "One process").await;
    assert_eq!((billed, charged), (CAP - 2 * TOKENS_PER_CALL, billed));
}

async fn racing_processes_use_the_cap_and_no_more(database: Database) {
    let race = Race::new(database).await;
    let processes = (0..PROCESSES).map(|_| race.start()).collect();
    let (billed, charged) = race.finish(processes, "No kills").await;
    assert!(billed == charged && billed >= CAP / 10 * 9);
}

async fn killed_processes_never_overspend(database: Database) {
    let race = Race::new(database).await;
    let mut processes: Vec<Child> = (0..PROCESSES).map(|_| race.start()).collect();
    for kill in 0..16 {
        let progress = async {
            while race.count(CALL) < 300 * (kill as u64 + 1) {
                sleep(Duration::from_millis(2)).await;
            }
        };
        timeout(PATIENCE, progress).await.unwrap();
        processes[kill % PROCESSES].kill().await.unwrap();
        processes[kill % PROCESSES] = race.start();
    }
    let (billed, charged) = race.finish(processes, "16 kills").await;
    assert!(billed < charged, "no kill forfeited a block");
}
