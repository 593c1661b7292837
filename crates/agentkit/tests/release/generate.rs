//! Wrote the fixtures in `0.1.0/`, with the libraries of release 0.1.0 (commit 0ff9e20):
//!
//! ```text
//! cargo run --workspace --all-features --example release-requests
//! ```
//!
//! The replies are kept too, since later requests repeat their ids and signatures. Existing
//! fixtures are never overwritten.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

mod session;

use std::{
    fs::File,
    io::Write,
    sync::{Arc, Mutex},
};

use agentkit::json;
use agentkit_mock::{Mock, Reply};

#[tokio::main]
async fn main() -> std::io::Result<()> {
    for backend in session::BACKENDS {
        let streams = Arc::new(Mutex::new(Vec::new()));
        let recorded = script().map(|reply| {
            let streams = Arc::clone(&streams);
            reply.edit(move |events| {
                streams.lock().unwrap().push(json!(events.concat()).to_string())
            })
        });
        let requests = session::run(backend, &Mock::script(recorded)).await;
        let replies = streams.lock().unwrap().clone();
        for (part, lines) in [("requests", requests), ("replies", replies)] {
            writeln!(File::create_new(session::fixture(backend, part))?, "{}", lines.join("\n"))?;
        }
    }
    Ok(())
}

fn script() -> [Reply; 4] {
    let looking = Reply::new().thinking("Look first.").text("One moment.");
    [
        looking.call_text("weather", r#"{ "city": "Oslo" }"#).call("camera", json!({})),
        Reply::new().thinking("That settles it.").text("It is Oslo."),
        Reply::new().thinking("Ask again.").call("weather", json!({"city": "Bergen"})),
        Reply::new().text(r#"{"city": "Bergen", "temperature": 7, "warning": null}"#),
    ]
}
