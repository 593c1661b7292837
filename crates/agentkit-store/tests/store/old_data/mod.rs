//! What earlier releases stored. Each session opens whole, and goes on with no side effect repeated.
//!
//! Where a fixture must be in the past or the future whatever the clock says, as a dead lease and a
//! live batch must, it was written under a false date.

use std::{
    fs,
    path::Path,
    sync::{Arc, Mutex},
};

use agentkit_claude::Claude;
use agentkit_core::{FunctionTool, History, SessionStore, http::HttpOptions, json};
use agentkit_mock::{Mock, Reply, Usage};

use crate::{database::Database, postgres_server::Schema};

/// Makes a test on each form from each `async fn(Form)`.
macro_rules! in_each_form {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use crate::old_data::Form;

            #[tokio::test]
            async fn sqlite() {
                super::$name(Form::Sqlite).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn postgres() {
                super::$name(Form::Postgres).await;
            }

            #[tokio::test]
            async fn export() {
                super::$name(Form::Export).await;
            }
        }
    )+};
}

mod batched;
mod desk;
mod every_entry;
mod guards;
mod inbox;
mod interrupted;
mod marks;
mod owner;
mod shop;
mod side_records;
mod suspended;
mod views;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Sqlite,
    Postgres,
    Export,
}

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)).unwrap()
}

fn fixture_text(name: &str) -> String {
    String::from_utf8(fixture(name)).unwrap().trim_end().to_owned()
}

/// A database with the fixture `STEM.db` or `STEM.sql`, or an empty one to import exports into.
/// Dropping it removes its file.
pub async fn unopened(form: Form, stem: &str) -> Database {
    let mut database = Database::sqlite();
    match form {
        Form::Sqlite => fs::write(database.file(), fixture(&format!("{stem}.db"))).unwrap(),
        Form::Postgres => {
            let Schema { name, url } = Schema::create().await;
            database = Database::at(url);
            let dump = fixture_text(&format!("{stem}.sql")).replace("agentkit_fixture", &name);
            database.execute(&format!("DROP SCHEMA {name}; {dump}")).await;
        }
        Form::Export => {}
    }
    database
}

async fn restore(form: Form, stem: &str) -> (Database, Arc<dyn SessionStore>) {
    let database = unopened(form, stem).await;
    let store = database.open().await;
    (database, store)
}

/// A server that answers "Done.", at 100 tokens in and 10 out.
fn model_server() -> Mock {
    let usage = Usage { input: 100, output: 10, ..Usage::default() };
    Mock::answer(move |_| Reply::new().usage(usage).text("Done."))
}

/// Claude's thinking is signed over all that came before it, so the server notices a history that
/// came back from the store changed. Thinking returns only to the address that issued it, and the
/// server's port changes from run to run, so it serves as the proxy for an address that does not.
fn claude(server: &Mock) -> Claude {
    let http = HttpOptions::new().proxy(server.url()).max_retries(0);
    let claude = Claude::builder().base_url("http://127.0.0.1:1").api_key("key").http(http);
    claude.model("claude-sonnet-5-6").build().unwrap()
}

/// The items for which the tool `charge` has run.
#[derive(Clone, Default)]
struct Charges(Arc<Mutex<Vec<String>>>);

impl Charges {
    fn tool(&self) -> FunctionTool {
        let charges = self.clone();
        let schema = json!({"type": "object", "properties": {"item": {"type": "string"}}});
        FunctionTool::raw("charge", "Charges.", schema, move |input, _| {
            let item = input["item"].as_str().unwrap().to_owned();
            charges.0.lock().unwrap().push(item.clone());
            async move { Ok(format!("charged {item}")) }
        })
    }

    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

fn texts(history: &History) -> Vec<String> {
    history.iter().map(|message| message.text()).filter(|text| !text.is_empty()).collect()
}
