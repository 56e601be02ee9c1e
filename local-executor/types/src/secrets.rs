//! Which options hold secrets, and how their values are masked.

use std::borrow::Cow;

const HIDDEN: &str = "******";

/// An option's value with any secret masked, so that anyone may see it.
pub fn shown_option<'a>(key: &str, value: &'a str) -> Cow<'a, str> {
    if names_secret(key) {
        return HIDDEN.into();
    }
    // A URL can carry secrets before its host, and among its parameters.
    let Some((scheme, rest)) = value.split_once("://") else { return value.into() };
    let host = rest.rfind('@').map_or(rest.into(), |at| format!("{HIDDEN}{}", &rest[at..]));
    match host.split_once(['?', ';']) {
        Some((path, parameters)) if names_secret(parameters) => format!("{scheme}://{path}?{HIDDEN}"),
        _ => format!("{scheme}://{host}"),
    }
    .into()
}

/// If text may hold a secret, the part before the first word that suggests one.
pub fn before_secrets(text: &str) -> Option<&str> {
    let mut words = text
        .split_inclusive(|it: char| it.is_whitespace() || "'\"=,(".contains(it))
        .scan(0, |end, word| Some((std::mem::replace(end, *end + word.len()), word)));
    words.find(|(_, word)| names_secret(word) || word.contains("://")).map(|(start, _)| &text[..start])
}

fn names_secret(key: &str) -> bool {
    const WORDS: [&str; 13] = [
        "password",
        "passwd",
        "secret",
        "token",
        "credential",
        "jaas",
        "oauthbearerconfig",
        "accesskey",
        "apikey",
        "privatekey",
        "keypem",
        "keystorekey",
        "userinfo",
    ];
    let key = key.to_ascii_lowercase().replace(['.', '-', '_'], "");
    WORDS.iter().any(|word| key.contains(word))
}
