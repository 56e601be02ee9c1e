//! Suffixes that keep equal column names apart.
//!
//! DataFusion requires the names in a plan to differ, and SQL does not. So a generated or repeated name carries a
//! marker character and a number, which are removed before a user sees the name.

use std::sync::atomic::{AtomicU64, Ordering};

const MARK: char = '\u{1f}';

/// A name that is displayed as `name` but is unique, even across views that were planned separately.
pub fn marked(name: &str) -> String {
    static COUNT: AtomicU64 = AtomicU64::new(1);
    numbered(name, COUNT.fetch_add(1, Ordering::Relaxed))
}

/// A name that is displayed as `name`, and that [`number_of`] gives `number` for.
pub fn numbered(name: &str, number: u64) -> String {
    format!("{name}{MARK}{number}")
}

pub fn number_of(name: &str) -> Option<u64> {
    name.rsplit_once(MARK)?.1.parse().ok()
}

/// `text` without the marks and numbers that keep column names apart.
pub fn without_marks(text: &str) -> String {
    let mut parts = text.split(MARK);
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| text + part.trim_start_matches(|c: char| c.is_ascii_digit()))
}
