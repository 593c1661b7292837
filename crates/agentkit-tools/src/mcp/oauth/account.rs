//! One owner's sign-in to one server, from the link to the last refresh.

use std::{
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use agentkit_core::{Error, ErrorKind, Result, ToolContext, async_trait, json};
use reqwest::Url;
use rmcp::transport::auth::WWWAuthenticateParams;
use tokio::{sync::OwnedMutexGuard, time::timeout};

use super::{
    McpOAuth, SignInLink,
    protocol::{self, failed, parameter},
    records::{self, Grant, OpenLink, Record, now},
};
use crate::{
    mcp::{
        McpServer,
        account::{Account, SignInId},
        server::Address,
    },
    util::locked,
};

const LINK_LIFETIME: Duration = Duration::from_secs(600);
/// With discovery, a step is many requests of up to 30 s each.
const TIME_FOR_A_STEP: Duration = Duration::from_secs(60);
/// How often a waiting call looks whether another process has finished the sign-in.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(in crate::mcp) struct OAuthAccount {
    oauth: McpOAuth,
    server: String,
    url: String,
    /// It has the URL, so that a server that takes over a name does not get the name's token.
    key: String,
}

/// Completes the sign-in that `callback` answers, and returns its server's name.
pub(in crate::mcp) async fn finish(
    servers: impl Iterator<Item = &McpServer>,
    owners: &[String],
    callback: &str,
) -> Result<String> {
    let query = callback.split_once('?').map_or("", |(_, query)| query);
    let callback = Url::parse(&format!("callback:?{query}")).map_err(|e| failed(&e.to_string()))?;
    let accounts: Vec<_> = servers.filter_map(|server| OAuthAccount::new(server, owners)).collect();
    for account in accounts {
        let (server, callback) = (account.server.clone(), callback.clone());
        if uninterrupted(account.finish(callback)).await? {
            return Ok(server);
        }
    }
    let message = "this sign-in link has expired, was used already, or was made for another user";
    Err(Error::new(ErrorKind::InvalidRequest, message))
}

/// A code or a refresh token works once, so what it buys must reach the store even if the caller
/// goes away.
async fn uninterrupted<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.map_err(|_| failed("its task ended early"))?
}

async fn in_time<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = timeout(TIME_FOR_A_STEP, step).await;
    outcome.map_err(|_| failed("the authorisation server did not answer within 60 s"))?
}

impl OAuthAccount {
    /// `None` if owners do not sign in to this server.
    pub(in crate::mcp) fn new(server: &McpServer, owners: &[String]) -> Option<Self> {
        let (Some(oauth), Address::Url(url), None) =
            (&server.oauth, &server.address, &server.token)
        else {
            return None;
        };
        let mut headers = server.headers.iter().map(|(name, _)| name.trim());
        (!headers.any(|name| name.eq_ignore_ascii_case("authorization"))).then(|| Self {
            oauth: oauth.clone(),
            server: server.name.clone(),
            url: url.clone(),
            key: json!([owners, server.name, url]).to_string(),
        })
    }

    pub(in crate::mcp) async fn link(&self, challenge: Option<&str>) -> Result<String> {
        let _lock = self.lock().await;
        self.open_link(challenge, self.load().await?).await
    }

    pub(in crate::mcp) async fn sign_out(&self) -> Result<()> {
        let _lock = self.lock().await;
        self.save::<OpenLink>(None).await?;
        self.save::<Grant>(None).await
    }

    /// An open link is used again if it will do, since the user may be in the middle of it.
    async fn open_link(&self, challenge: Option<&str>, earlier: Option<Grant>) -> Result<String> {
        let wanted = self.parse(challenge.unwrap_or_default());
        let covers = |scopes: &[String]| {
            let mut wanted = wanted.scope.as_deref().unwrap_or_default().split_whitespace();
            wanted.all(|wanted| scopes.iter().any(|scope| scope == wanted))
        };
        if wanted.is_insufficient_scope() && earlier.as_ref().is_some_and(|it| covers(&it.scopes)) {
            let message = "the user's sign-in does not allow this (HTTP 403)";
            return Err(Error::new(ErrorKind::Auth, message));
        }
        let expires_at = now() + LINK_LIFETIME.as_secs();
        let open = self.load_link().await?.filter(|link| {
            link.registration.redirect_url == self.oauth.redirect_url
                && covers(&link.request.requested_scopes)
        });
        let link = match open {
            Some(link) => OpenLink { expires_at, ..link },
            None => {
                let earlier = earlier.as_ref();
                in_time(protocol::begin(&self.oauth, &self.url, challenge, earlier, expires_at))
                    .await?
            }
        };
        self.save(Some(&link)).await?;
        Ok(link.url)
    }

    fn parse(&self, challenge: &str) -> WWWAuthenticateParams {
        let parsed = Url::parse(&self.url).map(|url| WWWAuthenticateParams::parse(challenge, &url));
        parsed.unwrap_or_default()
    }

    /// Returns false if `callback` does not answer this account's link.
    async fn finish(self, callback: Url) -> Result<bool> {
        let _lock = self.lock().await;
        let state = parameter(&callback, "state");
        let link = self.load_link().await?;
        let Some(link) = link.filter(|link| state.as_ref() == Some(&link.request.csrf_token))
        else {
            return Ok(false);
        };
        let signed_in = async {
            let grant = in_time(protocol::exchange(&self.oauth, &link, &callback)).await?;
            self.save(Some(&grant)).await
        };
        // The link goes last, since a call that finds neither it nor a new grant gives up.
        let (signed_in, closed) = (signed_in.await, self.save::<OpenLink>(None).await);
        self.oauth.shared.on_finish.notify_waiters();
        signed_in.and(closed).map(|()| true)
    }

    async fn wait_for_sign_in(&self, refused: SignInId) -> Result<SignInId> {
        loop {
            let mut finished = pin!(self.oauth.shared.on_finish.notified());
            finished.as_mut().enable();
            let is_open = self.load::<OpenLink>().await?.is_some();
            match self.sign_in_id().await? {
                Some(id) if Some(id) != refused => return Ok(Some(id)),
                _ if !is_open => return Err(failed("it was refused, or could not be completed")),
                _ => drop(timeout(POLL_INTERVAL, finished).await),
            }
        }
    }

    async fn refresh(self, stale: String) -> Result<Option<String>> {
        let _lock = self.lock().await;
        let Some(old) = self.load::<Grant>().await? else { return Ok(None) };
        if old.access_token != stale {
            return Ok(Some(old.access_token));
        }
        let new = in_time(protocol::refresh(&self.oauth, &old)).await;
        // Meanwhile another process may have refreshed the token, or signed the owner in or out.
        let Some(stored) = self.load::<Grant>().await? else { return Ok(None) };
        match new {
            Ok(Some(new)) if new.id == stored.id => {
                self.save(Some(&new)).await?;
                Ok(Some(new.access_token))
            }
            _ if stored.access_token != stale => Ok(Some(stored.access_token)),
            // A refused grant stays, since that other process may be about to save its successor.
            outcome => outcome.map(|_| None),
        }
    }

    /// Keeps this process from making two links, or from spending a refresh token twice.
    async fn lock(&self) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = locked(&self.oauth.shared.locks);
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(&self.key).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(self.key.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    async fn load_link(&self) -> Result<Option<OpenLink>> {
        Ok(self.load().await?.filter(|link: &OpenLink| now() < link.expires_at))
    }

    async fn load<R: Record>(&self) -> Result<Option<R>> {
        records::load(&*self.oauth.store, &self.key).await
    }

    async fn save<R: Record>(&self, record: Option<&R>) -> Result<()> {
        records::save(&*self.oauth.store, &self.key, record).await
    }
}

#[async_trait]
impl Account for OAuthAccount {
    async fn token(&self) -> Result<Option<String>> {
        let Some(grant) = self.load::<Grant>().await? else { return Ok(None) };
        let is_due = grant.refresh_at.is_some_and(|at| at <= now());
        // If the refresh fails, the token may still work. If not, `renew` gives the cause.
        let new = if is_due { self.renew(&grant.access_token).await.ok().flatten() } else { None };
        Ok(new.or(Some(grant.access_token)))
    }

    async fn renew(&self, refused: &str) -> Result<Option<String>> {
        uninterrupted(self.clone().refresh(refused.into())).await
    }

    async fn sign_in_id(&self) -> Result<SignInId> {
        Ok(self.load().await?.map(|grant: Grant| grant.id))
    }

    async fn sign_in(
        &self,
        challenge: &str,
        refused: SignInId,
        context: &ToolContext,
    ) -> Result<SignInId> {
        let lock = self.lock().await;
        let url = match self.load::<Grant>().await? {
            Some(grant) if Some(grant.id) != refused => return Ok(Some(grant.id)),
            earlier => self.open_link(Some(challenge), earlier).await?,
        };
        drop(lock);
        let link = SignInLink { server: self.server.clone(), url, context: context.clone() };
        let sign_in = async {
            (self.oauth.show)(link).await?;
            self.wait_for_sign_in(refused).await
        };
        let outcome = timeout(LINK_LIFETIME, sign_in).await;
        outcome.map_err(|_| failed("the user did not complete it within 10 minutes"))?
    }
}
