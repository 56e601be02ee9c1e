//! A place in an S3 bucket.

use std::sync::Arc;
use std::time::Duration;

use hopgate_sql::{Result, SqlError, SqlState, parse_bool};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};
use url::Url;

#[derive(Clone)]
pub struct Object {
    pub bucket: Arc<str>,
    pub store: Arc<dyn ObjectStore>,
    pub path: Path,
}

impl std::fmt::Display for Object {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "s3://{}/{}", self.bucket, self.path)
    }
}

/// The store would show its keys.
impl std::fmt::Debug for Object {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl Object {
    /// Reads `//bucket/prefix`. What the settings leave open comes from the usual `AWS_*` variables.
    pub(super) fn parse<'a>(text: &str, setting: &dyn Fn(&str) -> Option<&'a str>) -> Result<Option<Self>> {
        let text = text.trim_start_matches('/');
        let (bucket, prefix) = text.split_once('/').unwrap_or((text, ""));
        let is_bucket =
            !bucket.is_empty() && bucket.bytes().all(|it| it.is_ascii_alphanumeric() || b".-_".contains(&it));
        let Some(path) = Path::parse(prefix).ok().filter(|_| is_bucket) else { return Ok(None) };

        let retries = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(5), ..RetryConfig::default() };
        let mut builder =
            AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retries).with_allow_http(true);
        builder = builder.with_config(Key::Client(ClientConfigKey::ConnectTimeout), "3s");
        builder = builder.with_config(Key::Client(ClientConfigKey::Timeout), "15s");
        for (option, key) in [
            ("s3.endpoint", Key::Endpoint),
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
        let invalid = |message: String| SqlState::InvalidParameterValue.error(message);
        let endpoint = builder.get_config_value(&Key::Endpoint).map(|endpoint| Url::parse(&endpoint));
        if endpoint
            .is_some_and(|it| !it.is_ok_and(|it| matches!(it.scheme(), "http" | "https") && it.username().is_empty()))
        {
            return Err(invalid("the S3 endpoint must be a URL such as https://host:9000, with no login in it".into()));
        }
        // They go into headers, where anything else would make the client panic.
        let is_plain =
            |key| builder.get_config_value(&key).is_none_or(|it| it.bytes().all(|byte| byte.is_ascii_graphic()));
        if ![Key::Endpoint, Key::Region, Key::AccessKeyId, Key::Token].into_iter().all(is_plain) {
            return Err(invalid("the S3 endpoint, region, access key and token must be ASCII, with no spaces".into()));
        }
        let store = builder.build().map_err(|error| invalid(format!("invalid options for S3: {error}")))?;
        Ok(Some(Self { bucket: bucket.into(), store: Arc::new(store), path }))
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
        result.map_err(|error| SqlState::IoError.error(format!("could not {doing} {self}: {error}")))
    }
}
