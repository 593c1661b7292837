//! A chat backend and its page: `cargo run --example server`. See `docs/server.md`.
//!
//! All state is in the store, so any replica can answer any request.

mod api;
mod connections;
mod failure;
mod guard;
mod notes;
mod sessions;
mod transcript;

use std::{net::Ipv4Addr, num::NonZeroU16, path::PathBuf, sync::Arc, time::Duration};

use agentkit::{Agent, Decision, SessionManager};
use anyhow::Context;
use axum::{Router, extract::DefaultBodyLimit, http::header, middleware, routing::get};
use clap::Parser;
use tokio::{net::TcpListener, sync::watch, time::timeout};

use self::{
    api::Api,
    connections::{Server, Stage},
    sessions::Sessions,
};

const MAX_BODY_BYTES: usize = 1 << 20;
/// How long the exit waits for the store to take back the leases of cancelled turns.
const TIME_FOR_LEASES: Duration = Duration::from_secs(10);

/// Serves a chat page on loopback
#[derive(Parser)]
struct Options {
    /// Where sessions are kept: sqlite:PATH or postgres://... [default: AGENTKIT_STORE, else
    /// sqlite:sessions.db]
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// The port on 127.0.0.1; 0 takes any that is free
    #[arg(long, default_value_t = 3000)]
    port: u16,
    /// The file that the agent's tools read and add to
    #[arg(long, value_name = "FILE", default_value = "notes.txt")]
    notes: PathBuf,
    /// Also answer to this host name, which a proxy in front passes on
    #[arg(long, value_name = "NAME")]
    public_host: Option<String>,
    /// How long a client may take to send a request's head or its body, or leave a reply unread
    #[arg(long, value_name = "SECONDS", default_value = "15")]
    client_timeout: NonZeroU16,
    /// How long running turns may go on after Ctrl-C or SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    grace: u16,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let environment = agentkit_examples::environment()?;
    let url = options.store.as_deref().or(environment.get("AGENTKIT_STORE"));
    let store = agentkit::store::open(url.unwrap_or("sqlite:sessions.db")).await?;
    let agent = Agent::builder()
        .id("server")
        .environment(environment)
        .instructions("You are a helpful assistant who can keep notes. Answer in plain text.")
        .tools(notes::tools(&options.notes))
        // A suspended turn waits in the store, not in this process.
        .approver(
            |call| async move { if call.read_only { Decision::Allow } else { Decision::Suspend } },
        )
        .session_manager(SessionManager::new(store).resumable(true))
        .build()?;

    let sessions = Arc::new(Sessions::new(agent));
    let stage = watch::Sender::new(Stage::Serving);
    let client_timeout = Duration::from_secs(options.client_timeout.get().into());
    let api = Api { sessions: sessions.clone(), stage: stage.subscribe(), client_timeout };

    let file = |media_type, text| get(async move || ([(header::CONTENT_TYPE, media_type)], text));
    let app = Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("page/index.html")))
        .route("/app.js", file("text/javascript; charset=utf-8", include_str!("page/app.js")))
        .route("/log.js", file("text/javascript; charset=utf-8", include_str!("page/log.js")))
        .route("/style.css", file("text/css; charset=utf-8", include_str!("page/style.css")))
        .nest("/api", api::routes(api))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(options.public_host, guard::own_page_only));

    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, options.port)).await.with_context(|| {
            format!("cannot listen on port {}; choose another with --port", options.port)
        })?;
    let stop = connections::stop_signal()?;
    println!("Listening on http://{}", listener.local_addr()?);
    let grace = Duration::from_secs(options.grace.into());
    Server { app, stage, client_timeout, grace }.run(listener, stop).await;
    let closed = timeout(TIME_FOR_LEASES, sessions.close()).await;
    closed.context("the store did not answer, so some sessions stay busy until their leases end")
}
