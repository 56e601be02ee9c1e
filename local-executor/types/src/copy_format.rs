//! The options of a COPY, which the parser reads, and which the formats and the gateway apply.

/// The format of a COPY's rows.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CopyFormat {
    /// Whether this is Postgres's binary format, to which no other option applies.
    pub binary: bool,
    /// Whether this is CSV. If neither this nor `binary` is set, it is Postgres's text format, with backslash escapes.
    pub csv: bool,
    pub header: bool,
    pub delimiter: u8,
    pub is_delimiter_given: bool,
    pub quote: u8,
    pub escape: u8,
    pub null: String,
    /// The input's encoding, or `None` for UTF-8. This and the following options apply only to reading.
    pub encoding: Option<String>,
    /// The number of lines to skip before the header, or before the first row.
    pub skipped_lines: u64,
    pub day_order: Option<crate::time::DayOrder>,
}
