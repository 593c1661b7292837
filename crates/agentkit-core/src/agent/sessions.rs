//! An agent's sessions: creating, finding, listing and removing them.

use super::{Agent, session::Session};
use crate::data::{error::Error, error::ErrorKind, error::Result, options::QueryOptions};
use crate::persist::{export::parse_export, manager::check_id, metadata, side};
use crate::storage::{ListedSession, SessionKey};
use crate::util::ids;

/// Part of a stored session's key, so it can never change.
const DEFAULT_SESSION_ID: &str = "default";

impl Agent {
    /// Creates a session with a new id. It keeps `options`, the model and the instructions.
    ///
    /// # Errors
    /// `Config` or `InvalidRequest` for bad options or unreadable workspace files; `Store`.
    pub async fn create_session(&self, options: QueryOptions) -> Result<Session> {
        let session = Session::handle(self, self.key(&ids::ulid())?);
        // The caller's task often goes on to hold a stream, and would keep this future's space.
        Box::pin(session.create(options)).await?;
        Ok(session)
    }

    /// Resumes the session with this id, or creates it with `options` if there is none.
    /// An id is any text of 1 to 512 bytes.
    ///
    /// # Errors
    /// As [`create_session`](Self::create_session) and [`resume_session`](Self::resume_session),
    /// less `SessionNotFound`.
    pub async fn open_session(&self, id: &str, options: QueryOptions) -> Result<Session> {
        let session = Session::handle(self, self.key(id)?);
        Box::pin(session.load_or_create(options)).await?;
        Ok(session)
    }

    /// Resumes a stored session, with its history, options and instructions.
    ///
    /// # Errors
    /// `SessionNotFound`; `Store` if the store fails or the session is damaged; `Unsupported` if a
    /// later release wrote something that this one must understand and does not.
    pub async fn resume_session(&self, id: &str) -> Result<Session> {
        let session = Session::handle(self, self.key(id)?);
        Box::pin(session.0.stored.load()).await?;
        Ok(session)
    }

    /// The session whose id is `default`. It is loaded or created when it is first used.
    pub fn default_session(&self) -> Session {
        Session::lazy(self, SessionKey::new(self.store_id(), DEFAULT_SESSION_ID))
    }

    /// Lists up to `limit` sessions, the most recently changed first. For the next page, pass the
    /// last row as `after`.
    ///
    /// # Errors
    /// `Store`; `Unsupported` if the store cannot list.
    pub async fn list_sessions(
        &self,
        after: Option<&ListedSession>,
        limit: usize,
    ) -> Result<Vec<ListedSession>> {
        self.check_owner()?;
        self.0.settings.sessions.store().list(self.store_id(), after, limit).await
    }

    /// A session's [metadata](Session::metadata) without loading its history, for a list of titles.
    /// It does not check that the session exists, so it can be that of one which release 0.1.0 deleted.
    ///
    /// # Errors
    /// `Store`.
    pub async fn session_metadata(
        &self,
        id: &str,
    ) -> Result<serde_json::Map<String, serde_json::Value>> {
        let stored = metadata::read(self.0.settings.sessions.store(), &self.key(id)?).await?;
        Ok(stored.map(|stored| stored.values).unwrap_or_default())
    }

    /// Deletes a session and its metadata, if it exists. Its forks stay whole. A turn that is running
    /// on it fails with `Conflict`, or is cancelled if it is detached.
    ///
    /// # Errors
    /// `Store`.
    pub async fn delete_session(&self, id: &str) -> Result<()> {
        let (sessions, key) = (&self.0.settings.sessions, self.key(id)?);
        side::delete_session(sessions.store(), &key).await?;
        sessions.detached.forget(&key);
        Ok(())
    }

    /// Stores what [`Session::export`] wrote as a session of this agent, under `id` or else under
    /// the id that it had.
    ///
    /// # Errors
    /// `InvalidRequest` if the JSON is not a whole export; `Unsupported` if it needs a later
    /// release; `Conflict` if the id is taken; `Store`.
    pub async fn import_session(&self, json: &str, id: Option<&str>) -> Result<Session> {
        let (exported_id, write, metadata) =
            parse_export(json).map_err(|error| match error.kind() {
                ErrorKind::Store => Error::invalid_request(error.message()),
                _ => error,
            })?;
        let key = self.key(id.unwrap_or(&exported_id))?;
        self.0.settings.sessions.store().write(&key, write).await?;
        let session = Session::handle(self, key);
        session.0.stored.inherit_metadata(metadata).await.map(|()| session)
    }

    fn key(&self, session_id: &str) -> Result<SessionKey> {
        self.check_owner()?;
        check_id("session", session_id)?;
        Ok(SessionKey::new(self.store_id(), session_id))
    }
}
