//! Just enough WebDriver to use a page in headless Chromium.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use eventsource_reqwest::{Client, Method};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
    time::timeout,
};

use crate::replica::{PATIENCE, until};

/// Without most of these, Chromium calls its maker's servers.
const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --no-proxy-server \
    --disable-background-networking --disable-component-update --disable-sync \
    --disable-dev-shm-usage --window-size=1100,980";

pub struct Browser {
    client: Client,
    url: String,
    driver: Child,
    _output: Lines<BufReader<ChildStdout>>,
    _profile: TempDir,
}

fn chromium() -> PathBuf {
    let folders: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    let on_path = ["chromium", "chromium-browser", "google-chrome"]
        .iter()
        .flat_map(|name| folders.iter().map(move |folder| folder.join(name)))
        .find(|path| path.is_file());
    let chosen = env::var_os("AGENTKIT_TEST_CHROMIUM").map(PathBuf::from);
    chosen.or(on_path).expect("install Chromium, or set AGENTKIT_TEST_CHROMIUM to its path")
}

impl Browser {
    pub async fn start() -> Self {
        let profile = TempDir::new().unwrap();
        let mut command = Command::new("chromedriver");
        command
            .arg("--port=0")
            .env("TMPDIR", profile.path())
            .process_group(0)
            .stdout(Stdio::piped());
        let mut driver = command.spawn().expect("chromedriver must be on PATH");
        let mut output = BufReader::new(driver.stdout.take().unwrap()).lines();
        let port = loop {
            let line = timeout(PATIENCE, output.next_line()).await.unwrap().unwrap().unwrap();
            if let Some((_, port)) = line.split_once("started successfully on port ") {
                break port.trim_end_matches('.').to_owned();
            }
        };

        let mut flags: Vec<_> = FLAGS.split(' ').collect();
        flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        // As root Chromium does not start with its sandbox.
        flags.extend((fs::metadata(&profile).unwrap().uid() == 0).then_some("--no-sandbox"));
        let client = Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        let url = format!("http://127.0.0.1:{port}/session");
        let mut browser = Self { client, url, driver, _output: output, _profile: profile };
        let wanted = json!({
            "goog:chromeOptions": {"binary": chromium(), "args": flags},
            "goog:loggingPrefs": {"browser": "SEVERE"},
        });
        let session = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}})).await;
        browser.url = format!("{}/{}", browser.url, session["sessionId"].as_str().unwrap());
        browser
    }

    pub async fn command(&self, method: Method, path: &str, body: Value) -> Value {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let response = self.client.request(method, format!("{}{path}", self.url)).body(body);
        let response = response.send().await.unwrap();
        let (status, text) = (response.status(), response.text().await.unwrap());
        assert!(status.is_success(), "{path}: {text}");
        serde_json::from_str::<Value>(&text).unwrap()["value"].take()
    }

    pub async fn post(&self, path: &str, body: Value) -> Value {
        self.command(Method::POST, path, body).await
    }

    pub async fn visit(&self, url: &str) {
        self.post("/url", json!({"url": url})).await;
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
            .await
    }

    /// The text of each element that matches a CSS selector.
    pub async fn texts(&self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        serde_json::from_value(self.evaluate(&format!("{all}.map(e => e.textContent)")).await)
            .unwrap()
    }

    pub async fn wait_for(&self, selector: &str) {
        until(selector, async || !self.texts(selector).await.is_empty()).await;
    }

    /// Clicks the button or link with this label, once there is one that is enabled.
    pub async fn click(&self, label: &str) {
        let button = self.control(label).await;
        self.post(&format!("{button}/click"), json!({})).await;
    }

    pub async fn control(&self, label: &str) -> String {
        self.element(&format!(
            "//*[self::button or self::a][.='{label}'][not(@disabled or @hidden)]"
        ))
        .await
    }

    /// Sends a command of the DevTools protocol.
    pub async fn devtools(&self, command: &str, parameters: Value) {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": parameters})).await;
    }

    /// Types into the element that has the focus.
    pub async fn type_text(&self, text: &str) {
        self.devtools("Input.insertText", json!({"text": text})).await;
    }

    /// Types into the page's text area, and presses Enter.
    pub async fn enter(&self, text: &str) {
        let area = self.element("//textarea").await;
        self.post(&format!("{area}/value"), json!({"text": format!("{text}\u{E007}")})).await;
    }

    async fn element(&self, xpath: &str) -> String {
        let query = || json!({"using": "xpath", "value": xpath});
        until(xpath, async || self.post("/elements", query()).await != json!([])).await;
        let found = self.post("/element", query()).await;
        format!(
            "/element/{}",
            found.as_object().unwrap().values().next().unwrap().as_str().unwrap()
        )
    }

    /// Saves `screenshots/NAME.png` in cargo's folder for the files of tests.
    pub async fn screenshot(&self, name: &str) {
        let image = self.command(Method::GET, "/screenshot", Value::Null).await;
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("screenshots");
        fs::create_dir_all(&folder).unwrap();
        let path = folder.join(format!("{name}.png"));
        fs::write(&path, STANDARD.decode(image.as_str().unwrap()).unwrap()).unwrap();
        println!("{}", path.display());
    }

    /// What the page has thrown, or failed to load, since the last call.
    pub async fn errors(&self) -> Value {
        self.post("/se/log", json!({"type": "browser"})).await
    }
}

impl Drop for Browser {
    /// Ends the driver's process group, which Chromium is in, also after a failed test.
    fn drop(&mut self) {
        if let Some(id) = self.driver.id() {
            let mut kill = std::process::Command::new("sh");
            let _ = kill.args(["-c", &format!("kill -KILL -{id}")]).status();
        }
    }
}
