//! An authorisation server in front of a [`WebServer`], and a place for tokens.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard},
};

use agentkit_core::{Result, Value, async_trait, json};
use agentkit_tools::TokenStore;
use axum::{
    Json,
    extract::{Request, State},
    http::StatusCode,
    middleware::{self, Next},
    response::{IntoResponse, Redirect, Response},
};
use reqwest::Url;

use super::web_server::{Era, WebServer};

/// Every token, code and secret that the server issues starts with this.
pub const SECRET: &str = "issued-secret";

#[derive(Default)]
pub struct Ledger {
    /// The user and the scopes of each code, access token and refresh token that is valid.
    pub codes: HashMap<String, (String, String)>,
    pub access: HashMap<String, (String, String)>,
    pub refresh: HashMap<String, (String, String)>,
    issued: u32,
    pub expires_in: Option<u64>,
    /// A call needs this scope.
    pub scope_for_calls: Option<&'static str>,
    /// Replaces fields of the authorisation server's metadata.
    pub metadata: Value,
    /// The next request to the token endpoint gets this status and body.
    pub next_refusal: Option<(StatusCode, String)>,
    /// Requests for this path are redirected to this URL.
    pub redirect: Option<(&'static str, String)>,
    /// The path, `Authorization` header and body of each request.
    pub requests: Vec<(String, String, String)>,
    /// The user of each call that was let through, and its parameters.
    pub calls: Vec<(String, Value)>,
}

impl Ledger {
    fn issue(&mut self) -> String {
        self.issued += 1;
        format!("{SECRET}/{}.", self.issued)
    }

    pub fn count(&self, path: &str, part: &str) -> usize {
        self.requests.iter().filter(|(at, _, body)| at == path && body.contains(part)).count()
    }

    /// Ends every sign-in.
    pub fn revoke(&mut self) {
        self.access.clear();
        self.refresh.clear();
    }
}

pub struct Authority {
    pub server: WebServer,
    ledger: Arc<Mutex<Ledger>>,
}

impl Authority {
    pub async fn start(era: Era) -> Self {
        let ledger = Arc::<Mutex<Ledger>>::default();
        let layer = middleware::from_fn_with_state(Arc::clone(&ledger), guard);
        Self { server: WebServer::start_behind(era, |app| app.layer(layer)).await, ledger }
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap()
    }

    /// Signs `user` in at the link, and gives the URL to which their browser is sent.
    pub fn approve(&self, link: &str, user: &str) -> String {
        let asked = fields(link.split_once('?').unwrap().1);
        assert_eq!(
            (&*asked["code_challenge_method"], &asked["resource"]),
            ("S256", &self.server.url)
        );
        let mut ledger = self.ledger();
        let code = ledger.issue();
        ledger.codes.insert(code.clone(), (user.into(), asked["scope"].clone()));
        let answer = [("code", &code), ("state", &asked["state"])];
        Url::parse_with_params(&asked["redirect_uri"], answer).unwrap().into()
    }
}

pub fn fields(query: &str) -> HashMap<String, String> {
    Url::parse(&format!("x:?{query}")).unwrap().query_pairs().into_owned().collect()
}

async fn guard(State(ledger): State<Arc<Mutex<Ledger>>>, request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    let header = |name| head.headers.get(name).map_or("", |value| value.to_str().unwrap());
    let own = answer(
        &mut ledger.lock().unwrap(),
        &format!("http://{}", header("host")),
        head.uri.path(),
        header("authorization"),
        str::from_utf8(&body).unwrap(),
    );
    match own {
        Some(response) => response,
        None => next.run(Request::from_parts(head, body.into())).await,
    }
}

/// `None` lets the request through to the MCP server.
fn answer(
    ledger: &mut Ledger,
    origin: &str,
    path: &str,
    auth: &str,
    body: &str,
) -> Option<Response> {
    ledger.requests.push((path.into(), auth.into(), body.into()));
    if let Some((_, target)) = ledger.redirect.as_ref().filter(|(from, _)| *from == path) {
        return Some(Redirect::temporary(target).into_response());
    }
    let answer = match path {
        "/mcp" => return check_token(ledger, origin, auth, body),
        "/token" => return Some(token(ledger, &fields(body))),
        "/resource" => {
            json!({"resource": format!("{origin}/mcp"), "authorization_servers": [origin]})
        }
        "/register" => {
            json!({"client_id": "new", "client_secret": ledger.issue(), "redirect_uris": []})
        }
        "/.well-known/oauth-authorization-server" => {
            let mut metadata = json!({
                "issuer": origin,
                "authorization_endpoint": format!("{origin}/authorize"),
                "token_endpoint": format!("{origin}/token"),
                "registration_endpoint": format!("{origin}/register"),
                "code_challenge_methods_supported": ["S256"],
            });
            let changes = ledger.metadata.as_object().cloned().unwrap_or_default();
            metadata.as_object_mut().unwrap().extend(changes);
            metadata
        }
        _ => return Some(StatusCode::NOT_FOUND.into_response()),
    };
    Some(Json(answer).into_response())
}

fn check_token(ledger: &mut Ledger, origin: &str, auth: &str, body: &str) -> Option<Response> {
    let refuse = |status, error: &str, scope: &str| {
        // Real servers quote the token like this.
        let challenge = format!(
            r#"Bearer error="{error}", error_description="Bad: {auth}", scope="{scope}", resource_metadata="{origin}/resource""#
        );
        Some((status, [("www-authenticate", challenge)]).into_response())
    };
    let Some((user, scopes)) = ledger.access.get(auth.trim_start_matches("Bearer ")).cloned()
    else {
        return refuse(StatusCode::UNAUTHORIZED, "invalid_token", "read");
    };
    let message: Value = body.parse().unwrap_or_default();
    if message["method"] == "tools/call" {
        if let Some(scope) = ledger.scope_for_calls.filter(|scope| !scopes.contains(scope)) {
            return refuse(StatusCode::FORBIDDEN, "insufficient_scope", scope);
        }
        ledger.calls.push((user, message["params"].clone()));
    }
    None
}

/// A code or a refresh token works once.
fn token(ledger: &mut Ledger, form: &HashMap<String, String>) -> Response {
    if let Some((status, body)) = ledger.next_refusal.take() {
        return (status, [("content-type", "application/json")], body).into_response();
    }
    assert!(form["resource"].ends_with("/mcp"));
    let grant = match form.get("code") {
        Some(code) => ledger.codes.remove(code).filter(|_| form.contains_key("code_verifier")),
        None => ledger.refresh.remove(&form["refresh_token"]),
    };
    let Some(grant) = grant else {
        let error =
            json!({"error": "invalid_grant", "error_description": format!("Bad: {form:?}")});
        return (StatusCode::BAD_REQUEST, Json(error)).into_response();
    };
    let (access, refresh) = (ledger.issue(), ledger.issue());
    ledger.access.insert(access.clone(), grant.clone());
    ledger.refresh.insert(refresh.clone(), grant);
    let tokens = json!({
        "token_type": "Bearer", "access_token": access, "refresh_token": refresh,
        "expires_in": ledger.expires_in, "id_token": ledger.issue(),
    });
    Json(tokens).into_response()
}

#[derive(Clone, Default)]
pub struct Tokens(Arc<Mutex<BTreeMap<String, String>>>);

impl Tokens {
    pub fn all(&self) -> MutexGuard<'_, BTreeMap<String, String>> {
        self.0.lock().unwrap()
    }
}

#[async_trait]
impl TokenStore for Tokens {
    async fn load(&self, key: &str) -> Result<Option<String>> {
        // Other calls get their turn, as with a database.
        tokio::task::yield_now().await;
        Ok(self.all().get(key).cloned())
    }

    async fn save(&self, key: &str, value: Option<&str>) -> Result<()> {
        match value {
            Some(value) => self.all().insert(key.into(), value.into()),
            None => self.all().remove(key),
        };
        Ok(())
    }
}
