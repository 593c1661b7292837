//! The example as a running process.

use std::{fs, process::Stdio, time::Duration};

use agentkit_mock::Mock;
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    time::{sleep, timeout},
};

/// Only a test that has hung waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct Replica {
    /// `http://127.0.0.1:PORT`
    pub url: String,
    pub process: Child,
    /// Its working directory, where the default store and the notes go.
    pub folder: TempDir,
}

impl Replica {
    pub async fn start(model: &Mock, arguments: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        let mut command = Command::new(crate::program::example("server"));
        command.args((!arguments.contains(&"--port")).then_some("--port=0"));
        command.args(arguments).current_dir(&folder).env_clear();
        command.env("AGENTKIT_BASE_URL", model.url()).env("AGENTKIT_MODEL", "test-model");
        command.env("AGENTKIT_API_KEY", "test-key");
        command.stderr(fs::File::create(folder.path().join("log.txt")).unwrap());
        let mut process = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.as_mut().unwrap()).lines();
        let line = timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap().unwrap();
        Self { url: line.strip_prefix("Listening on ").unwrap().into(), process, folder }
    }

    /// Another replica on the same store, whose clients are staff.
    pub async fn for_staff(&self, model: &Mock) -> Self {
        Self::start(model, &["--store", &self.store(), "--staff-approve", "--for-staff"]).await
    }

    /// The URL of its default store.
    pub fn store(&self) -> String {
        format!("sqlite:{}/sessions.db", self.folder.path().display())
    }

    /// Starts another replica on the default store and the port of this one, which has ended.
    pub async fn restart(&self, model: &Mock) -> Self {
        let port = self.url.rsplit(':').next().unwrap();
        Self::start(model, &["--store", &self.store(), "--port", port]).await
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log.txt")).unwrap()
    }

    pub fn notes(&self) -> String {
        fs::read_to_string(self.folder.path().join("notes.txt")).unwrap_or_default()
    }
}

pub async fn until(what: &str, condition: impl AsyncFn() -> bool) {
    let wait = async {
        while !condition().await {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(PATIENCE, wait).await.unwrap_or_else(|_| panic!("never saw {what}"));
}
