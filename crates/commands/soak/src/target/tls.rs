//! TLS with X.509 certificates, laid out in a directory as libnbd, nbdkit and QEMU have them.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use super::OpenError;
use super::address::TlsOptions;

fn unusable(what: impl Display, cause: impl Display) -> OpenError {
    OpenError::Refused(format!(
        "cannot use {what} for TLS: {cause}. Check the URI's tls- parameters"
    ))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, OpenError> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    read.map_err(|cause| unusable(path.display(), cause))
}

/// Our side of a session that has not begun.
pub(super) fn client(options: &TlsOptions) -> Result<ClientConnection, OpenError> {
    #[allow(
        deprecated,
        reason = "it lacks only post-quantum key exchange, and what is sent is test patterns"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let trusting = Arc::new(Trusting(provider.signature_verification_algorithms));
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(|cause| unusable("the ciphers", cause))?;
    let dir = options.certificates.as_ref().map(Path::new);
    let builder = if options.verifies {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match dir {
            Some(dir) => certificates(&dir.join("ca-cert.pem"))?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        builder.with_root_certificates(roots)
    } else {
        builder.dangerous().with_custom_certificate_verifier(trusting)
    };
    let config = match dir.map(|dir| [dir.join("client-cert.pem"), dir.join("client-key.pem")]) {
        Some([chain, key]) if chain.try_exists()? => {
            let secret = PrivateKeyDer::from_pem_file(&key)
                .map_err(|cause| unusable(key.display(), cause))?;
            let config = builder.with_client_auth_cert(certificates(&chain)?, secret);
            config.map_err(|cause| unusable(key.display(), cause))?
        }
        _ => builder.with_no_client_auth(),
    };
    let name = ServerName::try_from(options.hostname.clone());
    let name = name.map_err(|cause| unusable(&options.hostname, cause))?;
    ClientConnection::new(Arc::new(config), name).map_err(|cause| unusable("the settings", cause))
}

/// What `tls-verify-peer=0` asks for: any certificate will do, if the server holds its key.
#[derive(Debug)]
struct Trusting(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for Trusting {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
