//! Authentication (`password`) and authorization (`access`). All privilege checks go through `RoleAccess`.

mod access;
mod password;

pub(crate) use access::{PrivilegeClaim, RoleAccess, denied, groups, requires_password};
pub use password::Verifier;
pub(crate) use password::random;
