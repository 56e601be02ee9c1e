//! The option `retention`, of a projection or a managed table.

use std::time::Duration;

use hopgate_types::time::{Nanos, SECOND, Zone, now, parse_duration, trusted_now};
use hopgate_types::{OptionMap, Result, SqlState};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Retention {
    pub length: Duration,
    /// That of a TIMESTAMP's wall times.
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

    /// Keeps the zone of the connection that has just set it, unless the statement `has_given` one. A connection in the
    /// `assumed` zone may only have chosen none, so an earlier zone stays if rows last longer by that.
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

    /// Times before this have expired. They are wall times if there is a zone to assume, and otherwise instants.
    pub fn cutoff(&self, assumed: Option<&Zone>) -> Result<Nanos> {
        let instant = trusted_now() - self.length.as_nanos() as Nanos;
        let Some(zone) = assumed.map(|it| self.zone.as_ref().unwrap_or(it)) else { return Ok(instant) };
        // An hour that the clocks are about to repeat expires only the second time.
        Ok(instant + zone.offset_at(instant)?.min(zone.offset_at(instant + 2 * 3600 * SECOND)?))
    }
}
