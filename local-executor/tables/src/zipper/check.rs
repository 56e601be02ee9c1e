//! CHECK TABLE: checks that a key's versions do not overlap, and that each day has the row count and checksum that it
//! was loaded with.

use std::collections::BTreeMap;

use hopgate_types::Result;
use smallvec::SmallVec;

use super::dates;
use super::fingerprint::{ByKey, prints};
use crate::TableView;
use crate::zipper::{Day, DayChecksum};

/// At most this many overlaps and duplicates are reported.
const MOST_PROBLEMS: usize = 10_000;

#[derive(Debug, Clone)]
pub struct ZipperProblem {
    /// `overlap`, `duplicate`, `count` or `checksum`.
    pub kind: &'static str,
    pub day: Day,
    pub detail: String,
}

impl TableView {
    /// Checks a zipper table, in as many passes as it takes to use about `room` bytes at most. It blocks.
    pub fn check(&self, room: usize) -> Result<Vec<ZipperProblem>> {
        let (zipper, files) = (super::of(&self.table.layout())?, &self.snapshot.files);
        let (mut problems, mut steps) = (Vec::new(), BTreeMap::<Day, DayChecksum>::new());
        let passes = files.iter().map(|file| file.rows).sum::<u64>() * 100 / room.max(1 << 20) as u64 + 1;
        for pass in 0..passes {
            let mut seen = ByKey::<SmallVec<[(Day, Day); 2]>>::default();
            for file in files {
                for batch in self.table.read(file, zipper.history())? {
                    let batch = batch?;
                    let (starts, ends) = dates(&batch)?;
                    let all = prints(&batch, &zipper.key)?.into_iter().zip(prints(&batch, &zipper.values)?).enumerate();
                    for (row, (key, values)) in all.filter(|(_, (key, _))| key.checksum % passes == pass) {
                        let (start, end, others) = (starts.value(row), ends.value(row), seen.entry(key).or_default());
                        let met = others.iter().find(|other| other.0 <= end && start <= other.1);
                        if let Some(other) = met.filter(|_| problems.len() < MOST_PROBLEMS) {
                            let kind = if *other == (start, end) { "duplicate" } else { "overlap" };
                            let detail = format!("The key {} has two versions.", zipper.describe(&batch, row)?);
                            problems.push(ZipperProblem { kind, day: start.max(other.0), detail });
                        }
                        others.push((start, end));
                        steps.entry(start).or_default().count(values, 1);
                        steps.entry(end.saturating_add(1)).or_default().count(values, -1);
                    }
                }
            }
        }
        let (mut found, mut steps) = (DayChecksum::default(), steps.into_iter().peekable());
        for (day, loaded) in self.snapshot.days.all() {
            while let Some((_, step)) = steps.next_if(|(from, _)| *from <= day) {
                found = DayChecksum { rows: found.rows.wrapping_add(step.rows), sum: found.sum.wrapping_add(step.sum) };
            }
            if found.rows != loaded.rows {
                let detail = format!("It has {} rows, and was loaded with {}.", found.rows as i64, loaded.rows);
                problems.push(ZipperProblem { kind: "count", day, detail });
            } else if found.sum != loaded.sum {
                problems.push(ZipperProblem {
                    kind: "checksum",
                    day,
                    detail: "Its rows are not those that were loaded.".into(),
                });
            }
        }
        problems.sort_by(|a, b| (a.day, a.kind, &a.detail).cmp(&(b.day, b.kind, &b.detail)));
        Ok(problems)
    }
}
