//! The table of signatures: every operator and function that is judged, as a *template* of SQL with holes.
//!
//! A line of the text files is the kind of the result, then the SQL. `same` stands for any exact kind, and `query` for
//! a whole query over the main table. A `!` after the kind says that some values make it fail. Such a template is used
//! only where every row is sure to reach it, since the order of evaluation is not defined. All others never fail.
//!
//! A hole is `{a|b|…}`, and takes one of its choices:
//!
//! | choice | gives |
//! |---|---|
//! | a kind, such as `int` | an expression of it |
//! | `same`, `any` | one of the result's kind; one of a kind that is chosen once for the template |
//! | a list of `words.txt` | one of its words |
//! | `tail` | an aggregate's FILTER and OVER, if it gets any |
//! | `peers`, `sequence`, `frame` | a window: in any order; in a total order; in a total order and with a frame |
//! | `total` | the items of a total ORDER BY |
//! | `$1` | the same as the first hole |
//! | anything that does not begin in lower case | itself |
//!
//! A function in lower case is left out unless `SHOW FUNCTIONS` lists it. Upper case is for syntax.

use std::collections::{BTreeSet, HashMap};

use fastrand::Rng;

use super::kind::Kind;

const FILES: [&str; 8] = [
    include_str!("operators.txt"),
    include_str!("numbers.txt"),
    include_str!("text.txt"),
    include_str!("time.txt"),
    include_str!("arrays.txt"),
    include_str!("json.txt"),
    include_str!("aggregates.txt"),
    include_str!("queries.txt"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Scalar,
    Aggregate,
    Window,
    Query,
}

#[derive(Debug)]
pub(super) struct Template {
    pub(super) role: Role,
    /// `None` is any exact kind.
    pub(super) kind: Option<Kind>,
    pub(super) can_fail: bool,
    pub(super) sql: &'static str,
}

impl Template {
    fn parse(line: &'static str) -> Self {
        let (head, sql) = line.split_once(' ').expect(line);
        let name = head.trim_end_matches('!');
        let role = match name {
            "query" => Role::Query,
            _ if sql.contains("{tail}") => Role::Aggregate,
            _ if sql.contains(" OVER ") => Role::Window,
            _ => Role::Scalar,
        };
        let kind = (name != "same" && name != "query").then(|| Kind::named(name).expect(line));
        Self { role, kind, can_fail: name != head, sql: sql.trim_start() }
    }

    pub(super) fn gives(&self, wanted: Kind) -> bool {
        // Postgres has no MIN or MAX of truth values.
        let is_generic = wanted.is_exact() && (self.role != Role::Aggregate || wanted != Kind::Bool);
        self.kind.map_or(is_generic, |kind| kind.is_a(wanted))
    }

    /// Whether it is a function of a window, or an aggregate that Postgres allows as one.
    pub(super) fn takes_window(&self) -> bool {
        let is_plain = !self.sql.contains("DISTINCT") && !self.sql.contains("ORDER BY");
        self.role == Role::Window || self.role == Role::Aggregate && is_plain
    }

    pub(super) fn needs_total_order(&self) -> bool {
        ["{sequence}", "{frame}", "{total}"].iter().any(|hole| self.sql.contains(hole))
    }
}

pub(super) struct Templates {
    pub(super) all: Vec<Template>,
    /// The functions whose templates were left out.
    pub(super) unlisted: BTreeSet<&'static str>,
    words: HashMap<&'static str, Vec<&'static str>>,
}

impl Templates {
    /// Keeps the templates whose functions are all `listed`, or every one if there is no list.
    pub(super) fn new(listed: Option<&BTreeSet<String>>) -> Self {
        let mut all: Vec<_> = FILES.into_iter().flat_map(lines).map(Template::parse).collect();
        let mut unlisted = BTreeSet::new();
        all.retain(|template| {
            let is_missing =
                |name: &&str| name.starts_with(char::is_lowercase) && listed.is_some_and(|it| !it.contains(*name));
            let missing: Vec<_> = function_names(template.sql).into_iter().filter(is_missing).collect();
            unlisted.extend(&missing);
            missing.is_empty()
        });
        let mut words = HashMap::<_, Vec<_>>::new();
        for (name, list) in lines(include_str!("words.txt")).map(|line| line.split_once(' ').expect(line)) {
            words.entry(name).or_default().extend(list.trim_start().split(" ; "));
        }
        Self { all, unlisted, words }
    }

    pub(super) fn word(&self, list: &str, random: &mut Rng) -> &'static str {
        let words = self.words.get(list).unwrap_or_else(|| panic!("words.txt has no list {list}"));
        words[random.usize(..words.len())]
    }

    /// A word that is more often one of the first, which are the ordinary values, so that equal ones meet.
    pub(super) fn value(&self, list: &str, random: &mut Rng) -> &'static str {
        if random.u8(..5) < 2 { self.words[list][random.usize(..4)] } else { self.word(list, random) }
    }
}

fn lines(file: &'static str) -> impl Iterator<Item = &'static str> {
    file.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// In lower case, with some keywords among them.
pub(super) fn called_functions(sql: &str) -> impl Iterator<Item = String> {
    function_names(sql).into_iter().map(str::to_lowercase)
}

/// The words outside quotes that stand before a parenthesis, or are a call without one.
fn function_names(sql: &str) -> Vec<&str> {
    let is_in_word = |it: char| it.is_alphanumeric() || it == '_';
    let pieces = sql.split('\'').step_by(2).flat_map(|code| code.split_inclusive(move |it| !is_in_word(it)));
    let names = pieces.filter_map(|piece| {
        let word = piece.trim_end_matches(|it| !is_in_word(it));
        let is_bare_call =
            word.starts_with("current_") || ["localtime", "localtimestamp", "session_user", "user"].contains(&word);
        (is_bare_call || piece.ends_with('(') && !word.is_empty()).then_some(word)
    });
    names.collect()
}
