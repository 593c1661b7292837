//! The requests to an authorisation server. rmcp makes them, with a new manager for each step,
//! since its own client drops a registration's secret and keeps a sign-in in one process.

use agentkit_core::{Error, ErrorKind, Result, json};
use reqwest::Url;
use rmcp::transport::auth::{
    AuthError, AuthorizationManager, AuthorizationMetadata, CredentialStore,
    InMemoryCredentialStore, InMemoryStateStore, OAuthClientConfig, OAuthTokenResponse, StateStore,
    StoredCredentials,
};
use tracing::{instrument::WithSubscriber, subscriber::NoSubscriber};

use super::{
    McpOAuth, RegisteredClient,
    records::{Grant, OpenLink, Record, Registration, now},
};
use crate::mcp::{account::redacted, failure::shortened, http::is_local};

/// How long before its end a token is refreshed, unless that is over half of its life.
const REFRESH_MARGIN_SECS: u64 = 30;
/// What rmcp says when a refresh may work later. Servers word a refusal in many ways, so all else
/// counts as one.
const OUTAGES: [&str; 4] =
    ["Request failed", "empty error response", "temporarily_unavailable", "server_error"];

pub(super) fn failed(cause: &str) -> Error {
    Error::new(ErrorKind::Auth, format!("the sign-in failed: {}", shortened(cause)))
}

pub(super) fn parameter(url: &Url, name: &str) -> Option<String> {
    url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

/// Finds the server's authorisation server, registers there, and makes a link. It asks for what
/// `challenge` names, and keeps the scopes of an `earlier` sign-in.
pub(super) async fn begin(
    oauth: &McpOAuth,
    server_url: &str,
    challenge: Option<&str>,
    earlier: Option<&Grant>,
    expires_at: u64,
) -> Result<OpenLink> {
    let mut server = Url::parse(server_url).map_err(|_| failed("the server's URL is not valid"))?;
    // These parts can hold a key, which is none of the authorisation server's business.
    let _ = (server.set_username(""), server.set_password(None));
    server.set_query(None);
    server.set_fragment(None);
    let fault = |error: AuthError| failed(&error.to_string().replace(server.as_str(), "its URL"));
    check_secure(&server, "the server", server.as_str())?;

    let mut manager = manager(oauth, server.as_str()).await.map_err(fault)?;
    let states = InMemoryStateStore::new();
    manager.set_state_store(states.clone());
    let metadata =
        manager.resolve_metadata_from_challenge(challenge).await.map_err(fault)?.metadata;
    check_secure(&server, "the sign-in page", &metadata.authorization_endpoint)?;
    check_secure(&server, "the token endpoint", &metadata.token_endpoint)?;
    manager.set_metadata(metadata.clone());

    let mut scopes = manager.select_initial_scopes(&[]).await;
    let earlier = earlier.filter(|grant| grant.registration.metadata.issuer == metadata.issuer);
    scopes.extend(earlier.iter().flat_map(|grant| grant.scopes.clone()));
    scopes.sort();
    scopes.dedup();
    let scopes: Vec<_> = scopes.iter().map(String::as_str).collect();

    let takes_documents = metadata.additional_fields.get("client_id_metadata_document_supported");
    let document =
        oauth.client_metadata_url.clone().filter(|_| takes_documents == Some(&json!(true)));
    let own_id = own_client(oauth, &metadata).map(|client| client.id.clone());
    let (client_id, client_secret) = match (own_id.or(document), &metadata.registration_endpoint) {
        (Some(id), _) => (id, None),
        // An earlier registration is not used again: if the server had forgotten it, only the
        // browser would hear of that, and no sign-in could ever succeed.
        (None, Some(endpoint)) => {
            check_secure(&server, "the registration endpoint", endpoint)?;
            // A client's configuration is the only way to tell rmcp the kind of application.
            manager.configure_client(client_config("", &oauth.redirect_url)).map_err(fault)?;
            let client = manager.register_client(&oauth.client_name, &oauth.redirect_url, &scopes);
            client.await.map(|client| (client.client_id, client.client_secret)).map_err(fault)?
        }
        (None, None) => {
            let issuer = metadata.issuer.unwrap_or_default();
            return Err(failed(&format!(
                "`{issuer}` does not register clients; register one there, and give it to \
                 `McpOAuth::client`"
            )));
        }
    };
    let redirect_url = oauth.redirect_url.clone();
    manager.configure_client(client_config(&client_id, &redirect_url)).map_err(fault)?;
    let url = manager.get_authorization_url(&scopes).await.map_err(fault)?;

    let parsed = Url::parse(&url).map_err(|cause| fault(cause.into()))?;
    let state = parameter(&parsed, "state").unwrap_or_default();
    let request = states.load(&state).await.map_err(fault)?;
    let (request, resource) = (request.zip(parameter(&parsed, "resource")))
        .ok_or_else(|| failed("the sign-in page's address has a `state` of its own"))?;
    let registration = Registration {
        metadata,
        resource,
        server_url: server.into(),
        challenge: challenge.map(Into::into),
        redirect_url,
        client_id,
        client_secret,
    };
    Ok(OpenLink { url, registration, request, expires_at })
}

/// Exchanges the code that the browser brought back.
pub(super) async fn exchange(oauth: &McpOAuth, link: &OpenLink, callback: &Url) -> Result<Grant> {
    let Some(code) = parameter(callback, "code") else {
        // Anyone can write the description, and the model would read it.
        let code = parameter(callback, "error").filter(|code| {
            code.len() <= 40 && code.chars().all(|c| c.is_ascii_lowercase() || c == '_')
        });
        return Err(failed(&format!("it was refused ({})", code.as_deref().unwrap_or("no code"))));
    };
    let exchange = async {
        let mut manager = registered_manager(oauth, &link.registration).await?;
        let (states, state) = (InMemoryStateStore::new(), &link.request.csrf_token);
        states.save(state, link.request.clone()).await?;
        manager.set_state_store(states);
        let issuer = parameter(callback, "iss");
        let answer = manager.exchange_code_for_token_with_issuer(&code, state, issuer.as_deref());
        // rmcp logs the code, and the answer's other tokens, such as an `id_token`.
        let answer = answer.with_subscriber(NoSubscriber::new()).await?;
        Ok((answer, manager.get_current_scopes().await))
    };
    let (answer, scopes) = exchange.await.map_err(|error: AuthError| {
        failed(&redacted(link.redact(&without_own_secrets(oauth, &error)), &code))
    })?;
    Ok(grant(fastrand::u64(..), link.registration.clone(), scopes, &answer))
}

/// The grant with new tokens, or `None` if only a new sign-in can help.
pub(super) async fn refresh(oauth: &McpOAuth, old: &Grant) -> Result<Option<Grant>> {
    let Some(refresh_token) = &old.refresh_token else { return Ok(None) };
    let Registration { metadata, client_id, .. } = &old.registration;
    let refresh = async {
        let mut manager = registered_manager(oauth, &old.registration).await?;
        let tokens =
            json!({"access_token": "", "token_type": "bearer", "refresh_token": refresh_token});
        let tokens = serde_json::from_value(tokens).ok();
        let issuer = metadata.issuer.as_ref().unwrap_or(&metadata.token_endpoint);
        let stored = StoredCredentials::new(client_id.clone(), tokens, old.scopes.clone(), None);
        let credentials = InMemoryCredentialStore::new();
        credentials.save(stored.with_issuer(Some(issuer.clone()))).await?;
        manager.set_credential_store(credentials);
        manager.refresh_token().await
    };
    match refresh.await {
        Ok(answer) => {
            Ok(Some(grant(old.id, old.registration.clone(), old.scopes.clone(), &answer)))
        }
        Err(AuthError::TokenRefreshFailed(cause)) => {
            let Some(outage) = OUTAGES.iter().find(|words| cause.contains(*words)) else {
                return Ok(None);
            };
            let message = format!("the authorisation server is unavailable ({outage})");
            Err(Error::new(ErrorKind::Auth, message))
        }
        Err(_) => Ok(None),
    }
}

fn grant(
    id: u64,
    registration: Registration,
    scopes: Vec<String>,
    answer: &OAuthTokenResponse,
) -> Grant {
    let answer = json!(answer);
    let text = |key: &str| answer[key].as_str().map(str::to_owned);
    // Some servers write 0 for a token that does not expire.
    let life = answer["expires_in"].as_u64().filter(|life| *life > 0);
    Grant {
        id,
        registration,
        scopes,
        access_token: text("access_token").unwrap_or_default(),
        refresh_token: text("refresh_token"),
        refresh_at: life.map(|life| now().saturating_add(life - REFRESH_MARGIN_SECS.min(life / 2))),
    }
}

/// Tokens and codes never cross a network in the clear, and a link is never a script.
fn check_secure(server: &Url, what: &str, url: &str) -> Result<()> {
    let is_secure = Url::parse(url).is_ok_and(|url| match url.scheme() {
        "http" => is_local(&url) && is_local(server),
        scheme => scheme == "https",
    });
    if is_secure { Ok(()) } else { Err(failed(&format!("{what} is not on HTTPS"))) }
}

fn own_client<'a>(
    oauth: &'a McpOAuth,
    metadata: &AuthorizationMetadata,
) -> Option<&'a RegisteredClient> {
    oauth.clients.get(metadata.issuer.as_ref()?.trim_end_matches('/'))
}

fn without_own_secrets(oauth: &McpOAuth, error: &AuthError) -> String {
    let secrets = oauth.clients.values().filter_map(|client| client.secret.as_deref());
    secrets.fold(error.to_string(), redacted)
}

fn client_config(client_id: &str, redirect_url: &str) -> OAuthClientConfig {
    let is_web =
        Url::parse(redirect_url).is_ok_and(|url| url.scheme() == "https" && !is_local(&url));
    let kind = if is_web { "web" } else { "native" };
    OAuthClientConfig::new(client_id, redirect_url).with_application_type(kind)
}

async fn manager(oauth: &McpOAuth, resource: &str) -> Result<AuthorizationManager, AuthError> {
    match oauth.allows_private_addresses {
        true => AuthorizationManager::new_allowing_private_addresses(resource).await,
        false => AuthorizationManager::new(resource).await,
    }
}

async fn registered_manager(
    oauth: &McpOAuth,
    registration: &Registration,
) -> Result<AuthorizationManager, AuthError> {
    let Registration { metadata, resource, redirect_url, client_id, client_secret, .. } =
        registration;
    // rmcp sends the manager's URL as the resource, with a `/` added if it has no path. Only
    // discovery gives it the exact spelling, which servers insist on.
    let is_exact = Url::parse(resource)?.as_str() == resource;
    let mut manager =
        manager(oauth, if is_exact { resource } else { &registration.server_url }).await?;
    if !is_exact {
        manager.resolve_metadata_from_challenge(registration.challenge.as_deref()).await?;
    }
    manager.set_metadata(metadata.clone());
    let own = own_client(oauth, metadata).filter(|client| client.id == *client_id);
    let mut config = client_config(client_id, redirect_url);
    config.client_secret = own.map_or(client_secret, |client| &client.secret).clone();
    manager.configure_client(config)?;
    Ok(manager)
}
