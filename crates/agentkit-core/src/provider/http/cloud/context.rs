//! Gives reqsign the provider's variables and connection settings, and the TLS stack's cryptography.

use std::{collections::HashMap, path::PathBuf, process::Stdio, time::Duration, time::SystemTime};

use aws_lc_rs::{digest, hmac, rand::SystemRandom, rsa::KeyPair, signature::RSA_PKCS1_SHA256};
use bytes::Bytes;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Env, Error as SignError, FileRead, HttpSend,
    Result as SignResult, crypto::CryptoProvider, time::Timestamp,
};
use reqwest::{Client, Request, header::HeaderMap, redirect::Policy};
use rustls_pki_types::{PrivatePkcs8KeyDer, pem::PemObject};

use crate::data::{error, error::Error, error::ErrorKind, error::Result};
use crate::provider::environment::Environment;
use crate::provider::http::{client, options::BaseUrl, options::HttpOptions};

/// A context that sees only the variables of `environment`, never the process's.
pub(super) fn new(environment: Environment, http: HttpOptions) -> Context {
    let context = Context::new().with_env(Variables(environment)).with_http_send(Http(http));
    context.with_file_read(System).with_command_execute(System).with_crypto(System)
}

#[derive(Debug)]
struct Variables(Environment);

impl Env for Variables {
    fn var(&self, name: &str) -> Option<String> {
        self.0.get(name).map(str::to_owned)
    }

    fn vars(&self) -> HashMap<String, String> {
        self.0.names().filter_map(|name| Some((name.to_owned(), self.var(name)?))).collect()
    }

    fn home_dir(&self) -> Option<PathBuf> {
        self.0.get(if cfg!(windows) { "USERPROFILE" } else { "HOME" }).map(PathBuf::from)
    }
}

#[derive(Debug)]
struct Http(HttpOptions);

impl HttpSend for Http {
    async fn http_send(&self, request: http::Request<Bytes>) -> SignResult<http::Response<Bytes>> {
        let (status, headers, body) = fetch(&self.0, request).await.map_err(|error| {
            SignError::unexpected(error.message()).set_retryable(error.is_retryable())
        })?;
        let mut response = http::Response::builder().status(status).body(body.into())?;
        *response.headers_mut() = headers;
        Ok(response)
    }
}

#[derive(Debug)]
struct System;

impl FileRead for System {
    async fn file_read(&self, path: &str) -> SignResult<Vec<u8>> {
        file_content(path, tokio::fs::read(path).await)
    }
}

/// What was `read` from `path`, without a byte order mark.
pub(super) fn file_content(path: &str, read: std::io::Result<Vec<u8>>) -> SignResult<Vec<u8>> {
    let unreadable = |fault: std::io::Error| {
        SignError::config_invalid(format!("cannot read {path}: {fault}")).with_source(fault)
    };
    let bytes = read.map_err(unreadable)?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

impl CommandExecute for System {
    async fn command_execute(&self, program: &str, args: &[&str]) -> SignResult<CommandOutput> {
        let mut command = tokio::process::Command::new(program);
        let output = command.args(args).stdin(Stdio::null()).kill_on_drop(true).output().await;
        let output =
            output.map_err(|e| SignError::config_invalid(format!("cannot run {program}: {e}")))?;
        let status = output.status.code().unwrap_or(-1);
        Ok(CommandOutput { status, stdout: output.stdout, stderr: output.stderr })
    }
}

impl CryptoProvider for System {
    fn sha1(&self, input: &[u8]) -> SignResult<[u8; 20]> {
        sized(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> SignResult<[u8; 32]> {
        sized(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> SignResult<[u8; 20]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> SignResult<[u8; 32]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }

    fn rsa_pkcs1v15_sha256_sign(&self, pem: &[u8], message: &[u8]) -> SignResult<Vec<u8>> {
        let invalid =
            || SignError::credential_invalid("the private key is not an RSA key in PKCS #8");
        let der = PrivatePkcs8KeyDer::from_pem_slice(pem).map_err(|_| invalid())?;
        let key = KeyPair::from_pkcs8(der.secret_pkcs8_der()).map_err(|_| invalid())?;
        let mut signature = vec![0; key.public_modulus_len()];
        let signed = key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), message, &mut signature);
        signed.map(|()| signature).map_err(|_| invalid())
    }
}

fn sized<const N: usize>(hash: impl AsRef<[u8]>) -> SignResult<[u8; N]> {
    hash.as_ref().try_into().map_err(|_| SignError::unexpected("a hash has the wrong length"))
}

const TIMEOUT: Duration = Duration::from_secs(30);
/// Outside a cloud, nothing answers at a metadata service's address.
const METADATA_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_BYTES: usize = 1 << 20;

/// Sends `request` once, with the proxy and certificates of `options` but none of its headers, and
/// gives the status, headers and body. A plain `http` URL is a metadata service, which no proxy
/// can reach.
///
/// # Errors
/// `Transport` if the exchange fails or takes over 30 seconds; `LimitExceeded` beyond 1 MiB.
async fn fetch(
    options: &HttpOptions,
    request: impl TryInto<Request>,
) -> Result<(u16, HeaderMap, Vec<u8>)> {
    let mut request: Request =
        request.try_into().map_err(|_| Error::config("a credential server's URL is not valid"))?;
    let url = BaseUrl(request.url().clone());
    let broken = |fault: reqwest::Error| {
        let fault = error::chain(&fault.without_url());
        Error::new(ErrorKind::Transport, format!("the request to {url:?} failed: {fault}"))
    };
    let client = if url.0.scheme() == "http" {
        let direct = Client::builder().no_proxy().tls_certs_only([]).redirect(Policy::none());
        direct.connect_timeout(METADATA_CONNECT_TIMEOUT).build().map_err(broken)?
    } else {
        client::build(&url, options)?
    };
    *request.timeout_mut() = Some(TIMEOUT);
    let mut response = client.execute(request).await.map_err(broken)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(broken)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_BYTES {
            let message = format!("{url:?} answered with over {MAX_BYTES} bytes");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
    }
    Ok((response.status().as_u16(), std::mem::take(response.headers_mut()), body))
}

/// Credentials that name no expiry are read again after this, since their file can be replaced.
const ASSUMED_LIFE: Duration = Duration::from_secs(900);

pub(super) fn expiry(stated: Option<Timestamp>) -> SystemTime {
    stated.map_or_else(|| SystemTime::now() + ASSUMED_LIFE, Timestamp::as_system_time)
}

/// The error for credentials that `source` should have given. The fault's own causes are left out,
/// because a parser's message can quote a secret.
pub(super) fn failure(source: &str, fault: &SignError) -> Error {
    let kind = if fault.is_retryable() { ErrorKind::Transport } else { ErrorKind::Auth };
    Error::new(kind, format!("{source} gave no credentials: {fault}"))
}

/// The error for a machine whose metadata service, the last source, has failed too.
pub(super) fn none_found(advice: &str, fault: &SignError) -> Error {
    let message = format!("{advice}. The metadata service gave none: {fault}");
    Error::new(ErrorKind::Auth, message).with_retryable(fault.is_retryable())
}
