//! An agent in a process of its own: this test binary again, taking orders on standard input.

use std::{
    env, fs,
    io::Write,
    path::PathBuf,
    process::{self, Stdio},
    time::Duration,
};

use agentkit_claude::Claude;
use agentkit_core::{
    Agent, Decision, ErrorKind, EventStream, FunctionTool, QueryOptions, Result, Resume, Session,
    SessionManager, Value, json,
};
use nix::{
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        signal::{Signal, kill},
    },
    unistd::{Pid, Uid, setuid},
};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines, stdin},
    process::{Child, ChildStdout, Command},
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};

use super::world::{PATIENCE, World};
use crate::{database::Database, postgres_server::NOBODY};

const SETUP: &str = "AGENTKIT_TEST_WORKER";
/// Sets a worker's reports apart from the test harness's own output.
const MARK: &str = "report: ";

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub store: String,
    pub model: String,
    /// Gets a line for each run of the tool `charge`.
    pub effects: PathBuf,
    pub session: String,
    pub lease: Duration,
    pub resumable: bool,
    pub ask_approval: bool,
    pub drop_root: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Turn(String),
    /// Waits out a dead owner's lease.
    Resume(Option<(String, Decision)>),
    /// Resumes what is pending, then runs turns with this prefix until killed.
    Loop(String),
    Prompts,
    /// Writes this file until its disk has only 150 kB left.
    Fill(PathBuf),
    Remove(PathBuf),
    LimitFileSize(Option<u64>),
}

pub struct Worker {
    child: Child,
    reports: Lines<BufReader<ChildStdout>>,
}

impl Worker {
    pub fn start(setup: &Setup) -> Self {
        Self::through(Command::new(env::current_exe().unwrap()), setup)
    }

    /// `command` ends in the path of this binary.
    pub fn through(mut command: Command, setup: &Setup) -> Self {
        command.args(["--exact", "sessions::worker::a_turn_outlives_its_process", "--nocapture"]);
        command.env(SETUP, serde_json::to_string(setup).unwrap()).kill_on_drop(true);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { reports: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    pub async fn send(&mut self, order: Order) {
        let line = serde_json::to_string(&order).unwrap() + "\n";
        self.child.stdin.as_mut().unwrap().write_all(line.as_bytes()).await.unwrap();
    }

    /// `None` once the process has ended.
    pub async fn report(&mut self) -> Option<Value> {
        loop {
            let line = timeout(PATIENCE, self.reports.next_line()).await.unwrap().unwrap()?;
            if let Some((_, json)) = line.split_once(MARK) {
                return Some(serde_json::from_str(json).unwrap());
            }
        }
    }

    /// The next order's `{"ok":...}`, or its error as `{"kind":...,"message":...}`.
    pub async fn outcome(&mut self) -> Value {
        loop {
            let report = self.report().await.expect("the worker died");
            if report.get("type").is_none() {
                return report;
            }
        }
    }

    pub async fn ask(&mut self, order: Order) -> Value {
        self.send(order).await;
        self.outcome().await
    }

    pub async fn turn(&mut self, prompt: &str) -> Value {
        self.ask(Order::Turn(prompt.into())).await
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().unwrap().cast_signed()), signal).unwrap();
    }
}

/// The outcome of a turn that the model of [`World`] completed.
pub fn done(prompt: &str) -> Value {
    json!({"ok": format!("done {prompt}")})
}

/// Also where every worker begins.
#[tokio::test]
async fn a_turn_outlives_its_process() {
    if let Ok(setup) = env::var(SETUP) {
        serve(serde_json::from_str(&setup).unwrap()).await;
        process::exit(0);
    }
    let world = World::new(Database::sqlite());
    assert_eq!(Worker::start(&world.setup).turn("hello").await, done("hello"));
    assert_eq!(world.prompts().await, ["hello"]);
}

impl Setup {
    pub async fn agent(&self) -> Result<Agent> {
        let store = agentkit_store::open(&self.store).await?;
        let sessions = SessionManager::new(store).resumable(self.resumable).lease(self.lease);
        // This model's thinking is signed over all that came before it, so the server notices a
        // history that came back from the store changed.
        let model =
            Claude::builder().base_url(&self.model).api_key("key").model("claude-sonnet-5-6");
        let schema = json!({"type": "object", "properties": {"item": {"type": "string"}}});
        let look = FunctionTool::raw("look", "Looks.", schema.clone(), |_, _| async { Ok("seen") });
        let effects = self.effects.clone();
        let charge = FunctionTool::raw("charge", "Charges.", schema, move |input, _| {
            let (effects, item) = (effects.clone(), input["item"].as_str().unwrap().to_owned());
            async move {
                sleep(Duration::from_millis(1)).await;
                let mut file = fs::File::options().create(true).append(true).open(effects)?;
                file.write_all(format!("{item}\n").as_bytes())?;
                report(json!({"type": "side_effect"}));
                sleep(Duration::from_millis(5)).await;
                Ok(format!("charged {item}"))
            }
        });
        let mut agent = Agent::builder().id("agent").provider(model.build()?);
        if self.ask_approval {
            agent = agent.approver(|call| async move {
                if call.read_only { Decision::Allow } else { Decision::Suspend }
            });
        }
        agent.tools([look.read_only(), charge]).session_manager(sessions).build()
    }

    pub async fn session(&self) -> Result<Session> {
        self.agent().await?.open_session(&self.session, QueryOptions::new()).await
    }
}

fn report(value: impl Serialize) {
    println!("{MARK}{}", serde_json::to_string(&value).unwrap());
}

async fn serve(setup: Setup) {
    if setup.drop_root && Uid::effective().is_root() {
        setuid(Uid::from_raw(NOBODY)).unwrap();
    }
    // Handled, it no longer kills a process that meets its limit on file size.
    let _handler = signal(SignalKind::from_raw(Signal::SIGXFSZ as i32)).unwrap();
    report(json!({"type": "started"}));
    let session = setup.session().await;
    // A blocking read would stop the tasks that give a lease back between two orders.
    let mut orders = BufReader::new(stdin()).lines();
    while let Some(line) = orders.next_line().await.unwrap() {
        let order = serde_json::from_str(&line).unwrap();
        match async { obey(order, &session.clone()?).await }.await {
            Ok(value) => report(json!({"ok": value})),
            Err(error) => report(error),
        }
    }
}

async fn obey(order: Order, session: &Session) -> Result<Value> {
    let resume = Resume::new().wait_for_lease(PATIENCE);
    match order {
        Order::Turn(prompt) => return follow(session.stream(prompt)).await,
        Order::Resume(None) => return follow(session.resume_turn(resume)).await,
        Order::Resume(Some((id, decision))) => {
            return follow(session.resume_turn(resume.decide(id, decision))).await;
        }
        Order::Loop(prefix) => {
            if session.pending().await?.is_some() {
                follow(session.resume_turn(resume)).await?;
            }
            for number in 0_u32.. {
                while let Err(error) = follow(session.stream(format!("{prefix}-{number}"))).await {
                    if error.kind() != ErrorKind::TurnInProgress {
                        return Err(error);
                    }
                    sleep(error.retry_after().unwrap_or_default()).await;
                }
            }
        }
        Order::Prompts => {
            return Ok(session.turns().await?.iter().map(|turn| turn.input.text()).collect());
        }
        Order::Fill(path) => {
            let mut file = fs::File::create(path).unwrap();
            assert!((0..100_000).any(|_| file.write_all(&[1; 1024]).is_err()));
            file.set_len(file.metadata().unwrap().len() - 150_000).unwrap();
        }
        Order::Remove(path) => fs::remove_file(path).unwrap(),
        Order::LimitFileSize(bytes) => {
            let (_, most) = getrlimit(Resource::RLIMIT_FSIZE).unwrap();
            setrlimit(Resource::RLIMIT_FSIZE, bytes.unwrap_or(most), most).unwrap();
        }
    }
    Ok(Value::Null)
}

/// Reports each event. Gives the last text, or the question of a suspended turn.
async fn follow(mut turn: EventStream) -> Result<Value> {
    while let Some(event) = turn.next().await {
        report(event?);
    }
    let summary = turn.finish().await?;
    Ok(summary.approval.map_or(json!(summary.text), |approval| json!(approval)))
}
