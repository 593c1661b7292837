//! Access tokens from Google's application default credentials.

use std::{path::PathBuf, time::SystemTime};

use async_trait::async_trait;
use reqsign_core::{Context, ProvideCredential};
use reqsign_google::{
    AuthorizedUserCredentialProvider, Credential, ServiceAccountTokenCredentialProvider,
    StaticCredentialProvider, VmMetadataCredentialProvider,
};
use serde_json::Value;

use super::context::{self, expiry, failure, none_found};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::provider::environment::Environment;
use crate::provider::http::credentials::{Expiring, Signer, Unsigned};
use crate::provider::http::options::{BaseUrl, HttpOptions};

const TOKEN_URL: &str = "https://oauth2.googleapis.com/token";
const NO_CREDENTIALS: &str = "there are no Google credentials; run `gcloud auth \
    application-default login`, set GOOGLE_APPLICATION_CREDENTIALS, or give the machine a service \
    account";

struct AccessTokens {
    context: Context,
    environment: Environment,
    token: Expiring<String>,
    asks_instance: bool,
}

/// `http` with a signer for Vertex at `url`.
pub(crate) fn sign(environment: &Environment, http: HttpOptions, url: &BaseUrl) -> HttpOptions {
    let signer = AccessTokens {
        context: context::new(environment.clone(), http.clone()),
        environment: environment.clone(),
        token: Expiring::default(),
        // A server on this machine is usually a test's, which must not get the machine's token.
        asks_instance: !url.is_loopback() || environment.get("GCE_METADATA_HOST").is_some(),
    };
    http.signer(signer)
}

impl AccessTokens {
    /// A file that fails is an error. reqsign's own chain would pass over it, and then act as the
    /// machine's service account.
    async fn fetch(&self) -> Result<(String, SystemTime)> {
        let found = match self.credentials_file().await {
            Some(path) => self.exchange(&path).await.map_err(|fault| failure(&path, &fault))?,
            None if self.asks_instance => {
                let asked =
                    VmMetadataCredentialProvider::new().provide_credential(&self.context).await;
                asked.map_err(|fault| none_found(NO_CREDENTIALS, &fault))?
            }
            None => None,
        };
        let token = found.and_then(|credential| credential.token);
        let token = token.ok_or_else(|| Error::new(ErrorKind::Auth, NO_CREDENTIALS))?;
        Ok((token.access_token, expiry(token.expires_at)))
    }

    /// The file that the user names, else gcloud's if it exists.
    async fn credentials_file(&self) -> Option<String> {
        if let Some(path) = self.environment.get("GOOGLE_APPLICATION_CREDENTIALS") {
            return Some(path.to_owned());
        }
        let under = |name, rest| Some(PathBuf::from(self.environment.get(name)?).join(rest));
        let usual = if cfg!(windows) {
            under("APPDATA", "gcloud")
        } else {
            under("HOME", ".config/gcloud")
        };
        let path = under("CLOUDSDK_CONFIG", "").or(usual)?;
        let path = path.join("application_default_credentials.json");
        let exists = tokio::fs::try_exists(&path).await.unwrap_or(true);
        exists.then(|| path.to_string_lossy().into_owned())
    }

    /// Gets a token for a credentials file of any type, at the token server that the file names.
    async fn exchange(&self, path: &str) -> reqsign_core::Result<Option<Credential>> {
        let invalid =
            |_| reqsign_core::Error::config_invalid("it is not a credentials file in JSON");
        let text = self.context.file_read_as_string(path).await?;
        let file: Value = serde_json::from_str(&text).map_err(invalid)?;
        let token_url = file["token_uri"].as_str().unwrap_or(TOKEN_URL);
        let source = StaticCredentialProvider::new(&text);
        match file["type"].as_str() {
            Some("authorized_user") => {
                let user = serde_json::from_str(&text).map_err(invalid)?;
                let user = AuthorizedUserCredentialProvider::new(user).with_token_uri(token_url)?;
                user.provide_credential(&self.context).await
            }
            Some("service_account") => {
                let account = ServiceAccountTokenCredentialProvider::from_provider(source);
                account.with_token_uri(token_url)?.provide_credential(&self.context).await
            }
            _ => source.provide_credential(&self.context).await,
        }
    }
}

#[async_trait]
impl Signer for AccessTokens {
    async fn sign(&self, _: &Unsigned<'_>) -> Result<Vec<(String, String)>> {
        let token = self.token.get(|| self.fetch()).await?;
        Ok(vec![("authorization".into(), format!("Bearer {token}"))])
    }
}
