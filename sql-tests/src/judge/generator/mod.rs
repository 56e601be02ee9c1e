//! Makes up typed statements over a world, each of which has only one right answer.
//!
//! LIMIT, ROWS frames and ordered aggregates get total orders. What may be rounded or may fail stands only in the
//! outermost select list, where nothing else depends on it.

mod expressions;
mod from;
mod grouping;
mod over;
mod projections;
mod queries;
mod scope;
mod subqueries;
mod writes;

use fastrand::Rng;

use super::kind::Kind;
use super::templates::{Role, Template, Templates};
use super::world::{MAIN_TABLE, Relation, World};
use projections::Projection;
use queries::Wanted;
use scope::Scope;

#[derive(Debug)]
pub(super) struct Statement {
    pub(super) sql: String,
    /// The kinds of its first columns. Any others are exact.
    pub(super) kinds: Vec<Kind>,
    /// Whether it ends in a total ORDER BY.
    pub(super) is_ordered: bool,
    pub(super) reads_table: bool,
    /// The table that it writes to.
    pub(super) target: Option<Relation>,
}

impl Statement {
    pub(super) fn new(sql: String) -> Self {
        Self { sql, kinds: Vec::new(), is_ordered: false, reads_table: true, target: None }
    }

    pub(super) fn all_rows_of(table: &str) -> Self {
        Self::new(format!("SELECT * FROM {table}"))
    }
}

pub(super) struct Generator<'a> {
    pub(super) world: World,
    random: Rng,
    templates: &'a Templates,
    projections: Vec<Projection>,
    /// The queries of the present statement's WITH.
    named_queries: Vec<Relation>,
    /// How many more subqueries the present statement may have, which keeps it readable.
    subqueries_left: usize,
    aliases: usize,
    /// The level of each column that the present statement has used so far.
    used_levels: Vec<usize>,
}

impl<'a> Generator<'a> {
    pub(super) fn new(seed: u64, templates: &'a Templates) -> Self {
        let mut random = Rng::with_seed(seed);
        Self {
            world: World::new(&mut random, templates),
            random,
            templates,
            projections: Vec::new(),
            named_queries: Vec::new(),
            subqueries_left: 0,
            aliases: 0,
            used_levels: Vec::new(),
        }
    }

    fn begin(&mut self, subqueries: usize) {
        (self.subqueries_left, self.aliases) = (subqueries, 0);
        self.named_queries.clear();
        self.used_levels.clear();
    }

    pub(super) fn statement(&mut self) -> Statement {
        let subqueries = self.pick(&[0, 1, 1, 1, 2, 2, 3]);
        self.begin(subqueries);
        let templates = self.templates;
        let template = &templates.all[self.random.usize(..templates.all.len())];
        match self.random.u32(..100) {
            0..8 => self.write(),
            8..22 => self.projected_aggregate(),
            22..34 => self.over_columns(template),
            34..42 if let Some(statement) = self.over_constants(template) => statement,
            42..45 if let Some(template) = self.template(|it| it.role == Role::Query) => self.over_columns(template),
            _ => {
                let with = self.with_at_times();
                let query = self.query(&Scope::default(), Wanted::Shown);
                Statement { kinds: query.kinds(), is_ordered: query.is_ordered, ..Statement::new(with + &query.sql) }
            }
        }
    }

    pub(super) fn view(&mut self, name: &str) -> Relation {
        self.begin(1);
        let (name, query) = (name.to_owned(), self.query(&Scope::default(), Wanted::Exact));
        Relation {
            definition: format!("CREATE VIEW {name} AS {}", query.sql),
            name,
            columns: query.columns,
            rows: None,
        }
    }

    /// One use of the template over the main table. A scalar one stands beside the values that it was given.
    pub(super) fn over_columns(&mut self, template: &Template) -> Statement {
        self.begin(0);
        let scope = Scope::of_table(&self.world.tables[0], template.role == Role::Query);
        let kind = self.result_kind(template, &scope);
        let call = if template.role == Role::Aggregate {
            self.aggregate_call(template, kind, &scope)
        } else {
            self.fill(template.sql, kind, &scope, 0)
        };
        let sql = match template.role {
            Role::Query => return Statement::new(call),
            Role::Aggregate if self.one_in(3) => format!("SELECT {call} FROM {MAIN_TABLE}"),
            Role::Aggregate => format!("SELECT {call}, k FROM {MAIN_TABLE} GROUP BY k"),
            Role::Window => format!("SELECT {call}, id FROM {MAIN_TABLE}"),
            Role::Scalar => {
                let words: Vec<_> = call.split(|it: char| !it.is_alphanumeric()).collect();
                let used = scope.columns.iter().filter(|column| words.contains(&column.sql.as_str()));
                let arguments: String = used.map(|column| format!(", {}", column.sql)).collect();
                // One row at a time, at times, lest a single value that fails hides all the others.
                let row =
                    if template.can_fail && !self.one_in(3) { self.fill_in(" WHERE id = {row}") } else { "".into() };
                format!("SELECT {call}{arguments} FROM {MAIN_TABLE}{row}")
            }
        };
        Statement { kinds: vec![kind], ..Statement::new(sql) }
    }

    /// One use of a scalar template with no table.
    pub(super) fn over_constants(&mut self, template: &Template) -> Option<Statement> {
        (template.role == Role::Scalar).then(|| {
            self.begin(0);
            let kind = template.kind.unwrap_or_else(|| self.pick(&Kind::SCALARS));
            let sql = format!("SELECT {}", self.fill(template.sql, kind, &Scope::default(), 0));
            Statement { kinds: vec![kind], reads_table: false, ..Statement::new(sql) }
        })
    }

    fn template(&mut self, is_fit: impl Fn(&Template) -> bool) -> Option<&'a Template> {
        let fit: Vec<_> = self.templates.all.iter().filter(|template| is_fit(template)).collect();
        self.random.choice(fit)
    }

    fn result_kind(&mut self, template: &Template, scope: &Scope) -> Kind {
        let kind = template.kind.unwrap_or_else(|| self.scalar_kind(scope));
        if template.gives(kind) { kind } else { Kind::Small }
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn one_in(&mut self, chances: u32) -> bool {
        self.random.u32(..chances) == 0
    }

    /// From one to `most` things.
    fn several<T>(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.random.usize(1..=most)).map(|_| make(self)).collect()
    }

    fn alias(&mut self) -> String {
        self.aliases += 1;
        format!("a{}", self.aliases)
    }

    /// Spends one of the statement's subqueries, with a chance of one in `chances` if any is left.
    fn may_nest(&mut self, chances: u32) -> bool {
        let may = self.subqueries_left > 0 && self.one_in(chances);
        self.subqueries_left -= usize::from(may);
        may
    }
}
