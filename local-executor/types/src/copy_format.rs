//! The options of a COPY, which the parser reads, and which the formats and the gateway apply.

/// How the rows of a COPY are spelt.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CopyFormat {
    /// Postgres's binary format, to which none of the rest applies.
    pub binary: bool,
    /// Otherwise Postgres's text format, with backslash escapes.
    pub csv: bool,
    pub header: bool,
    pub delimiter: u8,
    pub is_delimiter_given: bool,
    pub quote: u8,
    pub escape: u8,
    pub null: String,
    /// The rest is only for reading. No encoding means UTF-8.
    pub encoding: Option<String>,
    /// So many lines stand above the header, or the first row.
    pub skipped_lines: u64,
    pub day_order: Option<crate::time::DayOrder>,
}
