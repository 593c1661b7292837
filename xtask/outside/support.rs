//! A `useChat` backend for the support staff of several shops. Each shop is a tenant, with its own
//! chats and a monthly cap. All state is in the database, so any replica can take any request.
//!
//! It reads `DATABASE_URL`, `ADDRESS` (such as `127.0.0.1:3000`) and `TENANTS`, a JSON object from
//! bearer tokens to tenants. Needs the features `ai-sdk` and `postgres`, `anyhow`, `axum`,
//! `schemars`, `serde`, `serde_json`, and Tokio with `signal`.

use std::{collections::HashMap, env, sync::Arc, time::Duration};

use agentkit::ui::{self, ai_sdk};
use agentkit::{Agent, Budget, Claude, Decision, FunctionTool, Period, Price, QueryOptions};
use agentkit::{Session, SessionManager, json, store};
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router, body::Body};
use tokio::signal::unix::{SignalKind, signal};

#[derive(Clone)]
struct Tenant {
    name: String,
    /// Sees only this tenant's chats.
    agent: Agent,
}

impl Tenant {
    async fn open(&self, chat: &str) -> agentkit::Result<Session> {
        self.agent.open_session(chat, QueryOptions::new().tag("tenant", &self.name)).await
    }
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Refund {
    order: u32,
    #[schemars(range(min = 1, max = 50_000))]
    cents: u32,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let store = store::open(&env::var("DATABASE_URL")?).await?;
    let sessions = SessionManager::new(store.clone()).resumable(true);
    let prices = [("claude-sonnet-5-6", Price::per_million(3.0, 15.0).cache_read(0.3))];
    let budget =
        Budget::money(20.0, prices)?.shared(store, "support").per(Period::Month).per_tag("tenant");

    let refund =
        FunctionTool::typed("refund", "Refunds an order.", |refund: Refund, context| async move {
            let tenant = &context.get::<Tenant>().ok_or("No one is signed in.")?.name;
            // Call your payment system here.
            println!("{tenant} refunds {} cents of order {}", refund.cents, refund.order);
            Ok("Refunded.")
        });
    let no_input = json!({"type": "object"});
    let agent = Agent::builder()
        .id("support")
        .instructions("You help a shop's support staff with orders and refunds.")
        .provider(budget.wrap(Claude::from_env()?))
        .options(QueryOptions::new().max_tokens(2000))
        .session_manager(sessions.clone())
        .tool(FunctionTool::client("open_order", "The order that is open on the page.", no_input))
        .tool(refund)
        .approver(|call| async move {
            if call.tool_use.name == "refund" { Decision::Suspend } else { Decision::Allow }
        })
        .build()?;

    let mut tenants = HashMap::new();
    for (token, name) in serde_json::from_str::<HashMap<String, String>>(&env::var("TENANTS")?)? {
        tenants.insert(token, Tenant { agent: agent.for_owner(&name)?, name });
    }
    let routes = Router::new()
        .route("/api/chat", post(chat))
        .route("/api/chat/{id}", get(history))
        .route("/api/chat/{id}/stream", get(reattach))
        .route("/api/chat/{id}/stop", post(stop))
        .layer(from_fn_with_state(Arc::new(tenants), sign_in));
    let listener = tokio::net::TcpListener::bind(env::var("ADDRESS")?).await?;
    let mut terminate = signal(SignalKind::terminate())?;
    println!("listening on {}", listener.local_addr()?);
    tokio::select! {
        served = axum::serve(listener, routes) => served?,
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    sessions.drain(Duration::from_secs(10)).await;
    Ok(budget.release().await?)
}

async fn sign_in(
    State(tenants): State<Arc<HashMap<String, Tenant>>>,
    mut request: Request,
    next: Next,
) -> Result<Response, StatusCode> {
    let header = request.headers().get("authorization").and_then(|value| value.to_str().ok());
    let token = header.and_then(|value| value.strip_prefix("Bearer "));
    let tenant = token.and_then(|token| tenants.get(token)).ok_or(StatusCode::UNAUTHORIZED)?;
    request.extensions_mut().insert(tenant.clone());
    Ok(next.run(request).await)
}

async fn chat(
    Extension(tenant): Extension<Tenant>,
    Json(request): Json<ai_sdk::Request>,
) -> Answer {
    let session = tenant.open(request.id()).await?;
    let events = request.context(tenant).respond(&session).await?;
    Ok((ai_sdk::HEADERS, Body::from_stream(events)).into_response())
}

async fn history(Extension(tenant): Extension<Tenant>, Path(id): Path<String>) -> Answer {
    Ok(Json(ai_sdk::messages(&tenant.open(&id).await?).await?).into_response())
}

async fn reattach(Extension(tenant): Extension<Tenant>, Path(id): Path<String>) -> Answer {
    Ok(match ai_sdk::resume(&tenant.open(&id).await?).await? {
        Some(events) => (ai_sdk::HEADERS, Body::from_stream(events)).into_response(),
        None => StatusCode::NO_CONTENT.into_response(),
    })
}

async fn stop(Extension(tenant): Extension<Tenant>, Path(id): Path<String>) -> Answer {
    tenant.open(&id).await?.cancel_turn().await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

type Answer = Result<Response, Refusal>;

struct Refusal(agentkit::Error);

impl From<agentkit::Error> for Refusal {
    fn from(error: agentkit::Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(ui::status(&self.0));
        (status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), ui::explain(&self.0)).into_response()
    }
}
