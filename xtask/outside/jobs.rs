//! A job service: `PUT /jobs/ID` takes an invoice's text, and `GET /jobs/ID` gives its fields, or
//! 504 if they take over 10 seconds more. Each job is done once, whatever is repeated or killed.
//! Needs the features `axum` and `sqlite` or `postgres`.

use std::{env, time::Duration};

use agentkit::ui::{self, Refusal};
use agentkit::{Agent, Mail, QueryOptions, SessionManager, store};
use axum::extract::{Path, State};
use axum::{Json, Router, routing::put};

#[derive(serde::Deserialize, serde::Serialize, schemars::JsonSchema)]
struct Invoice {
    vendor: String,
    total_cents: u32,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().init();
    let sessions = SessionManager::new(store::open(&env::var("DATABASE_URL")?).await?);
    let agent = Agent::builder().id("invoices").instructions("Read the invoice.");
    let agent = agent.session_manager(sessions).build()?;
    agent.worker().start().await?;

    let routes = Router::new().route("/jobs/{id}", put(submit).get(result));
    Ok(ui::serve(&agent, &env::var("ADDRESS")?, routes.with_state(agent.clone())).await?)
}

async fn submit(agent: State<Agent>, id: Path<String>, text: String) -> Result<(), Refusal> {
    let job = agent.open_session(&id, QueryOptions::new()).await?;
    Ok(job.send(Mail::new("job", text).output::<Invoice>()).await?)
}

async fn result(agent: State<Agent>, id: Path<String>) -> Result<Json<Invoice>, Refusal> {
    let job = agent.resume_session(&id).await?;
    Ok(Json(job.output("job", Duration::from_secs(10)).await?.value))
}
