//! What handlers take from a request.

use agentkit::{Session, Value};
use axum::{
    Json,
    body::Bytes,
    extract::{FromRequest, FromRequestParts, Query, Request},
    http::{StatusCode, request::Parts},
};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::timeout;

use crate::{api::Api, failure::Failure};

async fn in_time<T>(request: Request, api: &Api) -> Result<T, Failure>
where
    T: FromRequest<Api, Rejection: Into<Failure>>,
{
    let late = |_| Failure::refusal(StatusCode::REQUEST_TIMEOUT, "the body took too long");
    timeout(api.client_timeout, T::from_request(request, api))
        .await
        .map_err(late)?
        .map_err(Into::into)
}

/// A JSON body that arrived within the client's time limit.
pub(crate) struct Body<T>(pub(crate) T);

impl<T: DeserializeOwned> FromRequest<Api> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, api: &Api) -> Result<Self, Failure> {
        in_time(request, api).await.map(|Json(value)| Self(value))
    }
}

/// As [`Body`] for a route that needs none. Anything but a JSON object counts as no body.
pub(crate) struct OptionalBody<T>(pub(crate) T);

impl<T: DeserializeOwned + Default> FromRequest<Api> for OptionalBody<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, api: &Api) -> Result<Self, Failure> {
        let bytes: Bytes = in_time(request, api).await?;
        Ok(Self(match serde_json::from_slice(&bytes) {
            Ok(Value::Object(_)) => Json::from_bytes(&bytes)?.0,
            _ => T::default(),
        }))
    }
}

/// `?turn=KEY`, by which an action names the unfinished turn that it means.
#[derive(Deserialize)]
pub(crate) struct Meant {
    turn: Option<String>,
}

impl Meant {
    /// A handle whose actions fail with `Conflict` if the unfinished turn is another one.
    pub(crate) fn of(self, session: &Session) -> Session {
        self.turn.map_or_else(|| session.clone(), |key| session.for_turn(key))
    }
}

impl FromRequestParts<Api> for Meant {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Result<Self, Failure> {
        Ok(Query::try_from_uri(&parts.uri)?.0)
    }
}
