//! Decides whether Hopgate's outcome is Postgres's, but for the differences that the manual lists.

use super::generator::Statement;
use super::kind::Kind;
use super::tally::Verdict;
use super::wire::{Answer, Outcome};
use crate::Row;

const TEXT: u32 = 25;
const REAL: u32 = 700;
const DOUBLE: u32 = 701;
const TEXT_ARRAY: u32 = 1009;
const NUMERIC: u32 = 1700;
const ROWS_SHOWN: usize = 6;

/// What is amiss, if anything, with a few words to group it by.
pub(super) fn verdict(statement: &Statement, postgres: &Outcome, ours: &Outcome) -> Option<(Verdict, String)> {
    let (verdict, topic) = match (postgres, ours) {
        (_, Err(ours)) if ours.state == "XX000" => (Verdict::Difference, "internal error".into()),
        (_, Err(ours)) if ours.is_lost_connection() => (Verdict::Difference, "crash or hang".into()),
        (Err(theirs), _) if !theirs.is_data_error() => (Verdict::Invalid, format!("error {}", theirs.state)),
        (Err(theirs), Err(ours)) if theirs.state == ours.state || statement.reads_table => return None,
        (Err(theirs), Err(ours)) => (Verdict::OtherError, format!("{} for {}", ours.state, theirs.state)),
        (Err(theirs), Ok(_)) if statement.reads_table => (Verdict::Lenient, format!("no error {}", theirs.state)),
        (Err(_), Ok(_)) => (Verdict::Difference, "no error".into()),
        (Ok(_), Err(ours)) if ours.state == "0A000" => (Verdict::Refusal, "error 0A000".into()),
        (Ok(_), Err(ours)) => (Verdict::Difference, format!("error {}", ours.state)),
        (Ok(theirs), Ok(ours)) => (Verdict::Difference, mismatch(statement, theirs, ours)?.into()),
    };
    Some((verdict, topic))
}

fn mismatch(statement: &Statement, theirs: &Answer, ours: &Answer) -> Option<&'static str> {
    let columns = Columns::new(statement, theirs);
    if theirs.types.len() != ours.types.len() {
        Some("number of columns")
    } else if columns.unmatched(theirs, ours).iter().any(|rows| !rows.is_empty()) {
        Some("rows")
    } else if statement.is_ordered && !theirs.rows.iter().zip(&ours.rows).all(|(a, b)| columns.are_alike(a, b)) {
        Some("order of rows")
    } else if !columns.0.iter().zip(&ours.types).all(|(column, oid)| column.allows_type(*oid)) {
        Some("types")
    } else {
        (statement.target.is_some() && theirs.tag != ours.tag).then_some("count of written rows")
    }
}

/// A line for each side. Where the rows differ, it shows those that the other side lacks.
pub(super) fn describe(statement: &Statement, postgres: &Outcome, ours: &Outcome) -> String {
    let unmatched = match (postgres, ours) {
        (Ok(theirs), Ok(ours)) => Columns::new(statement, theirs).unmatched(theirs, ours),
        _ => Default::default(),
    };
    let do_rows_differ = unmatched.iter().any(|rows| !rows.is_empty());
    let side = |outcome: &Outcome, unmatched: &[&Row]| match outcome {
        Err(failure) => failure.to_string(),
        Ok(Answer { types, tag, .. }) if do_rows_differ => {
            format!("{tag}, types {types:?}, only here:{}", listed(unmatched))
        }
        Ok(Answer { types, tag, rows }) => format!("{tag}, types {types:?}:{}", listed(&Vec::from_iter(rows))),
    };
    format!("Postgres: {}\nHopgate:  {}", side(postgres, &unmatched[0]), side(ours, &unmatched[1]))
}

fn listed(rows: &[&Row]) -> String {
    let shown = rows.iter().take(ROWS_SHOWN).map(|row| {
        let values = row.iter().map(|value| value.as_deref().unwrap_or("NULL").replace(char::is_control, "\u{fffd}"));
        format!(" ({})", values.collect::<Vec<_>>().join("|"))
    });
    shown.chain((rows.len() > ROWS_SHOWN).then(|| format!(" and {} more", rows.len() - ROWS_SHOWN))).collect()
}

/// How to compare one column of an answer.
struct Column {
    /// Its type in Postgres.
    oid: u32,
    /// Its kind, unless that is exact.
    inexact: Option<Kind>,
}

impl Column {
    fn allows_type(&self, ours: u32) -> bool {
        let family = |oid| match oid {
            19 | 705 | 1042 | 1043 => TEXT,
            1003 | 1014 | 1015 => TEXT_ARRAY,
            other => other,
        };
        family(self.oid) == family(ours)
            || ours == DOUBLE && matches!(self.inexact, Some(Kind::Widened | Kind::RealSum))
    }

    /// Drops a decimal's trailing zeros, and the sign of a zero, since either of two equal values may stand for both.
    fn normalized<'a>(&self, value: &'a str) -> &'a str {
        match self.oid {
            NUMERIC if value.contains('.') && !value.contains('e') => value.trim_end_matches('0').trim_end_matches('.'),
            REAL | DOUBLE if value == "-0" => "0",
            _ => value,
        }
    }

    fn are_alike(&self, theirs: &str, ours: &str) -> bool {
        // Below the floor the error is absolute: a covariance of 0 may come out as 1e-17.
        let (tolerance, floor) = match self.inexact {
            Some(Kind::Quotient) => (1e-15, 1e-22),
            Some(Kind::Rounded | Kind::Widened) => (1e-9, 1e-2),
            Some(Kind::RealSum) => (1e-5, 1e-2),
            _ => return self.normalized(theirs) == self.normalized(ours),
        };
        let (Ok(a), Ok(b)) = (theirs.parse::<f64>(), ours.parse::<f64>()) else { return false };
        if a.is_finite() { (a - b).abs() <= tolerance * a.abs().max(floor) } else { theirs == ours }
    }
}

struct Columns(Vec<Column>);

impl Columns {
    fn new(statement: &Statement, postgres: &Answer) -> Self {
        let inexact = |index| statement.kinds.get(index).copied().filter(|kind: &Kind| !kind.is_exact());
        Self(postgres.types.iter().enumerate().map(|(index, &oid)| Column { oid, inexact: inexact(index) }).collect())
    }

    fn are_alike(&self, theirs: &Row, ours: &Row) -> bool {
        self.0.iter().zip(theirs.iter().zip(ours)).all(|(column, values)| match values {
            (Some(theirs), Some(ours)) => column.are_alike(theirs, ours),
            (theirs, ours) => theirs == ours,
        })
    }

    /// The rows of each side that are left when those that are alike have been paired off.
    fn unmatched<'a>(&self, theirs: &'a Answer, ours: &'a Answer) -> [Vec<&'a Row>; 2] {
        let [mut theirs, mut ours] = [theirs, ours].map(|answer| Vec::from_iter(&answer.rows));
        // Sorting brings most partners to the front, which keeps the search short.
        theirs.sort();
        ours.sort();
        theirs.retain(|row| {
            let partner = ours.iter().position(|other| self.are_alike(row, other));
            partner.map(|index| ours.remove(index)).is_none()
        });
        [theirs, ours]
    }
}
