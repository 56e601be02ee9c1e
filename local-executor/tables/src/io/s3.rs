//! An object or prefix in an S3 bucket, and the client for it, built from options and `AWS_*` variables.

use std::sync::Arc;
use std::time::Duration;

use hopgate_types::{Result, SqlError, SqlState, parse_bool};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};
use url::{Host, Url};

use super::slow_down::PatientConnector;

#[derive(Clone)]
pub struct S3Object {
    pub bucket: Arc<str>,
    pub store: Arc<dyn ObjectStore>,
    pub path: Path,
    /// Whether requests are unsigned, because the server's credentials are withheld and no others were given.
    pub is_anonymous: bool,
}

impl std::fmt::Display for S3Object {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "s3://{}/{}", self.bucket, self.path)
    }
}

/// Prints only the URL, since the store's own `Debug` would show its keys.
impl std::fmt::Debug for S3Object {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

fn invalid(message: impl Into<String>) -> SqlError {
    SqlState::InvalidParameterValue.error(message)
}

fn endpoint_of(builder: &AmazonS3Builder) -> Option<String> {
    builder.get_config_value(&Key::S3Endpoint).or_else(|| builder.get_config_value(&Key::Endpoint))
}

fn is_amazons(host: &str) -> bool {
    host.strip_suffix(".amazonaws.com")
        .is_some_and(|rest| rest.split('.').take(2).any(|it| it == "s3") || rest.ends_with(".vpce"))
}

/// A builder configured from the `AWS_*` variables, with or without the server's credentials.
fn from_variables(has_credentials: bool) -> AmazonS3Builder {
    let variables = std::env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str().filter(|it| it.starts_with("AWS_"))?.to_ascii_lowercase();
        Some((name.parse::<Key>().ok()?, value.into_string().ok()?))
    });
    variables
        .filter(|(key, _)| has_credentials || !matches!(key, Key::AccessKeyId | Key::SecretAccessKey | Key::Token))
        .fold(AmazonS3Builder::new(), |builder, (key, value)| builder.with_config(key, value))
}

/// Puts the bucket into the endpoint's host name for virtual-hosted-style requests, as `object_store` expects.
fn with_endpoint(builder: AmazonS3Builder, bucket: &str) -> Result<AmazonS3Builder> {
    let Some(endpoint) = endpoint_of(&builder) else { return Ok(builder) };
    let is_fit = |it: &Url| matches!(it.scheme(), "http" | "https") && it.username().is_empty();
    let mut url = Url::parse(&endpoint)
        .ok()
        .filter(is_fit)
        .ok_or_else(|| invalid("the S3 endpoint must be a URL such as https://host:9000, with no login in it"))?;
    let style = builder.get_config_value(&Key::VirtualHostedStyleRequest).unwrap_or_default();
    match url.host().map(|it| it.to_owned()) {
        _ if !parse_bool("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", &style)? => return Ok(builder),
        Some(Host::Domain(host)) if host.starts_with(&format!("{bucket}.")) => {}
        Some(Host::Domain(host)) => {
            url.set_host(Some(&format!("{bucket}.{host}"))).map_err(|it| invalid(it.to_string()))?
        }
        // A bucket name cannot prefix an IP address, so use the path style, as Amazon's own clients do.
        _ => return Ok(builder.with_virtual_hosted_style_request(false)),
    }
    Ok(builder.with_config(Key::S3Endpoint, url.as_str().trim_end_matches('/')))
}

impl S3Object {
    /// Reads `//bucket/prefix`. What the settings leave open comes from the usual `AWS_*` variables.
    pub(super) fn parse<'a>(text: &str, setting: &dyn Fn(&str) -> Option<&'a str>) -> Result<Option<Self>> {
        let text = text.trim_start_matches('/');
        let (bucket, prefix) = text.split_once('/').unwrap_or((text, ""));
        let is_bucket =
            !bucket.is_empty() && bucket.bytes().all(|it| it.is_ascii_alphanumeric() || b".-_".contains(&it));
        let Some(path) = Path::parse(prefix).ok().filter(|_| is_bucket) else { return Ok(None) };

        let retries = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(5), ..RetryConfig::default() };
        // A session token is sent with each request, so it may go only to the server's own endpoint or to Amazon.
        let (server, has_keys) = (from_variables(true), setting("s3.access-key").is_some());
        let is_foreign = setting("s3.endpoint").is_some_and(|given| {
            endpoint_of(&server).is_none_or(|own| own.trim_end_matches('/') != given.trim_end_matches('/'))
                && !Url::parse(given).is_ok_and(|it| it.scheme() == "https" && it.domain().is_some_and(is_amazons))
        });
        let is_session =
            server.get_config_value(&Key::Token).is_some() || server.get_config_value(&Key::AccessKeyId).is_none();
        let is_anonymous = is_foreign && is_session && !has_keys;
        let has_own = is_anonymous || has_keys && (is_session || setting("s3.secret-key").is_some());
        let mut builder = from_variables(!has_own).with_bucket_name(bucket).with_retry(retries).with_allow_http(true);
        builder = builder.with_http_connector(PatientConnector);
        if is_anonymous {
            builder = builder.with_skip_signature(true);
        }
        builder = builder.with_config(Key::Client(ClientConfigKey::ConnectTimeout), "3s");
        builder = builder.with_config(Key::Client(ClientConfigKey::Timeout), "15s");
        for (option, key) in [
            ("s3.endpoint", Key::S3Endpoint),
            ("s3.region", Key::Region),
            ("s3.access-key", Key::AccessKeyId),
            ("s3.secret-key", Key::SecretAccessKey),
            ("s3.session-token", Key::Token),
        ] {
            builder = setting(option).into_iter().fold(builder, |builder, value| builder.with_config(key, value));
        }
        if let Some(value) = setting("s3.path.style.access") {
            builder = builder.with_virtual_hosted_style_request(!parse_bool("s3.path.style.access", value)?);
        }
        let builder = with_endpoint(builder, bucket)?;
        // These values go into HTTP headers, where other characters would make the client panic.
        let is_plain =
            |key| builder.get_config_value(&key).is_none_or(|it| it.bytes().all(|byte| byte.is_ascii_graphic()));
        if ![Key::Endpoint, Key::S3Endpoint, Key::Region, Key::AccessKeyId, Key::Token].into_iter().all(is_plain) {
            return Err(invalid("the S3 endpoint, region, access key and token must be ASCII, with no spaces"));
        }
        let store = builder.build().map_err(|error| invalid(format!("invalid options for S3: {error}")))?;
        Ok(Some(Self { bucket: bucket.into(), store: Arc::new(store), path, is_anonymous }))
    }

    pub(super) fn join(&self, name: &str) -> Self {
        let whole = format!("{}/{name}", self.path);
        Self { path: Path::parse(&whole).unwrap_or_else(|_| whole.into()), ..self.clone() }
    }

    pub(super) fn url(&self) -> Result<Url> {
        let mut url = Url::parse(&format!("s3://{}/", self.bucket)).map_err(SqlError::internal)?;
        let segments = url.path_segments_mut().map_err(|()| SqlError::internal("a bucket's URL has no path"));
        segments?.clear().extend(self.path.parts().map(|it| it.as_ref().to_owned())).push("");
        Ok(url)
    }

    /// Names the object in the error of an operation on it.
    pub fn on<T>(&self, doing: &str, result: object_store::Result<T>) -> Result<T> {
        let hint = || {
            "Give 's3.access-key' and 's3.secret-key'. The server's session is not shown to another endpoint.".into()
        };
        result.map_err(|error| SqlError {
            hint: self.is_anonymous.then(hint),
            ..SqlState::IoError.error(format!("could not {doing} {self}: {error}"))
        })
    }
}
