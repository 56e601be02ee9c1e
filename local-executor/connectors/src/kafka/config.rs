//! Translates a table's `properties.*` options, which are the Java client's, into librdkafka's configuration.

use hopgate_formats::{OptionReader, invalid};
use hopgate_types::{Result, SqlError, shown_option};
use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;

pub(super) fn config(options: &OptionReader<'_>) -> Result<ClientConfig> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", options.required("properties.bootstrap.servers")?);
    // Partitions are assigned and no offset is committed, so the group is only a name.
    config.set("group.id", "hopgate").set("client.id", "hopgate").set("allow.auto.create.topics", "false");
    config.set("fetch.wait.max.ms", "20").set("fetch.queue.backoff.ms", "5").set("queued.max.messages.kbytes", "16384");
    config.set("reconnect.backoff.max.ms", "1000").set("socket.nagle.disable", "true");
    let fixed =
        [("isolation.level", "read_committed"), ("enable.auto.commit", "false"), ("enable.partition.eof", "true")];
    for (key, value) in options.under("properties.") {
        match (key, fixed.iter().find(|(name, _)| *name == key)) {
            (_, Some((_, only))) if !value.eq_ignore_ascii_case(only) => {
                return Err(SqlError::unsupported(format!("\"properties.{key}\" other than {only}")));
            }
            ("sasl.jaas.config", _) => {
                for field in ["username", "password"] {
                    let missing = || invalid(format!("\"properties.sasl.jaas.config\" has no {field}=\"…\""));
                    config.set(format!("sasl.{field}"), jaas_field(value, field).ok_or_else(missing)?);
                }
            }
            ("ssl.truststore.type" | "ssl.keystore.type", _) if value.eq_ignore_ascii_case("pem") => {}
            ("ssl.truststore.location", _) if options.get("properties.ssl.truststore.type").is_some() => {
                _ = config.set("ssl.ca.location", value)
            }
            // Java has the key and its certificates in one file.
            ("ssl.keystore.location", _)
                if options.get("properties.ssl.keystore.type").is_some_and(|it| it.eq_ignore_ascii_case("pem")) =>
            {
                _ = config.set("ssl.key.location", value).set("ssl.certificate.location", value)
            }
            ("max.request.size", _) => _ = config.set("message.max.bytes", value),
            ("ssl.truststore.certificates", _) => _ = config.set("ssl.ca.pem", value),
            ("ssl.keystore.certificate.chain", _) => _ = config.set("ssl.certificate.pem", value),
            ("ssl.keystore.key", _) => _ = config.set("ssl.key.pem", value),
            ("ssl.keystore.type", _) if value.eq_ignore_ascii_case("pkcs12") => {}
            ("ssl.endpoint.identification.algorithm", _) if value.is_empty() => _ = config.set(key, "none"),
            _ if key.starts_with("ssl.truststore.") || key == "ssl.keystore.type" => {
                return Err(SqlError::unsupported("a Java key store")
                    .with_hint("Give PEM files as 'properties.ssl.ca.location', 'properties.ssl.certificate.location' and 'properties.ssl.key.location'."));
            }
            _ => _ = config.set(key, value),
        }
    }
    // The built-in OpenSSL knows these variables, but not where the system has its certificates.
    let is_told = ["SSL_CERT_FILE", "SSL_CERT_DIR"].iter().any(|name| std::env::var_os(name).is_some());
    if !is_told && config.get("ssl.ca.location").or(config.get("ssl.ca.pem")).is_none() {
        config.set("ssl.ca.location", "probe");
    }
    // An offset that is gone must be an error, and never a jump.
    fixed.into_iter().chain([("auto.offset.reset", "error")]).for_each(|(key, value)| _ = config.set(key, value));
    config.set_log_level(RDKafkaLogLevel::Info).create_native_config().map_err(refused)?;
    Ok(config)
}

pub(super) fn refused(error: KafkaError) -> SqlError {
    match error {
        KafkaError::ClientConfig(_, why, key, value) => invalid(if shown_option(&key, &value) == value {
            format!("invalid option \"properties.{key}\": {why}")
        } else {
            format!("invalid option \"properties.{key}\"")
        }),
        other => invalid(format!("could not set up the Kafka client: {other}")),
    }
}

/// The value in `… required username="a" password="b";`.
fn jaas_field(config: &str, wanted: &str) -> Option<String> {
    let pair = regex::Regex::new(r#"(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s;]+))"#).ok()?;
    let found = pair.captures_iter(config).find(|pair| &pair[1] == wanted)?;
    let value = found.iter().skip(2).flatten().next()?.as_str();
    Some(regex::Regex::new(r"\\(.)").ok()?.replace_all(value, "$1").into())
}
