//! Base URLs.

use reqwest::Url;

use crate::data::{error::Error, error::Result};

/// A checked `http` or `https` URL. `Debug` leaves out its query, which can hold a key.
#[derive(Clone, PartialEq, Eq)]
pub struct BaseUrl(pub(super) Url);

impl BaseUrl {
    /// Parses a URL such as `http://127.0.0.1:8080` or `https://example.com/v1/?api-version=1`.
    ///
    /// # Errors
    /// `Config` if it is not an `http` or `https` URL, or holds a user name or password.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let fault = match Url::parse(text) {
            Ok(url) if !matches!(url.scheme(), "http" | "https") => {
                "it does not begin with http:// or https://".to_owned()
            }
            Ok(url) if !url.username().is_empty() || url.password().is_some() => {
                "it holds a user name or password, which belong in the key or a header".to_owned()
            }
            Ok(url) => return Ok(Self(url)),
            Err(fault) => fault.to_string(),
        };
        let without_login = text.rsplit('@').next().unwrap_or_default();
        let shown = without_login.split('?').next().unwrap_or_default();
        Err(Error::config(format!(
            "the base URL `{shown}` is not usable: {fault}; write it like http://127.0.0.1:8080"
        )))
    }

    /// The host, with the port if that is not the scheme's default.
    pub fn host(&self) -> String {
        let host = self.0.host_str().unwrap_or_default();
        self.0.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"))
    }

    /// The path without a final slash; empty for a bare host.
    pub fn path(&self) -> &str {
        self.0.path().trim_end_matches('/')
    }

    /// This URL with `suffix`, such as `/v1/messages`, added to its path. The query stays.
    #[must_use]
    pub fn join(&self, suffix: &str) -> Self {
        let mut url = self.0.clone();
        url.set_path(&format!("{}{suffix}", self.path()));
        Self(url)
    }

    /// Whether the host is this machine.
    #[doc(hidden)]
    pub fn is_loopback(&self) -> bool {
        let host = self.0.host_str().unwrap_or_default().trim_matches(['[', ']']);
        host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
    }
}

debug_as!(BaseUrl, |url, f| write!(f, "{}://{}{}", url.0.scheme(), url.host(), url.path()));
