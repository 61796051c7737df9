//! TLS for NBD, with X.509 certificates in the directory layout that libnbd, nbdkit and QEMU use.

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

use super::address::TlsOptions;
use super::{OpenError, OpenResult};

fn tls_error(what: impl Display, cause: impl Display) -> OpenError {
    OpenError::Refused(format!(
        "cannot use {what} for TLS: {cause}. Check the URI's tls- parameters"
    ))
}

fn load_certificates(path: &Path) -> OpenResult<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    read.map_err(|cause| tls_error(path.display(), cause))
}

/// Creates the client's side of a TLS session, before its handshake.
pub(super) fn client(options: &TlsOptions) -> OpenResult<ClientConnection> {
    #[allow(
        deprecated,
        reason = "it lacks only post-quantum key exchange, and only test patterns are sent"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let any_cert = Arc::new(AnyCertVerifier(provider.signature_verification_algorithms));
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(|cause| tls_error("the ciphers", cause))?;
    let dir = options.certificates.as_ref().map(Path::new);
    let builder = if options.verifies_peer {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match dir {
            Some(dir) => load_certificates(&dir.join("ca-cert.pem"))?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        builder.with_root_certificates(roots)
    } else {
        builder.dangerous().with_custom_certificate_verifier(any_cert)
    };
    let config = match dir.map(|dir| [dir.join("client-cert.pem"), dir.join("client-key.pem")]) {
        Some([chain, key]) if chain.try_exists()? => {
            let secret = PrivateKeyDer::from_pem_file(&key)
                .map_err(|cause| tls_error(key.display(), cause))?;
            let config = builder.with_client_auth_cert(load_certificates(&chain)?, secret);
            config.map_err(|cause| tls_error(key.display(), cause))?
        }
        _ => builder.with_no_client_auth(),
    };
    let name = ServerName::try_from(options.hostname.clone());
    let name = name.map_err(|cause| tls_error(&options.hostname, cause))?;
    ClientConnection::new(Arc::new(config), name).map_err(|cause| tls_error("the settings", cause))
}

/// The verifier for `tls-verify-peer=0`, which accepts any certificate whose key the server holds.
#[derive(Debug)]
struct AnyCertVerifier(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertVerifier {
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
