//! What is kept in the token store. None of it has `Debug`.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use agentkit_core::{Error, ErrorKind, Result, Value, json};
use rmcp::transport::auth::{AuthorizationMetadata, StoredAuthorizationState};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::timeout;

use super::TokenStore;
use crate::mcp::account::redacted;

const STORE_TIMEOUT: Duration = Duration::from_secs(30);

/// Who we are at an authorisation server. A refresh goes to the endpoint that is kept here, so no
/// MCP server can steer a refresh token elsewhere.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Registration {
    pub(super) metadata: AuthorizationMetadata,
    /// The MCP server, as tokens name it.
    pub(super) resource: String,
    /// The URL and the `WWW-Authenticate` header from which `resource` was discovered.
    pub(super) server_url: String,
    pub(super) challenge: Option<String>,
    pub(super) redirect_url: String,
    pub(super) client_id: String,
    /// Only that of a dynamic registration. The application's own secret is not stored.
    pub(super) client_secret: Option<String>,
}

/// A finished sign-in.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Grant {
    pub(super) id: u64,
    pub(super) registration: Registration,
    pub(super) scopes: Vec<String>,
    pub(super) access_token: String,
    pub(super) refresh_token: Option<String>,
    /// In seconds since 1970, and a little before the access token expires.
    pub(super) refresh_at: Option<u64>,
}

/// A link that waits for its user.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct OpenLink {
    pub(super) url: String,
    pub(super) registration: Registration,
    /// The `state` parameter, the PKCE verifier and the scopes.
    pub(super) request: StoredAuthorizationState,
    /// In seconds since 1970.
    pub(super) expires_at: u64,
}

pub(super) trait Record: Serialize + DeserializeOwned + Sync {
    /// The start of its key.
    const KIND: &str;

    fn secrets(&self) -> Vec<&String>;

    fn redact(&self, text: &str) -> String {
        self.secrets().into_iter().fold(text.into(), |text, secret| redacted(text, secret))
    }
}

impl Record for Grant {
    const KIND: &str = "token";

    fn secrets(&self) -> Vec<&String> {
        let others = self.refresh_token.iter().chain(&self.registration.client_secret);
        others.chain([&self.access_token]).collect()
    }
}

impl Record for OpenLink {
    const KIND: &str = "link";

    fn secrets(&self) -> Vec<&String> {
        self.registration.client_secret.iter().chain([&self.request.pkce_verifier]).collect()
    }
}

pub(super) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// A record that cannot be read counts as none, so that a new sign-in replaces it.
pub(super) async fn load<R: Record>(store: &dyn TokenStore, account: &str) -> Result<Option<R>> {
    let key = format!("{}:{account}", R::KIND);
    let text = timeout(STORE_TIMEOUT, store.load(&key)).await.map_err(|_| too_slow())??;
    let Some(Ok(value)) = text.map(|text| text.parse::<Value>()) else { return Ok(None) };
    // A store that cuts keys short, or ignores their case, would hand out another owner's token.
    if value["key"].as_str().is_some_and(|saved| saved != key) {
        let message = "the token store returned the value of another key; it must compare whole \
                       keys, byte for byte";
        return Err(Error::new(ErrorKind::Store, message));
    }
    Ok(R::deserialize(&value["record"]).ok())
}

pub(super) async fn save<R: Record>(
    store: &dyn TokenStore,
    account: &str,
    record: Option<&R>,
) -> Result<()> {
    let key = format!("{}:{account}", R::KIND);
    let value = record.map(|record| json!({"key": key, "record": record}).to_string());
    let saved = timeout(STORE_TIMEOUT, store.save(&key, value.as_deref())).await;
    saved.map_err(|_| too_slow())?.map_err(|error| match record {
        // A database's error may quote the row.
        Some(record) => Error::new(error.kind(), record.redact(error.message())),
        None => error,
    })
}

fn too_slow() -> Error {
    Error::new(ErrorKind::Store, "the token store did not answer within 30 s")
}
