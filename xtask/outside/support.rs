//! A support backend for several shops. All state is in the database, so run any number of replicas.
//!
//! It reads `DATABASE_URL`, `ADDRESS`, `PAYMENTS_URL` and `APPROVAL_SECONDS`. `CUSTOMERS` and `STAFF`
//! stand in for your sign-in: JSON objects from bearer tokens to `[SHOP, CUSTOMER]` and to `[SHOP]`.
//! Needs the features `axum` and `postgres`.

use std::time::{Duration, UNIX_EPOCH};
use std::{collections::HashMap, env, sync::Arc};

use agentkit::ui::{self, Refusal, ai_sdk};
use agentkit::{Agent, Budget, Claude, Decision, EndedTurn, Error, FunctionTool, Mail, Period};
use agentkit::{Price, Prices, QueryOptions, Resume, Session, SessionManager, Value, json, store};
use axum::extract::{Path, Request, State};
use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router, http::StatusCode, middleware::map_request_with_state};

type Tokens = Arc<HashMap<String, Vec<String>>>;
type Reply<T = ()> = Result<T, Refusal>;

#[derive(serde::Deserialize, serde::Serialize, schemars::JsonSchema)]
struct Refund {
    order: u32,
    cents: u32,
}

#[derive(serde::Deserialize)]
struct Delivery {
    customer: String,
    order: u32,
    unix_time: u32,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().init();
    let store = store::open(&env::var("DATABASE_URL")?).await?;
    let budget = Budget::money(100.0, prices())?.shared(store.clone(), "support");
    let refund =
        FunctionTool::typed("refund", "Refunds an order.", |it: Refund, call| async move {
            let refund = json!({"key": call.idempotency_key(), "to": call.owners(), "refund": it});
            payments("refunds", refund).await?;
            Ok("Refunded.")
        });
    let agent = Agent::builder()
        .id("support")
        .instructions("You help a shop's customers with their orders.")
        .provider(budget.per(Period::Month).per_tag("owner").wrap(Claude::from_env()?))
        .session_manager(SessionManager::new(store))
        .tool(refund.idempotent())
        .approver(
            |call| async move { if call.read_only { Decision::Allow } else { Decision::Suspend } },
        )
        .build()?;
    let expiry = Duration::from_secs(env::var("APPROVAL_SECONDS")?.parse()?);
    agent.worker().approval_timeout(expiry).on_end(invoice).start().await?;

    let signed_in = |variable| {
        let tokens: Tokens = Arc::new(serde_json::from_str(&env::var(variable)?)?);
        anyhow::Ok(map_request_with_state((agent.clone(), tokens), sign_in))
    };
    let routes = Router::new()
        .route("/shop", delete(erase_shop))
        .route("/shop/deliveries", post(delivered))
        .route("/shop/approvals", get(approvals))
        .route("/shop/customers/{customer}", delete(erase_customer))
        .route("/shop/customers/{customer}/{chat}/{approval}", post(decide))
        .route_layer(signed_in("STAFF")?)
        .merge(ai_sdk::routes().route_layer(signed_in("CUSTOMERS")?));
    Ok(ui::serve(&agent, &env::var("ADDRESS")?, routes).await?)
}

/// Gives the request an agent that sees only its shop's chats, or only its customer's.
async fn sign_in(
    State((agent, tokens)): State<(Agent, Tokens)>,
    mut request: Request,
) -> Result<Request, StatusCode> {
    let header = request.headers().get("authorization").and_then(|value| value.to_str().ok());
    let owners = header.and_then(|value| tokens.get(value.strip_prefix("Bearer ")?));
    let owners = owners.ok_or(StatusCode::UNAUTHORIZED)?.iter();
    request.extensions_mut().insert(owners.fold(agent, |agent, owner| agent.for_owner(owner)));
    Ok(request)
}

/// A webhook, which the shop may repeat. Both messages show in the customer's chat for the order.
async fn delivered(shop: Extension<Agent>, Json(event): Json<Delivery>) -> Reply {
    let (customer, order) = (shop.for_owner(&event.customer), event.order);
    let chat = customer.open_session(&format!("order-{order}"), QueryOptions::new()).await?;
    chat.send(Mail::new("delivered", format!("Order {order} was delivered."))).await?;
    let time = UNIX_EPOCH + Duration::from_secs(event.unix_time.into());
    let reminder = Mail::new("reminder", format!("Order {order} came three days ago."));
    Ok(chat.send(reminder.at(time + Duration::from_hours(3 * 24))).await?)
}

async fn approvals(shop: Extension<Agent>) -> Reply<Json<Value>> {
    let turns = shop.unfinished_turns(None, 1000).await?.into_iter();
    let open = turns.filter_map(|(chat, turn)| {
        Some(json!({"customer": chat.owners()[1], "chat": chat.id(), "approval": turn.approval?}))
    });
    Ok(Json(open.collect()))
}

/// Takes `"allow"` or `{"deny": REASON}`.
async fn decide(
    shop: Extension<Agent>,
    Path((customer, chat, approval)): Path<(String, String, String)>,
    Json(decision): Json<Decision>,
) -> Reply {
    let chat = shop.for_owner(&customer).resume_session(&chat).await?;
    chat.resume_turn(Resume::new().decide(approval, decision).decided_by("staff")).detach().await?;
    Ok(())
}

async fn erase_shop(shop: Extension<Agent>) -> Reply {
    Ok(shop.delete_all_sessions().await?)
}

async fn erase_customer(shop: Extension<Agent>, customer: Path<String>) -> Reply {
    Ok(shop.for_owner(&customer).delete_all_sessions().await?)
}

/// Puts each model call on its shop's invoice. After a failure or a crash, this is called again.
async fn invoice(chat: Session, turn: EndedTurn) -> agentkit::Result<()> {
    for call in turn.ledger() {
        let amount = prices().cost([call]).at_least();
        let line = json!({"key": call.id, "shop": chat.owners()[0], "amount": amount});
        payments("invoice-lines", line).await.map_err(Error::hook)?;
    }
    Ok(())
}

fn prices() -> Prices {
    Prices::default().with("claude-sonnet-5-6", Price::per_million(3.0, 15.0).cache_read(0.3))
}

/// Posts to your payment service, which ignores a `key` that it has seen.
async fn payments(path: &str, body: Value) -> anyhow::Result<()> {
    let url = format!("{}/{path}", env::var("PAYMENTS_URL")?);
    reqwest::Client::new().post(url).json(&body).send().await?.error_for_status()?;
    Ok(())
}
