//! Suffixes that keep equal column names apart.
//!
//! DataFusion wants the names in a plan to differ, and SQL does not. So a made-up or repeated name
//! carries a mark and a number, which are taken off again before anyone sees it.

use std::sync::atomic::{AtomicU64, Ordering};

const MARK: char = '\u{1f}';

/// A name that shows as `name`, and that nothing else has, not even in a view that was planned apart.
pub fn marked(name: &str) -> String {
    static COUNT: AtomicU64 = AtomicU64::new(1);
    format!("{name}{MARK}{}", COUNT.fetch_add(1, Ordering::Relaxed))
}

/// `text` without the marks and numbers that keep column names apart.
pub fn without_marks(text: &str) -> String {
    let mut parts = text.split(MARK);
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| text + part.trim_start_matches(|c: char| c.is_ascii_digit()))
}
