//! A chat backend and its page: `cargo run --example server`. See `README.md` beside this file.
//!
//! All state is in the store, so any replica can answer any request, and its worker can finish any turn.

mod agent;
mod api;
mod connections;
mod detached;
mod failure;
mod front_ends;
mod guard;
mod inbox;
mod markdown;
mod notes;
mod page;
mod request;
mod transcript;

use std::{net::Ipv4Addr, num::NonZeroU16, path::PathBuf, sync::Arc, time::Duration};

use agentkit::{Budget, SessionManager};
use anyhow::Context;
use axum::{extract::DefaultBodyLimit, middleware};
use clap::Parser;
use tokio::{net::TcpListener, sync::watch, time::timeout};

use self::{
    api::Api,
    connections::{Server, Stage, reached},
};

const MAX_BODY_BYTES: usize = 1 << 20;
/// How long a replica that has died keeps its turns. A live one renews each lease three times as often.
const LEASE: Duration = Duration::from_secs(10);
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
    /// One cap on input plus output tokens, for all replicas on the store
    #[arg(long, value_name = "N")]
    cap_tokens: Option<u64>,
    /// Send back any reply whose text has this phrase
    #[arg(long, value_name = "PHRASE")]
    forbid: Option<String>,
    /// Saving a note waits for staff, and not for the chat's user
    #[arg(long)]
    staff_approve: bool,
    /// This replica's page and session routes are for staff, who may decide any approval
    #[arg(long, requires = "staff_approve")]
    for_staff: bool,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let environment = agentkit_examples::environment()?;
    let url = options.store.as_deref().or(environment.get("AGENTKIT_STORE"));
    let store = agentkit::store::open(url.unwrap_or("sqlite:sessions.db")).await?;
    let budget = options.cap_tokens.map(|cap| Budget::tokens(cap).shared(store.clone(), "server"));
    // The worker tries a failed turn again, and meanwhile the page says why it waits.
    let http = agentkit::http::HttpOptions::new().max_retries(2);
    let mut provider = agentkit::load_provider(&environment.with_http(http))?;
    if let Some(budget) = &budget {
        provider = Arc::new(budget.wrap(provider));
    }
    let manager = SessionManager::new(store).resumable(true).lease(LEASE);
    let agent = agent::build(provider, &options, manager)?;

    let leases = watch::Sender::new(());
    let stage = watch::Sender::new(Stage::Serving);
    let client_timeout = Duration::from_secs(options.client_timeout.get().into());
    let api = Api {
        agent: agent.clone(),
        is_for_staff: options.for_staff,
        stage: stage.subscribe(),
        client_timeout,
        leases: leases.clone(),
    };

    let routes = api::routes()
        .merge(inbox::routes())
        .merge(front_ends::routes())
        .nest("/page", page::routes());
    let app = page::files()
        .nest("/api", routes.with_state(api))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(options.public_host, guard::own_page_only));

    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, options.port)).await.with_context(|| {
            format!("cannot listen on port {}; choose another with --port", options.port)
        })?;
    let stop = connections::stop_signal()?;
    agent.worker().start().await?;
    println!("Listening on http://{}", listener.local_addr()?);
    let grace = Duration::from_secs(options.grace.into());
    let draining = reached(Stage::Draining, stage.subscribe());
    tokio::join!(Server { app, stage, client_timeout, grace }.run(listener, stop), async {
        draining.await;
        agent.drain(grace).await;
    });
    let closed = timeout(TIME_FOR_LEASES, leases.closed()).await;
    closed
        .context("the store did not answer, so some sessions stay busy until their leases end")?;
    if let Some(budget) = budget {
        budget.release().await.context("this replica's unspent part of the cap is forfeited")?;
    }
    Ok(())
}
