//! SigV4, with AWS's standard chain of credentials.

use std::time::SystemTime;

use async_trait::async_trait;
use aws_lc_rs::digest;
use futures::FutureExt;
use reqsign_aws_v4::{
    AssumeRoleWithWebIdentityCredentialProvider, Credential, DefaultCredentialProvider,
    ECSCredentialProvider, IMDSv2CredentialProvider, PercentEncodingMode,
    ProcessCredentialProvider, RequestSigner, SharedConfig,
};
use reqsign_core::{Context, FileRead, ProvideCredentialDyn, SignRequest};

use super::context::{self, expiry, failure, none_found};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::provider::environment::Environment;
use crate::provider::http::credentials::{Expiring, Signer, Unsigned};
use crate::provider::http::options::{BaseUrl, HttpOptions};

const ADDED_HEADERS: [&str; 4] =
    ["authorization", "x-amz-content-sha256", "x-amz-date", "x-amz-security-token"];
/// A profile that exists has one of these.
const PROFILE_SETTINGS: [&str; 6] = [
    "aws_access_key_id",
    "credential_process",
    "region",
    "role_arn",
    "sso_session",
    "sso_start_url",
];
const NO_CREDENTIALS: &str = "there are no AWS credentials; set AWS_BEARER_TOKEN_BEDROCK, \
    AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the machine a role";

struct SigV4 {
    context: Context,
    signer: RequestSigner,
    credential: Expiring<Credential>,
    asks_instance: bool,
}

/// The region of the profile, if it has one.
pub(super) fn profile_region(environment: &Environment) -> Result<Option<String>> {
    let context = context::new(environment.clone(), HttpOptions::new()).with_file_read(Blocking);
    let profile = SharedConfig::new().load(&context).now_or_never().transpose();
    let profile = profile.map_err(|fault| Error::config(format!("the AWS profile: {fault}")))?;
    Ok(profile.and_then(|profile| profile.region().map(str::to_owned)))
}

/// Reads files at once, since a provider is built outside any runtime.
#[derive(Debug)]
struct Blocking;

impl FileRead for Blocking {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        context::file_content(path, std::fs::read(path))
    }
}

/// `http` with a signer for Bedrock at `url`.
pub(crate) fn sign(
    environment: &Environment,
    http: HttpOptions,
    url: &BaseUrl,
    region: &str,
    mantle: bool,
) -> HttpOptions {
    let signer = RequestSigner::new(if mantle { "bedrock-mantle" } else { "bedrock" }, region);
    let signer = SigV4 {
        context: context::new(environment.clone(), http.clone()),
        signer: signer.with_percent_encoding_mode(PercentEncodingMode::Double),
        credential: Expiring::default(),
        // A server on this machine is usually a test's, which must not get the machine's role.
        asks_instance: !url.is_loopback()
            || environment.get("AWS_EC2_METADATA_SERVICE_ENDPOINT").is_some(),
    };
    http.signer(signer)
}

impl SigV4 {
    /// The sources are asked one by one, because reqsign's own chain passes over one that fails,
    /// and would then act under the next one's identity.
    async fn find_credential(&self) -> Result<(Credential, SystemTime)> {
        let configured = DefaultCredentialProvider::builder().no_web_identity().no_process();
        let sources: [(&str, &dyn ProvideCredentialDyn<Credential = Credential>); 4] = [
            ("the AWS profile", &configured.no_ecs().no_imds().build()),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", &AssumeRoleWithWebIdentityCredentialProvider::new()),
            ("the AWS profile's `credential_process`", &ProcessCredentialProvider::new()),
            ("the container's credential server", &ECSCredentialProvider::new()),
        ];
        self.check_profile().await?;
        let with_expiry = |found: Credential| {
            let expires_at = expiry(found.expires_in);
            (found, expires_at)
        };
        for (name, source) in sources {
            let found = source.provide_credential_dyn(&self.context).await;
            if let Some(found) = found.map_err(|fault| failure(name, &fault))? {
                return Ok(with_expiry(found));
            }
        }
        let mut found = None;
        if self.asks_instance {
            let asked = IMDSv2CredentialProvider::new().provide_credential_dyn(&self.context).await;
            found = asked.map_err(|fault| none_found(NO_CREDENTIALS, &fault))?;
        }
        found.map(with_expiry).ok_or_else(|| Error::new(ErrorKind::Auth, NO_CREDENTIALS))
    }

    /// A mistyped profile must not end in the machine's role.
    async fn check_profile(&self) -> Result<()> {
        let (Some(name), None) =
            (self.context.env_var("AWS_PROFILE"), self.context.env_var("AWS_ACCESS_KEY_ID"))
        else {
            return Ok(());
        };
        let profile = SharedConfig::new().load(&self.context).await;
        let profile = profile.map_err(|fault| failure("the AWS profile", &fault))?;
        if name == "default" || PROFILE_SETTINGS.iter().any(|key| profile.get(key).is_some()) {
            return Ok(());
        }
        let message = format!("AWS_PROFILE names `{name}`, which is not in the AWS config files");
        Err(Error::new(ErrorKind::Auth, message))
    }
}

#[async_trait]
impl Signer for SigV4 {
    async fn sign(&self, request: &Unsigned<'_>) -> Result<Vec<(String, String)>> {
        let credential = self.credential.get(|| self.find_credential()).await?;
        let unsignable = |fault: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Auth, format!("the request cannot be signed for AWS: {fault}"))
        };
        let mut hash = digest::Context::new(&digest::SHA256);
        request.body().for_each(|piece| hash.update(piece));
        let mut head = http::Request::builder().method(request.method()).uri(request.url());
        // A proxy may change other headers, which would break the signature.
        for (name, value) in request.headers() {
            if name == "content-type" || name.starts_with("anthropic-") || name.starts_with("x-amz")
            {
                head = head.header(name, value);
            }
        }
        let head = head.header("x-amz-content-sha256", hex::encode(hash.finish())).body(());
        let (mut head, ()) = head.map_err(|fault| unsignable(&fault))?.into_parts();
        let signed = self.signer.sign_request(&self.context, &mut head, Some(&credential), None);
        signed.await.map_err(|fault| unsignable(&fault))?;
        let added = ADDED_HEADERS.into_iter().filter_map(|name| {
            Some((name.to_owned(), head.headers.get(name)?.to_str().ok()?.to_owned()))
        });
        Ok(added.collect())
    }
}
