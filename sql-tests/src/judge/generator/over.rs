//! Functions with OVER, their windows, and orders.

use super::super::kind::Kind;
use super::Generator;
use super::scope::{Column, Scope};

/// `{offset}` is a distance from the current row.
const FRAMES: [&str; 12] = [
    "UNBOUNDED PRECEDING",
    "CURRENT ROW",
    "BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING",
    "BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING",
    "{offset} PRECEDING",
    "BETWEEN {offset} PRECEDING AND CURRENT ROW",
    "BETWEEN {offset} PRECEDING AND {offset} FOLLOWING",
    "BETWEEN CURRENT ROW AND {offset} FOLLOWING",
    "BETWEEN {offset} PRECEDING AND {offset} PRECEDING",
    "BETWEEN {offset} FOLLOWING AND {offset} FOLLOWING",
    "BETWEEN UNBOUNDED PRECEDING AND {offset} PRECEDING",
    "BETWEEN {offset} FOLLOWING AND UNBOUNDED FOLLOWING",
];
const FRAMES_WITHOUT_OFFSET: usize = 4;

impl Generator<'_> {
    /// Of this kind if one is given. Unless it `is_shown` it is exact and never fails.
    pub(super) fn windowed(&mut self, kind: Option<Kind>, rows: &Scope, is_shown: bool) -> Option<Column> {
        let is_aggregate = self.one_in(2);
        let template = self.template(|it| {
            it.takes_window()
                && it.sql.contains("{tail}") == is_aggregate
                && (rows.unique_key.is_some() || !it.needs_total_order())
                && (is_shown || !it.can_fail && it.kind.is_none_or(Kind::is_exact))
                && kind.is_none_or(|kind| it.gives(kind))
        })?;
        let kind = kind.unwrap_or_else(|| self.result_kind(template, rows));
        let mut sql = self.fill(template.sql, kind, rows, 0);
        if is_aggregate {
            // FILTER may not hold an aggregate.
            let mut plain = rows.clone();
            plain.columns.retain(|column| column.qualified.is_some());
            let tail = format!("{} OVER {}", self.filter_at_times(&plain), self.window_of_aggregate(rows));
            sql = sql.replace("{tail}", &tail);
        }
        Some(rows.computed(kind, sql))
    }

    fn window_of_aggregate(&mut self, rows: &Scope) -> String {
        let partition = self.partition(rows);
        match self.random.u32(..8) {
            0 => format!("({})", partition.trim_end()),
            1..4 if rows.unique_key.is_some() => self.window_in_sequence(rows, true),
            4 | 5 if let Some((key, offsets)) = self.measurable_key(rows) => {
                let frame = self.frame(&FRAMES[FRAMES_WITHOUT_OFFSET..], offsets);
                format!("({partition}ORDER BY {}{} RANGE {frame})", key.sql, self.direction())
            }
            6 => format!("({partition}ORDER BY {} GROUPS {})", self.order_item(rows), self.frame(&FRAMES, "{0|1|2}")),
            7 => {
                let frame = self.frame(&FRAMES[..FRAMES_WITHOUT_OFFSET], "");
                format!("({partition}ORDER BY {} RANGE {frame})", self.order_item(rows))
            }
            _ => self.window_of_peers(rows),
        }
    }

    /// A column that RANGE can measure distances in, and a hole for such a distance.
    fn measurable_key(&mut self, rows: &Scope) -> Option<(Column, &'static str)> {
        let offsets = |kind| match kind {
            Kind::Small | Kind::SmallInt | Kind::Int | Kind::BigInt => Some("{0|1|2|10}"),
            Kind::Money | Kind::Decimal | Kind::Quarter | Kind::Double => Some("{0|1|0.5|2.25}"),
            Kind::Date | Kind::Timestamp | Kind::Instant | Kind::Span => {
                Some("INTERVAL {'1 day'|'90 minutes'|'1 month'}")
            }
            _ => None,
        };
        let key = self.column(&rows.columns, |kind| offsets(kind).is_some())?;
        offsets(key.kind).map(|offsets| (key, offsets))
    }

    fn frame(&mut self, frames: &[&str], offsets: &str) -> String {
        let frame = self.pick(frames).replace("{offset}", offsets);
        self.fill_in(&frame)
    }

    pub(super) fn window_of_peers(&mut self, rows: &Scope) -> String {
        // Intervals that are equal but print differently are peers, which only a rank can show.
        let order = match self.using_own_column(rows, |this| this.fill("{span} + {step}", Kind::Interval, rows, 0)) {
            Some(interval) if self.one_in(8) => interval,
            _ => self.several(2, |this| this.order_item(rows)).join(", "),
        };
        format!("({}ORDER BY {order})", self.partition(rows))
    }

    pub(super) fn window_in_sequence(&mut self, rows: &Scope, has_frame: bool) -> String {
        let mut frame = String::new();
        if has_frame && !self.one_in(6) {
            frame = format!(" {} {}", self.fill_in("{ROWS|ROWS|ROWS|GROUPS}"), self.frame(&FRAMES, "{0|1|1|2|3}"));
        }
        format!("({}ORDER BY {}{frame})", self.partition(rows), self.total_order(rows))
    }

    fn partition(&mut self, rows: &Scope) -> String {
        if self.one_in(2) { format!("PARTITION BY {} ", self.key(rows).sql) } else { String::new() }
    }

    pub(super) fn total_order(&mut self, rows: &Scope) -> String {
        let key = rows.unique_key.clone().expect("only a scope with a key is asked for a total order");
        let first = (key.is_empty() || self.one_in(2)).then(|| self.order_item(rows));
        first.into_iter().chain(key).collect::<Vec<_>>().join(", ")
    }

    pub(super) fn order_item(&mut self, rows: &Scope) -> String {
        self.key(rows).sql + self.direction()
    }

    pub(super) fn direction(&mut self) -> &'static str {
        self.pick(&["", "", "", " ASC", " DESC", " DESC", " NULLS FIRST", " DESC NULLS LAST", " ASC NULLS LAST"])
    }
}
