//! Gives reqsign the provider's variables and connection settings, and the TLS stack's cryptography.

use std::{collections::HashMap, path::PathBuf, process::Stdio};

use agentkit_core::{Environment, http::HttpOptions, wire};
use aws_lc_rs::{digest, hmac, rand::SystemRandom, rsa::KeyPair, signature::RSA_PKCS1_SHA256};
use bytes::Bytes;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Env, Error, FileRead, HttpSend, Result,
    crypto::CryptoProvider,
};
use rustls_pki_types::{PrivatePkcs8KeyDer, pem::PemObject};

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
    async fn http_send(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
        let (status, headers, body) = wire::fetch(&self.0, request).await.map_err(|error| {
            Error::unexpected(error.message()).set_retryable(error.is_retryable())
        })?;
        let mut response = http::Response::builder().status(status).body(body.into())?;
        *response.headers_mut() = headers;
        Ok(response)
    }
}

#[derive(Debug)]
struct System;

impl FileRead for System {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        let unreadable = |fault: std::io::Error| {
            Error::config_invalid(format!("cannot read {path}: {fault}")).with_source(fault)
        };
        let bytes = tokio::fs::read(path).await.map_err(unreadable)?;
        Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
    }
}

impl CommandExecute for System {
    async fn command_execute(&self, program: &str, args: &[&str]) -> Result<CommandOutput> {
        let mut command = tokio::process::Command::new(program);
        let output = command.args(args).stdin(Stdio::null()).kill_on_drop(true).output().await;
        let output =
            output.map_err(|e| Error::config_invalid(format!("cannot run {program}: {e}")))?;
        let status = output.status.code().unwrap_or(-1);
        Ok(CommandOutput { status, stdout: output.stdout, stderr: output.stderr })
    }
}

impl CryptoProvider for System {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        sized(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        sized(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }

    fn rsa_pkcs1v15_sha256_sign(&self, pem: &[u8], message: &[u8]) -> Result<Vec<u8>> {
        let invalid = || Error::credential_invalid("the private key is not an RSA key in PKCS #8");
        let der = PrivatePkcs8KeyDer::from_pem_slice(pem).map_err(|_| invalid())?;
        let key = KeyPair::from_pkcs8(der.secret_pkcs8_der()).map_err(|_| invalid())?;
        let mut signature = vec![0; key.public_modulus_len()];
        let signed = key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), message, &mut signature);
        signed.map(|()| signature).map_err(|_| invalid())
    }
}

fn sized<const N: usize>(hash: impl AsRef<[u8]>) -> Result<[u8; N]> {
    hash.as_ref().try_into().map_err(|_| Error::unexpected("a hash has the wrong length"))
}
