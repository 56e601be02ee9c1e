//! Whether a connection to a database is encrypted, and whom it trusts.

use std::path::PathBuf;
use std::sync::Arc;

use hopgate_formats::{OptionReader, invalid};
use hopgate_types::{Result, SqlError, parse_bool};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::crypto::{
    WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature,
};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

pub(crate) const HINT: &str = "See the options 'ssl-mode' and 'ssl-ca'.";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TlsMode {
    Disabled,
    Preferred,
    Required,
    /// TLS is required, and both the certificate and the host name are verified.
    Verified,
}

#[derive(Debug, Clone)]
pub(crate) struct DatabaseTls {
    pub(crate) mode: TlsMode,
    /// A PEM file of certificate authorities. If there is none, the system's are trusted.
    authority: Option<PathBuf>,
}

/// Parses a TLS mode, under MySQL's, MariaDB's or Postgres's name for it.
fn mode(key: &str, value: &str) -> Result<TlsMode> {
    Ok(match value.to_lowercase().replace('_', "-").as_str() {
        "disabled" | "disable" => TlsMode::Disabled,
        "preferred" | "prefer" | "allow" => TlsMode::Preferred,
        "required" | "require" | "trust" => TlsMode::Required,
        "verify-identity" | "verify-full" | "verify-ca" => TlsMode::Verified,
        _ => {
            return Err(invalid(format!("invalid value for \"{key}\": \"{value}\""))
                .with_hint("It can be disabled, preferred, required or verify-identity."));
        }
    })
}

impl DatabaseTls {
    /// Reads the table's options and the `parameters` of a JDBC driver. The strictest mode wins.
    pub(crate) fn new<'a, 'g: 'a>(
        options: &OptionReader<'g>,
        parameters: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self> {
        let own =
            ["ssl-mode", "ssl-ca"].into_iter().filter_map(|key| Some::<(&'a str, &'a str)>((key, options.get(key)?)));
        let (mut strictest, mut authority) = (None, None);
        for (key, value) in own.chain(parameters) {
            let flag = |on, off| parse_bool(key, value).map(|is_on| if is_on { Some(on) } else { off });
            strictest = strictest.max(match key {
                "ssl-mode" | "sslMode" | "sslmode" => Some(mode(key, value)?),
                "ssl" => flag(TlsMode::Verified, Some(TlsMode::Disabled))?,
                "useSSL" => flag(TlsMode::Preferred, Some(TlsMode::Disabled))?,
                "requireSSL" => flag(TlsMode::Required, None)?,
                "verifyServerCertificate" => flag(TlsMode::Verified, None)?,
                "ssl-ca" | "sslrootcert" | "serverSslCert" => {
                    authority = Some(value.into());
                    Some(TlsMode::Verified)
                }
                other => return Err(SqlError::unsupported(format!("the JDBC parameter \"{other}\""))),
            });
        }
        Ok(Self { mode: strictest.unwrap_or(TlsMode::Preferred), authority })
    }

    /// The certificates to trust. It blocks.
    pub(crate) fn roots(&self) -> Result<Vec<CertificateDer<'static>>> {
        let all = match &self.authority {
            None => rustls_native_certs::load_native_certs().certs,
            Some(path) => CertificateDer::pem_file_iter(path)
                .and_then(Iterator::collect)
                .map_err(|error| invalid(format!("could not read the certificates in {}: {error}", path.display())))?,
        };
        let sound: Vec<_> = all.into_iter().filter(|it| RootCertStore::empty().add(it.clone()).is_ok()).collect();
        if sound.is_empty() {
            Err(invalid("there is no certificate to verify the server's by").with_hint(HINT))
        } else {
            Ok(sound)
        }
    }

    pub(crate) fn connector(&self) -> Result<TlsConnector> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let config = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
        let config = config.map_err(SqlError::internal)?;
        let config = if self.mode == TlsMode::Verified {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(self.roots()?);
            config.with_root_certificates(roots)
        } else {
            config
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(AnyServer(provider.signature_verification_algorithms)))
        };
        Ok(Arc::new(config.with_no_client_auth()).into())
    }
}

/// Accepts any certificate. That protects against eavesdroppers, but not against one who impersonates the server.
#[derive(Debug)]
struct AnyServer(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        by: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, by, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        by: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, by, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
