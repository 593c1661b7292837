//! What differs from one vendor's batch API to the next.

use async_trait::async_trait;

use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::provider::http::endpoint::Endpoint;
pub use crate::provider::http::exchange::{Connection, Exchange, LazyBody};

/// A vendor's batch API. No method retries.
#[async_trait]
pub trait Service: Send + Sync + 'static {
    /// The most requests, and the most bytes of their lines, in one batch.
    fn limits(&self) -> (usize, usize);

    /// One request as it stands in a batch, and the byte that separates it from the next.
    fn line(&self, custom_id: &str, body: &str) -> (String, u8);

    /// Does what is free, and gives the one request that creates the batch. `lines` are joined.
    async fn stage(&self, http: &Connection, label: &str, lines: LazyBody) -> Result<Exchange>;

    /// Up to `limit` batches that are older than `after`, the newest first.
    async fn list(&self, http: &Connection, after: Option<&str>, limit: usize) -> Result<Page>;

    /// Asks how far a batch is.
    async fn status(&self, http: &Connection, id: &str) -> Result<Status>;

    /// The request that cancels a batch.
    fn cancel(&self, id: &str) -> Exchange;

    /// The `custom_id` and the outcome in a line of results, if it can be read.
    fn result(&self, line: &[u8]) -> Option<(String, Outcome)>;

    /// A whole reply as the events of a stream, for the protocol's decoder.
    ///
    /// # Errors
    /// If it has another shape.
    fn events(&self, reply: &str) -> serde_json::Result<Vec<String>>;
}

/// A part of the list of an account's batches.
#[derive(Debug)]
pub struct Page {
    /// The batches.
    pub batches: Vec<Listed>,
    /// Whether older ones follow.
    pub has_more: bool,
}

/// A batch in the list.
#[derive(Debug)]
pub struct Listed {
    /// The vendor's id.
    pub id: String,
    /// What the list tells about whose it is.
    pub mark: Mark,
}

/// What a batch can be recognised by.
#[derive(Debug)]
pub enum Mark {
    /// The label that it was created with, if any.
    Label(Option<String>),
    /// Only the number of its requests.
    Size(usize),
}

/// How far a batch is.
#[derive(Debug, Default)]
pub struct Status {
    /// Whether its results are final.
    pub has_ended: bool,
    /// How many requests are finished.
    pub processed: usize,
    /// The downloads that hold its results.
    pub results: Vec<Exchange>,
    /// The errors of the requests, by position, for which the vendor refused the whole batch.
    pub bad_lines: Vec<(usize, Error)>,
    /// The error of a request that has no result, if the status explains that.
    pub failure: Option<Error>,
    /// Removes what the vendor no longer needs once the batch has ended.
    pub clean_up: Option<Exchange>,
}

/// What became of one request.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// The model's whole reply, which is billed.
    Reply(Box<str>),
    /// It failed, and is not billed.
    Failed(Error),
}

/// The error of a request that did not run, and so is not billed.
pub fn not_run(kind: ErrorKind, message: impl Into<String>) -> Error {
    Error::new(kind, message).with_unsent(true)
}

/// The error of a request that its batch did not get to in time.
pub fn expired() -> Error {
    not_run(ErrorKind::Timeout, "the batch expired before this request ran")
}

/// The error of a request that a cancellation kept from running.
pub fn cancelled() -> Error {
    not_run(ErrorKind::Cancelled, "the batch was cancelled before this request ran")
}

/// The error for a host that has no batch API, or one of its own kind.
pub fn refuse_host(name: &str) -> Error {
    let message = format!(
        "batches are not supported on `{name}`; use `claude`, `openai` or `openai-chat` with the \
         vendor's own API"
    );
    Error::new(ErrorKind::Unsupported, message)
}

/// A provider's way to its vendor's batches.
pub struct BatchApi {
    pub(crate) http: Connection,
    pub(crate) service: Box<dyn Service>,
}

impl BatchApi {
    /// `depth` is how many segments of the endpoint's path lie below the root of the API.
    pub fn new(endpoint: &Endpoint, depth: usize, service: impl Service) -> Self {
        Self { http: Connection::new(endpoint, depth), service: Box::new(service) }
    }
}

debug_as!(BatchApi, |api, f| f.debug_tuple("BatchApi").field(&api.http).finish());
