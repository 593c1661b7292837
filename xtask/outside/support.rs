//! A `useChat` backend for several shops, whose staff approve each refund. Each shop is a tenant, with
//! its own chats and a monthly cap. All state is in the database, so any replica can take any request.
//!
//! It reads `DATABASE_URL`, `ADDRESS` (such as `127.0.0.1:3000`), and `TENANTS` and `STAFF`: JSON objects
//! from the bearer tokens of chats and of staff to tenants. Needs the features `ai-sdk` and `postgres`,
//! `anyhow`, `axum`, `schemars`, `serde`, `serde_json`, `tracing-subscriber`, and Tokio with `signal`.

use std::{collections::HashMap, env, sync::Arc, time::Duration};

use agentkit::ui::{self, ai_sdk};
use agentkit::{Agent, Budget, Claude, Decision, FunctionTool, Period, Price, QueryOptions};
use agentkit::{Resume, SessionManager, json, store};
use axum::extract::{Path, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router, body::Body, http::StatusCode};
use tokio::signal::unix::{SignalKind, signal};

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Refund {
    order: u32,
    #[schemars(range(min = 1, max = 50_000))]
    cents: u32,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().init();
    let store = store::open(&env::var("DATABASE_URL")?).await?;
    let sessions = SessionManager::new(store.clone()).resumable(true);
    let prices = [("claude-sonnet-5-6", Price::per_million(3.0, 15.0).cache_read(0.3))];
    let budget =
        Budget::money(20.0, prices)?.shared(store, "support").per(Period::Month).per_tag("owner");

    let refund =
        FunctionTool::typed("refund", "Refunds an order.", |refund: Refund, context| async move {
            let tenant = &context.tags()["owner"];
            // Call your payment system here.
            println!("{tenant} refunds {} cents of order {}", refund.cents, refund.order);
            Ok("Refunded.")
        });
    let no_input = json!({"type": "object"});
    let open_order = FunctionTool::client("open_order", "The order on the page.", no_input);
    let agent = Agent::builder()
        .id("support")
        .instructions("You help a shop's customers with orders and refunds.")
        .provider(budget.wrap(Claude::from_env()?))
        .options(QueryOptions::new().max_tokens(2000))
        .session_manager(sessions.clone())
        .tool(open_order.read_only())
        .tool(refund)
        .approver(
            |call| async move { if call.read_only { Decision::Allow } else { Decision::Suspend } },
        )
        .build()?;

    // Each token gets an agent that sees only its tenant's chats, and spends only its cap.
    let signed_in = |variable| {
        let tenants: HashMap<String, String> = serde_json::from_str(&env::var(variable)?)?;
        let agents = tenants.into_iter().map(|(token, tenant)| (token, agent.for_owner(&tenant)));
        anyhow::Ok(from_fn_with_state(Arc::new(agents.collect()), sign_in))
    };
    let routes = Router::new()
        .route("/api/chat", post(chat))
        .route("/api/chat/{id}", get(history))
        .route("/api/chat/{id}/stream", get(reattach))
        .route("/api/chat/{id}/stop", post(stop))
        .layer(signed_in("TENANTS")?)
        .route("/staff/chat/{id}", get(question).post(decide).layer(signed_in("STAFF")?));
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
    State(agents): State<Arc<HashMap<String, Agent>>>,
    mut request: Request,
    next: Next,
) -> Result<Response, StatusCode> {
    let header = request.headers().get("authorization").and_then(|value| value.to_str().ok());
    let token = header.and_then(|value| value.strip_prefix("Bearer "));
    let agent = token.and_then(|token| agents.get(token)).ok_or(StatusCode::UNAUTHORIZED)?;
    request.extensions_mut().insert(agent.clone());
    Ok(next.run(request).await)
}

async fn chat(agent: SignedIn, Json(request): Json<ai_sdk::Request>) -> Answer {
    let session = agent.open_session(request.id(), QueryOptions::new()).await?;
    let events = request.respond(&session).await?;
    Ok((ai_sdk::HEADERS, Body::from_stream(events)).into_response())
}

async fn history(agent: SignedIn, Path(id): Path<String>) -> Answer {
    let session = agent.open_session(&id, QueryOptions::new()).await?;
    Ok(Json(ai_sdk::messages(&session).await?).into_response())
}

async fn reattach(agent: SignedIn, Path(id): Path<String>) -> Answer {
    let session = agent.open_session(&id, QueryOptions::new()).await?;
    Ok(match ai_sdk::follow(&session).await? {
        Some(events) => (ai_sdk::HEADERS, Body::from_stream(events)).into_response(),
        None => StatusCode::NO_CONTENT.into_response(),
    })
}

async fn stop(agent: SignedIn, Path(id): Path<String>) -> Answer {
    agent.open_session(&id, QueryOptions::new()).await?.cancel_turn().await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

async fn question(agent: SignedIn, Path(id): Path<String>) -> Answer {
    let pending = agent.resume_session(&id).await?.pending().await?;
    Ok(Json(pending.and_then(|turn| turn.approval)).into_response())
}

/// Takes `[APPROVAL_ID, "allow"]` or `[APPROVAL_ID, {"deny": REASON}]`.
async fn decide(agent: SignedIn, id: Path<String>, body: Json<(String, Decision)>) -> Answer {
    let (session, Json((approval, decision))) = (agent.resume_session(&id).await?, body);
    let resume = Resume::new().decide(approval, decision).decided_by("staff");
    session.resume_turn(resume).detach().await?;
    Ok(StatusCode::ACCEPTED.into_response())
}

type SignedIn = Extension<Agent>;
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
