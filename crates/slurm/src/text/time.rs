//! Lengths of time, and dates.

use std::sync::LazyLock;

use jiff::civil::{Date, Time};
use jiff::fmt::strtime;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ZonedDateTime};

const DAY: u64 = 24 * 3600;

/// In seconds, which are rounded up to whole minutes. The inner `None` is no limit.
pub fn limit(text: &str) -> Option<Option<u64>> {
    if ["-1", "infinite", "unlimited"].contains(&&*text.to_lowercase()) {
        return Some(None);
    }
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
    let seconds = match (days, &clock.split(':').map(number).collect::<Option<Vec<_>>>()?[..]) {
        (None, &[minutes]) => minutes * 60,
        (None, &[minutes, seconds]) => minutes * 60 + seconds,
        (Some(_), &[hours]) => hours * 3600,
        (Some(_), &[hours, minutes]) => hours * 3600 + minutes * 60,
        (_, &[hours, minutes, seconds]) => hours * 3600 + minutes * 60 + seconds,
        _ => return None,
    };
    Some(Some((days.map_or(Some(0), number)? * DAY + seconds).next_multiple_of(60)).filter(|&it| it > 0))
}

/// As in `1-02:03:04` or `00:03:04`.
pub fn long(seconds: u64) -> String {
    let days = if seconds >= DAY { format!("{}-", seconds / DAY) } else { String::new() };
    format!("{days}{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
}

/// As in `2:03:04` or `3:04`.
pub fn short(seconds: u64) -> String {
    match seconds {
        DAY.. => long(seconds),
        3600.. => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
        _ => format!("{}:{:02}", seconds / 60, seconds % 60),
    }
}

pub fn now_ms() -> i64 {
    Timestamp::now().as_millisecond()
}

pub fn show(unix_ms: Option<i64>, none: &str) -> String {
    static ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);
    static FORMAT: LazyLock<String> = LazyLock::new(|| {
        let own = std::env::var("SLURM_TIME_FORMAT").ok().filter(|it| it.contains('%'));
        own.unwrap_or_else(|| "%Y-%m-%dT%H:%M:%S".to_owned())
    });
    let show = |ms| {
        strtime::format(&*FORMAT, &Timestamp::from_millisecond(ms).ok()?.to_zoned_datetime(ZONE.clone())).ok()
    };
    unix_ms.and_then(show).unwrap_or_else(|| none.to_owned())
}

/// A time of day or a date without a year is the next such if it `looks_ahead`, and otherwise today's or this year's.
pub fn date(text: &str, now: &ZonedDateTime, looks_ahead: bool) -> Option<Timestamp> {
    let text = text.to_lowercase();
    if let Some(offset) = text.strip_prefix("now") {
        let (count, unit) = offset.split_at(offset.find(char::is_alphabetic).unwrap_or(offset.len()));
        let units = [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", DAY), ("weeks", 7 * DAY)];
        let (_, seconds) = units.into_iter().find(|(name, _)| name.starts_with(unit))?;
        let count: i32 = if offset.is_empty() { 0 } else { count.trim().parse().ok()? };
        return now
            .timestamp()
            .checked_add(SignedDuration::from_secs(i64::from(count) * seconds as i64))
            .ok();
    }
    let day = |text: &str| match text {
        "today" => Some(now.date()),
        "tomorrow" => now.date().tomorrow().ok(),
        _ => ["%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m/%d", "%m.%d", "%m%d%y", "%m%d"].into_iter().find_map(
            |format| {
                let read = strtime::parse(format, text).ok()?;
                let date = Date::new(read.year().unwrap_or(now.year()), read.month()?, read.day()?).ok()?;
                let is_next_year = looks_ahead && read.year().is_none() && date < now.date();
                date.with().year(date.year() + i16::from(is_next_year)).build().ok()
            },
        ),
    };
    let clock = |text: &str| {
        let hours = [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];
        let named = hours
            .into_iter()
            .find(|(name, _)| *name == text)
            .and_then(|(_, hour)| Time::new(hour, 0, 0, 0).ok());
        let formats = ["%H:%M:%S", "%H:%M", "%I:%M:%S%P", "%I:%M%P", "%I%P"];
        named.or_else(|| {
            formats.into_iter().find_map(|format| Time::strptime(format, text.replace(' ', "")).ok())
        })
    };
    let both = |(at, _)| Some((day(text.get(..at)?)?, clock(text.get(at + 1..)?)?));
    let (day, clock) = match (day(&text), clock(&text)) {
        (Some(day), _) => (day, Time::midnight()),
        (_, Some(clock)) if looks_ahead && clock < now.time() => (now.date().tomorrow().ok()?, clock),
        (_, Some(clock)) => (now.date(), clock),
        _ => text.match_indices(['t', '-', ' ']).find_map(both)?,
    };
    day.to_datetime(clock).to_zoned_datetime(now.time_zone().clone()).ok().map(|it| it.timestamp())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_minutes_unless_they_say_more() {
        let minutes = |text| limit(text).map(|it| it.map(|seconds| seconds / 60));
        for (text, expected) in
            [("30", 30), ("1:01", 2), ("2:00:00", 120), ("1-0", 1440), ("1-1:30", 1530), ("0-0:1:0", 1)]
        {
            assert_eq!(minutes(text), Some(Some(expected)), "{text}");
        }
        assert_eq!(
            ["0", "UNLIMITED", "1h", "", "1:2:3:4"].map(minutes),
            [Some(None), Some(None), None, None, None]
        );
        assert_eq!(
            [short(59), short(3601), short(90061), long(61)],
            ["0:59", "1:00:01", "1-01:01:01", "00:01:01"]
        );
    }

    #[test]
    fn dates_are_read_in_each_of_slurms_spellings() {
        let now = jiff::civil::datetime(2027, 3, 10, 14, 0, 0, 0).to_zoned_datetime(TimeZone::UTC).unwrap();
        for (text, looks_ahead, expected) in [
            ("now+1hour", true, "2027-03-10T15:00:00Z"),
            ("now-2days", false, "2027-03-08T14:00:00Z"),
            ("now+60", true, "2027-03-10T14:01:00Z"),
            ("noon", true, "2027-03-11T12:00:00Z"),
            ("12:00", false, "2027-03-10T12:00:00Z"),
            ("4:30 PM", true, "2027-03-10T16:30:00Z"),
            ("2027-01-20T12:34", false, "2027-01-20T12:34:00Z"),
            ("0101", true, "2028-01-01T00:00:00Z"),
            ("020326", false, "2026-02-03T00:00:00Z"),
            ("02/03-08:00", false, "2027-02-03T08:00:00Z"),
            ("Tomorrow", true, "2027-03-11T00:00:00Z"),
        ] {
            assert_eq!(
                date(text, &now, looks_ahead).map(|it| it.to_string()).as_deref(),
                Some(expected),
                "{text}"
            );
        }
        assert_eq!(["soon", "now+1year", "13/45", "é-é"].map(|text| date(text, &now, true)), [None; 4]);
    }
}
