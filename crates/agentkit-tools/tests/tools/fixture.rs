use std::{fs, os::unix::fs::symlink, path::PathBuf, process::Command, sync::Arc, time::Duration};

use agentkit_core::{Tool, ToolContext, ToolOutput, Value};
use agentkit_tools::{Bash, Checkpoints, Workspace};
use tempfile::TempDir;

/// A workspace `ws` in a temporary directory, so that a test has an outside too.
pub struct Fixture {
    pub workspace: Workspace,
    _dir: TempDir,
}

impl Fixture {
    pub fn new() -> Self {
        Self::inside(std::env::temp_dir())
    }

    pub fn inside(parent: impl Into<PathBuf>) -> Self {
        let dir = TempDir::new_in(parent.into()).unwrap();
        fs::create_dir(dir.path().join("ws")).unwrap();
        Self { workspace: Workspace::open(dir.path().join("ws")).unwrap(), _dir: dir }
    }

    pub fn limited(bytes: usize) -> Self {
        let Self { workspace, _dir } = Self::new();
        Self { workspace: workspace.max_output_bytes(bytes), _dir }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.workspace.root().join(name)
    }

    pub fn put(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self
    }

    pub fn link(&self, name: &str, target: impl Into<PathBuf>) -> &Self {
        symlink(target.into(), self.path(name)).unwrap();
        self
    }

    pub fn pipe(&self, name: &str) -> &Self {
        assert!(Command::new("mkfifo").arg(self.path(name)).status().unwrap().success());
        self
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.bytes(name)).unwrap()
    }

    pub fn names(&self, dir: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(dir)).unwrap();
        let mut names: Vec<_> =
            entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Bash without its sandbox, which a machine may lack.
    pub fn bash(&self) -> Bash {
        Bash::new(&self.workspace).sandbox(false)
    }

    pub fn checkpoints(&self) -> Checkpoints {
        Checkpoints::in_folder(&self.workspace, "../state")
    }

    pub fn tools(&self) -> Vec<Arc<dyn Tool>> {
        [self.workspace.file_tools(), vec![Arc::new(self.bash())]].concat()
    }

    pub async fn call(&self, name: &str, input: Value) -> Result<String, String> {
        let tools = self.tools();
        call(tools.iter().find(|tool| tool.definition().name == name).unwrap(), input).await
    }

    pub async fn ok(&self, name: &str, input: Value) -> String {
        self.call(name, input).await.unwrap()
    }

    pub async fn err(&self, name: &str, input: Value) -> String {
        self.call(name, input).await.unwrap_err()
    }
}

pub async fn call(tool: &impl Tool, input: Value) -> Result<String, String> {
    let text = |output: ToolOutput| output.content.iter().filter_map(|b| b.as_text()).collect();
    let call =
        tokio::time::timeout(Duration::from_secs(50), tool.call(input, ToolContext::default()));
    call.await.expect("the call hangs").map(text).map_err(|error| error.message().to_owned())
}

pub async fn eventually(what: &str, holds: impl Fn() -> bool) {
    for _ in 0..2000 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("never true: {what}");
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
