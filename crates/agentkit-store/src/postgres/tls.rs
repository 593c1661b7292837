//! libpq's levels of certificate checking, on rustls.

use std::{
    fmt::Display,
    iter,
    path::{Path, PathBuf},
    sync::Arc,
};

use agentkit_core::{Error, Result};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    SupportedProtocolVersion,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{
        CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
        pem::PemObject,
    },
    server::ParsedCertificate,
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio_postgres_rustls::MakeRustlsConnect;
use webpki::RawPublicKeyEntity;
use x509_cert::{
    Certificate, TbsCertificate,
    der::{Decode, Encode},
};

use crate::{config, fault::Fault};

pub(super) struct Tls {
    pub(super) check: Check,
    /// The files of the client's certificate and key.
    pub(super) identity: Option<(PathBuf, PathBuf)>,
    pub(super) versions: Vec<&'static SupportedProtocolVersion>,
    /// Whether the handshake names the host (SNI).
    pub(super) send_name: bool,
}

/// What is checked of the server's certificate.
pub(super) enum Check {
    Nothing,
    Chain(PathBuf),
    ChainAndName(Roots),
}

pub(super) enum Roots {
    System,
    File(PathBuf),
}

impl Tls {
    /// Reads files, and so blocks.
    pub(super) fn connector(self) -> Result<MakeRustlsConnect> {
        // Named here, since a process that links two providers has no default one.
        let provider = Arc::new(crypto::aws_lc_rs::default_provider());
        let algorithms = provider.signature_verification_algorithms;
        let own = |trust| Arc::new(Verifier { trust, algorithms });
        let verifier: Arc<dyn ServerCertVerifier> = match self.check {
            Check::Nothing => own(None),
            Check::Chain(file) => own(Some(Trust::read(&file, false)?)),
            Check::ChainAndName(Roots::File(file)) => own(Some(Trust::read(&file, true)?)),
            Check::ChainAndName(Roots::System) => {
                Arc::new(rustls_platform_verifier::Verifier::new(Arc::clone(&provider)).map_err(
                    |error| {
                        config(format!(
                            "cannot load the system's roots: {error}; set sslrootcert=FILE"
                        ))
                    },
                )?)
            }
        };
        let builder = ClientConfig::builder_with_provider(Arc::clone(&provider))
            .with_protocol_versions(&self.versions)
            .map_err(|error| config(format!("cannot set up TLS: {error}")))?
            .dangerous()
            .with_custom_certificate_verifier(verifier);
        let mut client = match self.identity {
            None => builder.with_no_client_auth(),
            Some((certificate, key)) => {
                let identity = SingleCertAndKey::from(identity(&certificate, &key, &provider)?);
                builder.with_client_cert_resolver(Arc::new(identity))
            }
        };
        client.alpn_protocols = vec![b"postgresql".to_vec()];
        client.enable_sni = self.send_name;
        Ok(MakeRustlsConnect::new(client))
    }
}

/// Reads the client's certificate and key. rustls's own check that they match refuses version 1.
fn identity(certificate: &Path, key: &Path, provider: &CryptoProvider) -> Result<CertifiedKey> {
    // The parser's error would quote the file.
    let der = PrivateKeyDer::from_pem_file(key)
        .map_err(|_| unusable("sslkey", key, "it is not a readable, unencrypted PEM key"))?;
    let signer = provider.key_provider.load_private_key(der);
    let signer = signer.map_err(|error| unusable("sslkey", key, error))?;
    let chain = certificates("sslcert", certificate)?;
    let certified = chain.first().map(public_key).transpose();
    let certified = certified.map_err(|error| unusable("sslcert", certificate, error))?;
    if signer.public_key().is_some_and(|own| Some(own) != certified) {
        return Err(unusable("sslcert", certificate, "it does not belong to the key in sslkey"));
    }
    Ok(CertifiedKey::new(chain, signer))
}

/// Adds the cure to a failure to connect, where rustls only names it.
pub(super) fn advise(error: tokio_postgres::Error) -> Fault {
    let first: &dyn std::error::Error = &error;
    let mut causes = iter::successors(Some(first), |cause| cause.source());
    if !causes.any(|cause| cause.to_string().contains("UnsupportedCertVersion")) {
        return error.into();
    }
    "the server's certificate has X.509 version 1, whose chain cannot be checked; reissue it with \
     `openssl x509 -req -extfile FILE`, where FILE holds subjectAltName=DNS:HOST"
        .into()
}

fn certificates(parameter: &str, file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => {
            Err(unusable(parameter, file, "it has no PEM certificate"))
        }
        found => found.map_err(|error| unusable(parameter, file, error)),
    }
}

fn unusable(parameter: &str, file: &Path, reason: impl Display) -> Error {
    config(format!("cannot use {} as {parameter}: {reason}", file.display()))
}

#[derive(Debug)]
struct Trust {
    certificates: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    check_name: bool,
}

impl Trust {
    fn read(file: &Path, check_name: bool) -> Result<Self> {
        let certificates = certificates("sslrootcert", file)?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        if roots.is_empty() {
            return Err(unusable("sslrootcert", file, "none of its certificates is valid"));
        }
        Ok(Self { certificates, roots, check_name })
    }
}

/// Even with no `trust` it checks that the server holds its certificate's key, on which SCRAM's
/// channel binding rests.
#[derive(Debug)]
struct Verifier {
    trust: Option<Trust>,
    algorithms: WebPkiSupportedAlgorithms,
}

/// Unlike rustls, this reads the version 1 certificates that `openssl x509 -req` long made.
fn contents(certificate: &CertificateDer<'_>) -> Result<TbsCertificate, CertificateError> {
    let parsed = Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)?;
    Ok(parsed.tbs_certificate)
}

fn public_key(
    certificate: &CertificateDer<'_>,
) -> Result<SubjectPublicKeyInfoDer<'static>, CertificateError> {
    let key = contents(certificate)?.subject_public_key_info.to_der();
    Ok(key.map_err(|_| CertificateError::BadEncoding)?.into())
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trust) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        let parsed = || ParsedCertificate::try_from(certificate);
        if trust.certificates.contains(certificate) {
            // A self-signed certificate that is its own root, which rustls would refuse.
            let validity = contents(certificate)?.validity;
            if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
                return Err(CertificateError::NotValidYet.into());
            }
            if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
                return Err(CertificateError::Expired.into());
            }
        } else {
            let all = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(
                &parsed()?,
                &trust.roots,
                intermediates,
                now,
                all,
            )?;
        }
        if trust.check_name {
            verify_server_name(&parsed()?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if ParsedCertificate::try_from(certificate).is_ok() {
            return crypto::verify_tls12_signature(
                message,
                certificate,
                signature,
                &self.algorithms,
            );
        }
        // rustls checks a signature against a bare key only for TLS 1.3.
        let key = public_key(certificate)?;
        let key = RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
        let schemes =
            self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signature.scheme);
        let mut algorithms = schemes.flat_map(|(_, algorithms)| *algorithms);
        if algorithms.any(|it| key.verify_signature(*it, message, signature.signature()).is_ok()) {
            return Ok(HandshakeSignatureValid::assertion());
        }
        Err(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if ParsedCertificate::try_from(certificate).is_ok() {
            return crypto::verify_tls13_signature(
                message,
                certificate,
                signature,
                &self.algorithms,
            );
        }
        let key = public_key(certificate)?;
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
