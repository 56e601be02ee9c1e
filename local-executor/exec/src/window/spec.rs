//! Which windows a time is in, and which times a window holds.

use std::fmt;

use hopgate_types::time::{DAY, Grid, MILLISECOND, Nanos, TimeRanges};
use hopgate_types::{Result, SqlState};

/// The most windows that one row can be in. A day-long window that slides by a second fits.
const MOST_WINDOWS: Nanos = 100_000;

/// The windows of one TUMBLE, HOP or CUMULATE.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Hash, serde::Serialize, serde::Deserialize)]
pub struct WindowSpec {
    /// How far each window's end is from the next one's.
    step: Nanos,
    /// A window's length; for CUMULATE, the longest.
    size: Nanos,
    offset: Nanos,
    cumulates: bool,
    /// How much time a row stands for. It is copied only into windows that far apart, which it helps to tile.
    stride: Nanos,
}

impl WindowSpec {
    /// A TUMBLE is a HOP whose slide is its size.
    pub fn new(step: (&str, Nanos), size: Nanos, offset: Nanos, cumulates: bool) -> Result<Self> {
        let invalid = |message: String| Err(SqlState::InvalidParameterValue.error(message));
        for (name, length) in [step, ("size", size)] {
            if length <= 0 {
                return invalid(format!("a window's {name} must be more than zero"));
            }
        }
        for (name, length) in [step, ("size", size), ("offset", offset)] {
            if length % MILLISECOND != 0 || length.abs() > 36_600 * DAY {
                return invalid(format!("a window's {name} must be whole milliseconds, and at most 100 years"));
            }
        }
        if cumulates && size % step.1 != 0 {
            return invalid("the size of CUMULATE must be a multiple of its step".into());
        }
        if size / step.1 > MOST_WINDOWS {
            return Err(SqlState::ProgramLimitExceeded
                .error(format!("each row would be in {} windows, and may be in {MOST_WINDOWS}", size / step.1))
                .with_hint(format!("Choose a longer {}.", step.0)));
        }
        Ok(Self { step: step.1, size, offset, cumulates, stride: step.1 })
    }

    /// The coarsest grid that has every window's start and end.
    pub fn grid(self) -> Grid {
        Grid::new(self.step, self.offset).meet(Grid::new(self.size, self.offset))
    }

    /// Whether a row can be in more than one window.
    pub fn overlaps(self) -> bool {
        self.size > self.step
    }

    /// The most windows that one row is copied into, when the rows of `span` are all that are needed.
    pub fn copies(self, span: Nanos) -> u64 {
        let windows = if self.cumulates { span } else { span - self.size + self.step };
        u64::try_from(windows.min(self.size) / self.step).unwrap_or(0).max(1)
    }

    fn end_grid(self) -> Grid {
        Grid::new(self.step, self.offset + self.size)
    }

    pub fn stride(self) -> Nanos {
        self.stride
    }

    /// Splits a HOP of many steps into two rounds: shorter windows, and then the HOP's windows tiled from those. The
    /// second round takes a shorter window's start as the row's time. A row then makes about 2√n copies instead of n.
    pub fn in_two_rounds(self) -> Option<(Self, Self)> {
        /// With fewer steps, the second aggregate costs more than the copies that it saves.
        const FEWEST_STEPS: Nanos = 32;
        let steps = Some(self.size / self.step)
            .filter(|steps| !self.cumulates && self.size % self.step == 0 && *steps >= FEWEST_STEPS)?;
        let stride = self.step * (3..=steps.isqrt()).rfind(|shorter| steps % shorter == 0)?;
        Some((Self { size: stride, ..self }, Self { stride, ..self }))
    }

    pub fn start_of(self, end: Nanos) -> Nanos {
        if self.cumulates { Grid::new(self.size, self.offset).floor(end - 1) } else { end - self.size }
    }

    /// The ends of the windows that hold `time` are those in this range, a stride apart.
    pub fn ends_holding(self, time: Nanos) -> std::ops::Range<Nanos> {
        let latest_start = if self.cumulates { Grid::new(self.size, self.offset).floor(time) } else { time };
        self.end_grid().ceil(time + 1) + self.stride - self.step..latest_start + self.size + 1
    }

    /// The ends of the windows that start in `starts` and end in `ends`. Each range begins at a window's end.
    pub(super) fn ends_within(self, starts: &TimeRanges, ends: &TimeRanges) -> TimeRanges {
        let on = |grid: Grid, times: &TimeRanges| times.map(|start| grid.ceil(start), |end| grid.floor(end - 1) + 1);
        let from_starts = if self.cumulates {
            on(Grid::new(self.size, self.offset), starts).map(|start| start + 1, |end| end + self.size)
        } else {
            starts.map(|start| start + self.size, |end| end + self.size)
        };
        on(self.end_grid(), &from_starts.intersect(ends)).with_null(false)
    }

    /// The times in the windows with these ends, as [`Self::ends_within`] gives them.
    pub(super) fn times_in(self, ends: &TimeRanges) -> TimeRanges {
        ends.map(|first| self.start_of(first), |after_last| after_last - 1)
    }
}

impl fmt::Display for WindowSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (step, size) = (Grid::new(self.step, 0), Grid::new(self.size, self.offset));
        match self.cumulates {
            true => write!(f, "CUMULATE({step}, {size})"),
            false if self.step == self.size => write!(f, "TUMBLE({size})"),
            false if self.stride == self.step => write!(f, "HOP({step}, {size})"),
            false => write!(f, "HOP({step}, {size}) from parts of {}", Grid::new(self.stride, 0)),
        }
    }
}
