//! SCRAM-SHA-256 (RFC 5802 and 7677): the verifiers that are stored. The gateway runs a login's exchange against one.

use std::num::NonZeroU32;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::{digest, hmac, pbkdf2, rand};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD as BASE64;
use hopgate_manager::{Catalog, Role};
use hopgate_types::{Result, SqlError, SqlState};

use crate::Engine;

const PREFIX: &str = "SCRAM-SHA-256$";
/// The count is Postgres's. HTTP hashes the password on every request, so `MOST_ITERATIONS` caps supplied verifiers.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();
const MOST_ITERATIONS: u32 = 100_000;
const LONGEST_PASSWORD: usize = 1024;

/// What the server stores of a password. It can check a client's proof, but cannot produce one.
#[derive(Clone, PartialEq, Eq)]
pub struct Verifier {
    pub iterations: NonZeroU32,
    pub salt: Vec<u8>,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

fn sign(key: &[u8], text: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text).as_ref().into()
}

fn hash(bytes: &[u8]) -> Vec<u8> {
    digest::digest(&digest::SHA256, bytes).as_ref().into()
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rand::fill(&mut bytes).map(|()| bytes).map_err(|_| SqlError::internal("the system gave no random bytes"))
}

impl Verifier {
    /// Takes a plain password, or a verifier that the client has computed, as psql's `\password` does.
    pub(crate) fn new(password: &str) -> Result<Self> {
        let invalid = |message: &str| SqlState::InvalidParameterValue.error(message);
        if password.starts_with(PREFIX) {
            return Self::parse(password)
                .ok_or_else(|| invalid("the verifier is malformed, or has over 100,000 iterations"));
        }
        if password.strip_prefix("md5").is_some_and(|it| it.len() == 32 && it.bytes().all(|it| it.is_ascii_hexdigit()))
        {
            return Err(SqlError::unsupported("a password that is hashed with MD5"));
        }
        match password.len() {
            1..=LONGEST_PASSWORD => Ok(Self::derive(password, random::<16>()?.into(), ITERATIONS)),
            _ => Err(invalid("a password has from 1 to 1024 bytes")),
        }
    }

    fn derive(password: &str, salt: Vec<u8>, iterations: NonZeroU32) -> Self {
        // If SASLprep rejects a password, clients use it unchanged.
        let (password, mut salted) = (stringprep::saslprep(password).unwrap_or(password.into()), [0; 32]);
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, &salt, password.as_bytes(), &mut salted);
        Self {
            iterations,
            salt,
            stored_key: hash(&sign(&salted, b"Client Key")),
            server_key: sign(&salted, b"Server Key"),
        }
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let [iterations, salt, stored_key, server_key] =
            text.strip_prefix(PREFIX)?.split([':', '$']).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let key = |text| BASE64.decode(text).ok().filter(|key| key.len() == 32);
        Some(Self {
            iterations: iterations.parse().ok().filter(|it: &NonZeroU32| it.get() <= MOST_ITERATIONS)?,
            salt: BASE64.decode(salt).ok().filter(|salt| salt.len() <= 64)?,
            stored_key: key(stored_key)?,
            server_key: key(server_key)?,
        })
    }

    pub(crate) fn text(&self) -> String {
        let [salt, stored_key, server_key] =
            [&self.salt, &self.stored_key, &self.server_key].map(|it| BASE64.encode(it));
        format!("{PREFIX}{}:{salt}${stored_key}:{server_key}", self.iterations)
    }

    pub(crate) fn accepts(&self, password: &str) -> bool {
        let derived = Self::derive(password, self.salt.clone(), self.iterations);
        verify_slices_are_equal(&derived.stored_key, &self.stored_key).is_ok()
    }

    /// The role's stored verifier, or else a mock that no password satisfies. The mock is the same on every attempt, so
    /// that a login does not reveal which roles exist.
    fn of(catalog: &Catalog, role: &str) -> Self {
        let stored = |role| Self::parse(catalog.role(role)?.verifier.as_ref()?);
        stored(role).unwrap_or_else(|| {
            let secret = stored(Role::ADMIN).map(|admin| admin.server_key).unwrap_or_default();
            let salt = sign(&secret, role.as_bytes())[..16].into();
            Self { iterations: ITERATIONS, salt, stored_key: vec![0; 32], server_key: vec![0; 32] }
        })
    }
}

fn refusal(role: &str) -> SqlError {
    SqlState::InvalidPassword.error(format!("password authentication failed for user \"{role}\""))
}

impl Engine {
    pub fn requires_password(&self) -> bool {
        super::access::requires_password(&self.objects().catalog)
    }

    pub fn verifier(&self, role: &str) -> Verifier {
        Verifier::of(&self.objects().catalog, role)
    }

    /// Decides a login whose proof was checked against `verifier`. The password may have been changed since.
    pub fn check_proof(&self, role: &str, verifier: &Verifier, is_proved: bool) -> Result<()> {
        if is_proved && self.verifier(role) == *verifier { Ok(()) } else { Err(refusal(role)) }
    }

    /// Checks a plain-text password. Blocks for a few milliseconds.
    pub fn check_password(&self, role: &str, password: &str) -> Result<()> {
        if self.verifier(role).accepts(password) { Ok(()) } else { Err(refusal(role)) }
    }
}
