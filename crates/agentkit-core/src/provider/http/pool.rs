//! Spreads the requests to one server over as many HTTP/2 connections as they need.
//!
//! A reqwest client keeps one HTTP/2 connection to a server, and makes a request wait once that has
//! no free stream. So the pool has a client for every [`MAX_STREAMS`] requests in flight.

use std::sync::{Arc, Mutex};

use reqwest::{Client, Request, Response};
use tokio::sync::OnceCell;

use super::options::{BaseUrl, HttpOptions};
use super::{client, task::Task};
use crate::data::error::Result;
use crate::util::sync::lock;

/// The vendors' limit on the streams of a connection, and the lowest that RFC 9113 recommends.
const MAX_STREAMS: usize = 100;

pub(super) enum Pool {
    /// Each request in flight has a connection of its own, so one client serves them all.
    Http1(Client),
    /// A client is built by its first request. It stays, but closes its connection when idle.
    Http2(Mutex<Vec<Slot>>),
}

/// The right to one stream of a client. Each clone but the pool's stands for a request in flight.
#[derive(Clone, Default)]
pub(super) struct Slot(Arc<OnceCell<Client>>);

impl Pool {
    pub(super) fn new(url: &BaseUrl, options: &HttpOptions) -> Result<Self> {
        let first = client::build(url, options)?;
        Ok(if options.offers_http2(url) {
            Self::Http2(Mutex::new(vec![Slot(Arc::new(first.into()))]))
        } else {
            Self::Http1(first)
        })
    }

    /// Sends `request`. The response's extensions hold its [`Slot`], to be kept while its body is
    /// read. The outer error is that of setting up a further client.
    pub(super) async fn send(
        &self,
        request: Request,
        url: &BaseUrl,
        options: &HttpOptions,
    ) -> Result<reqwest::Result<Response>> {
        let slot = match self {
            Self::Http1(client) => return Ok(client.execute(request).await),
            Self::Http2(clients) => free_slot(&mut lock(clients)),
        };
        let (url, options) = (url.clone(), options.clone());
        // Other requests wait for the client and the connection that this one sets up, so it must
        // go on while its reader is paused.
        let sending = Task::spawn(async move {
            // Building a client reads the system's certificates from disk.
            let build = || async { Task::blocking(move || client::build(&url, &options)).await? };
            let sent = slot.0.get_or_try_init(build).await?.execute(request).await;
            Ok(sent.map(|mut response| {
                response.extensions_mut().insert(slot);
                response
            }))
        });
        sending.await?
    }
}

/// Fills the first clients first, so that the connections of the others fall idle and close.
fn free_slot(clients: &mut Vec<Slot>) -> Slot {
    match clients.iter().find(|client| Arc::strong_count(&client.0) <= MAX_STREAMS) {
        Some(client) => client.clone(),
        None => clients.push_mut(Slot::default()).clone(),
    }
}
