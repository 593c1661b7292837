//! Keeps other sites out. Any page that the user visits can send requests to loopback, and one
//! whose own name it points at 127.0.0.1 could read the answers too.

use axum::{
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header, uri::Authority},
    middleware::Next,
    response::Response,
};

use crate::failure::Failure;

/// Were text ever taken for markup, it could still run nothing and send nothing. No frame can
/// trick a click on Allow.
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub(crate) async fn own_page_only(
    State(public_host): State<Option<String>>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    let refuse = |why: &str| Err(Failure::refusal(StatusCode::FORBIDDEN, why));
    let headers = request.headers();
    let sent = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());

    let host = sent("host").unwrap_or_default();
    let mut names = ["127.0.0.1", "localhost"].into_iter().chain(public_host.as_deref());
    let is_ours = |host: Authority| names.any(|name| host.host().eq_ignore_ascii_case(name));
    if !host.parse().is_ok_and(is_ours) {
        return refuse("this server answers to 127.0.0.1, localhost and its --public-host only");
    }
    let other_origin = sent("origin")
        .is_some_and(|origin| origin.split_once("://").is_none_or(|(_, from)| from != host));
    // Browsers send no Origin with some requests. A link to the page itself may come from anywhere.
    let other_site =
        sent("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none");
    if other_origin || (other_site && request.uri().path() != "/") {
        return refuse("this server takes no requests from other origins");
    }

    let mut response = next.run(request).await;
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(response)
}
