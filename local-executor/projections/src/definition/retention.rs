//! The option `retention`, of a projection or a managed table.

use std::time::Duration;

use hopgate_types::time::{Nanos, SECOND, Zone, now, parse_duration, trusted_now};
use hopgate_types::{OptionMap, Result, SqlState};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Retention {
    pub length: Duration,
    /// The time zone in which the wall times of a TIMESTAMP are read.
    zone: Option<Zone>,
}

impl Retention {
    pub const OPTIONS: [&str; 2] = ["retention", "retention.time-zone"];

    pub fn parse(options: &OptionMap) -> Result<Option<Self>> {
        let [length, zone] = Self::OPTIONS.map(|key| options.get(key));
        let zone = zone.map(|it| Zone::parse(it)).transpose()?;
        match length.map(|text| parse_duration("retention", text)).transpose()? {
            // A bare number is milliseconds, and whoever writes '30' does not mean to lose everything.
            Some(short) if short < Duration::from_secs(1) => Err(SqlState::InvalidParameterValue
                .error("\"retention\" must be at least 1 s")
                .with_hint("Give a unit, as in '30 d'.")),
            length => Ok(length.map(|it| Self { length: it.min(Duration::from_secs(10_000 * 366 * 86_400)), zone })),
        }
    }

    /// Records the connection's `zone` in `options` when a statement sets `retention` without `retention.time-zone`. A
    /// connection in the `assumed` (default) zone may simply have chosen none, so in that case a zone recorded earlier
    /// stays if it keeps rows longer.
    pub fn note_zone(
        options: &mut OptionMap,
        has_given: impl Fn(&str) -> bool,
        zone: &Zone,
        assumed: &Zone,
    ) -> Result<()> {
        let [length, key] = Self::OPTIONS;
        if !has_given(length) || has_given(key) {
            return Ok(());
        } else if zone.name() != assumed.name() {
            options.insert(key.into(), zone.name().to_string());
        } else if let Some(earlier) = options.get(key)
            && Zone::parse(earlier)?.offset_at(now())? > zone.offset_at(now())?
        {
            options.remove(key);
        }
        Ok(())
    }

    /// The retention cutoff: earlier times have expired. It is a wall time if `assumed` is given, and else an instant.
    pub fn cutoff(&self, assumed: Option<&Zone>) -> Result<Nanos> {
        let instant = trusted_now() - self.length.as_nanos() as Nanos;
        let Some(zone) = assumed.map(|it| self.zone.as_ref().unwrap_or(it)) else { return Ok(instant) };
        // An hour that the clocks are about to repeat expires only the second time.
        Ok(instant + zone.offset_at(instant)?.min(zone.offset_at(instant + 2 * 3600 * SECOND)?))
    }
}
