//! What surrounds a measured process: a model, a database behind a counting relay, and a folder.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::Result;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::{
    Case,
    model::Model,
    postgres_server::{self, Server},
    process::Usage,
    relay::Relay,
};

pub struct Cost {
    pub usage: Usage,
    pub store_megabytes: f64,
}

pub struct Bench {
    runtime: Runtime,
    database: Server,
}

impl Bench {
    pub fn start() -> Result<Self> {
        Ok(Self { runtime: Runtime::new()?, database: Server::start() })
    }

    pub fn run(&self, case: &Case, size: usize) -> Result<Cost> {
        let relay = self.runtime.block_on(async {
            let client = postgres_server::connect(&self.database.url()).await;
            client.batch_execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public").await?;
            anyhow::Ok(Relay::start(&self.database, Duration::ZERO).await)
        })?;
        let rig = Rig {
            runtime: &self.runtime,
            model: Model::start((case.model)(size)),
            store: &relay.url,
            folder: TempDir::new()?,
        };
        let usage = (case.run)(&rig, size)?;
        rig.model.check()?;
        Ok(Cost { usage, store_megabytes: relay.bytes() as f64 / 1e6 })
    }
}

pub struct Rig<'a> {
    pub runtime: &'a Runtime,
    /// The URL of an empty database.
    pub store: &'a str,
    model: Model,
    folder: TempDir,
}

impl Rig<'_> {
    /// The program with only this rig's model, store and folder.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(&self.folder).env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin");
        command.env("HOME", self.path("home")).env("AGENTKIT_STORE", self.store);
        command.env("AGENTKIT_BASE_URL", self.model.url()).env("AGENTKIT_API_KEY", "test-key");
        command
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes a file in the folder, and returns it open for reading.
    pub fn write(&self, name: &str, content: &str) -> Result<File> {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        fs::write(&path, content)?;
        Ok(File::open(path)?)
    }
}
