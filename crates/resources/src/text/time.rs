//! Points in time, as people type them.

use jiff::Timestamp;
use jiff::civil::{Date, DateTime};
use jiff::tz::{AmbiguousOffset, TimeZone};

use super::{TextError, parse_duration};

/// Why a text is not one point in time.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TimeError {
    #[error(
        "expected a local time such as '2027-03-04 09:00', one with its offset such as 2027-03-04T09:00+01:00, or +2h"
    )]
    Malformed,
    #[error("after the +, {0}")]
    Duration(#[from] TextError),
    #[error("it could mean {0} or {1}; write one of those")]
    Ambiguous(String, String),
    #[error(
        "that time does not exist in {0}, whose clocks go forward then; choose another, or give an offset"
    )]
    Skipped(String),
    #[error(
        "this machine's time zone is not known; mend TZ, or give an offset, as in 2027-03-04T09:00+01:00"
    )]
    UnknownZone,
    #[error("it has no time of day; write it as in '{0} 09:00'")]
    NoTimeOfDay(Date),
}

/// RFC 3339, in UTC.
pub fn format_time(unix_ms: i64) -> String {
    Timestamp::from_millisecond(unix_ms).map_or_else(|_| "the far future".to_owned(), |time| time.to_string())
}

/// RFC 3339, a date and time in `zone`, `+DURATION` or `now`. It gives `None` for now, which is the broker's to tell.
pub fn parse_time(text: &str, now: Timestamp, zone: &TimeZone) -> Result<Option<Timestamp>, TimeError> {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
    if let Some(ahead) = text.strip_prefix("now").unwrap_or(&text).strip_prefix('+') {
        let ahead = parse_duration(ahead)?;
        let time = now.checked_add(ahead).map_err(|_| TextError::TooLarge)?;
        return Ok((!ahead.is_zero()).then_some(time));
    } else if text == "now" {
        return Ok(None);
    }
    let (day, time) = text.split_once([' ', 't']).unwrap_or((&text, ""));
    let readings = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y"];
    // A year of two digits could be anything.
    let dates =
        readings.iter().filter_map(|form| Date::strptime(form, day).ok()).filter(|it| it.year() >= 1000);
    let mut dates: Vec<Date> = dates.collect();
    dates.dedup();
    let time = if time.find(':') == Some(1) { format!("0{time}") } else { time.to_owned() };
    let text = match dates[..] {
        [date] if time.is_empty() => return Err(TimeError::NoTimeOfDay(date)),
        [date] => format!("{date}T{}", time.replace("utc", "z").replace(' ', "")),
        [one, other] => {
            let reading = |date| format!("'{}'", format!("{date} {time}").trim_end());
            return Err(TimeError::Ambiguous(reading(one), reading(other)));
        }
        _ => return Err(TimeError::Malformed),
    };
    // First, since a local time would be read without its offset.
    if let Ok(time) = text.parse::<Timestamp>() {
        return Ok(Some(time));
    }
    let local: DateTime = text.parse().ok().filter(|_| !text.contains('[')).ok_or(TimeError::Malformed)?;
    if zone.is_unknown() {
        return Err(TimeError::UnknownZone);
    }
    let ambiguous = zone.to_ambiguous_timestamp(local);
    match ambiguous.offset() {
        AmbiguousOffset::Unambiguous { .. } => {
            ambiguous.compatible().map(Some).map_err(|_| TimeError::Malformed)
        }
        AmbiguousOffset::Gap { .. } => {
            Err(TimeError::Skipped(zone.iana_name().unwrap_or("this time zone").to_owned()))
        }
        AmbiguousOffset::Fold { before, after } => {
            let [first, second] = [before, after].map(|offset| {
                offset
                    .to_timestamp(local)
                    .map(|it| it.display_with_offset(offset).to_string())
                    .unwrap_or_default()
            });
            Err(TimeError::Ambiguous(first, second))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Option<String>, String> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let parsed = parse_time(text, "2027-03-27T12:00:00Z".parse().unwrap(), &zone);
        parsed.map(|time| time.map(|it| it.to_string())).map_err(|error| error.to_string())
    }

    #[test]
    fn a_local_time_needs_a_zone_that_is_known() {
        let parse = |text| parse_time(text, Timestamp::UNIX_EPOCH, &TimeZone::unknown());
        assert_eq!(parse("2027-03-04 09:00"), Err(TimeError::UnknownZone));
        assert!(parse("2027-03-04 09:00Z").is_ok());
    }

    #[test]
    fn each_spelling_of_a_time_gives_the_same_instant() {
        for text in [
            "2027-03-28T07:00:00Z",
            "2027-03-28t07:00z",
            "2027-03-28 07:00 UTC",
            "2027-03-28T02:00-05:00",
            "2027-03-28 09:00",
            " 2027-3-28  9:00:00 ",
            "2027/03/28 09:00",
            "28.03.2027 09:00",
            "28/03/2027 09:00",
            "03/28/2027 09:00",
            // Across the change to summer time, these are real hours.
            "+19h",
            "now+19h",
        ] {
            assert_eq!(parse(text), Ok(Some("2027-03-28T07:00:00Z".to_owned())), "{text}");
        }
        assert_eq!(parse("2027-03-27 09:00"), Ok(Some("2027-03-27T08:00:00Z".to_owned())));
        assert_eq!(["now", "+0s"].map(parse), [Ok(None), Ok(None)]);
    }

    #[test]
    fn a_time_with_no_reading_or_with_two_is_refused_with_the_cause() {
        for (text, cause) in [
            ("2027-03-28 02:30", "does not exist"),
            ("2027-10-31 02:30", "2027-10-31T02:30:00+02:00 or 2027-10-31T02:30:00+01:00"),
            ("04/03/2027 09:00", "'2027-03-04 09:00' or '2027-04-03 09:00'"),
            ("2027-03-28", "'2027-03-28 09:00'"),
            ("27-03-28 09:00", "expected a local time"),
            ("2027-02-30 09:00", "expected a local time"),
            ("2027-03-28 09:00 EST", "expected a local time"),
            ("thursday", "expected a local time"),
            ("+5", "write 5m"),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.contains(cause), "{text} gave {message}");
        }
    }
}
