//! Sizes, signals, generic resources and arrays.

use anyhow::{Context, bail};
use itertools::Itertools;
use nix::sys::signal::Signal;

const UNITS: [char; 5] = ['K', 'M', 'G', 'T', 'P'];

/// In bytes, rounded up to whole MiB, which a bare number counts.
pub fn size(text: &str) -> Option<u64> {
    let text = text.to_uppercase();
    let (digits, unit) = text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
    let is_it = |it: &char| unit.strip_prefix(*it).is_some_and(|rest| ["", "B", "IB"].contains(&rest));
    let power = if unit.is_empty() { 1 } else { UNITS.iter().position(is_it)? };
    digits.parse::<u64>().ok()?.checked_mul(1024 << (10 * power))?.checked_next_multiple_of(1 << 20)
}

/// In the largest unit from `least` up of which it is a whole number, or else in `only`.
pub fn show_size(bytes: i64, least: char, only: Option<char>) -> String {
    let units = (1..).zip(UNITS).map(|(power, unit)| (1i64 << (10 * power), unit));
    let fits = |&(size, unit): &(i64, char)| {
        only.map_or(unit == least || (bytes % size == 0 && bytes > 0), |it| it == unit)
    };
    match units.filter(fits).last().unwrap_or((1 << 10, 'K')) {
        _ if bytes == 0 => "0".to_owned(),
        (size, unit) if bytes % size == 0 || unit == least => format!("{}{unit}", bytes / size),
        (size, unit) => format!("{:.2}{unit}", bytes as f64 / size as f64),
    }
}

pub fn signal(text: &str) -> Option<i32> {
    let named = || format!("SIG{}", text.to_uppercase().trim_start_matches("SIG")).parse::<Signal>().ok();
    text.parse().ok().filter(|number| (1..=31).contains(number)).or_else(|| named().map(|it| it as i32))
}

/// One `NAME[:TYPE][:COUNT]`.
#[derive(Debug, Clone, PartialEq)]
pub struct Gres {
    pub name: String,
    pub model: Option<String>,
    pub count: u64,
}

pub fn gres(text: &str) -> Option<Vec<Gres>> {
    let one = |text: &str| {
        let text = text.trim().trim_start_matches("gres:").trim_start_matches("gres/");
        let mut parts = text.split([':', '=']).collect_vec();
        let count = parts[1..].last().and_then(|last| last.parse().ok());
        parts.truncate(parts.len() - usize::from(count.is_some()));
        let gres = Gres {
            name: parts[0].to_owned(),
            model: parts.get(1).map(|&it| it.to_owned()),
            count: count.unwrap_or(1),
        };
        (parts.len() <= 2 && !parts.contains(&"")).then_some(gres)
    };
    text.split(',').filter(|it| !it.eq_ignore_ascii_case("none")).map(one).collect()
}

/// `[TYPE:]COUNT`.
pub fn gpus(text: &str) -> Option<Gres> {
    text.rsplit(':').next()?.parse::<u32>().ok()?;
    gres(&format!("gpu:{text}"))?.into_iter().exactly_one().ok()
}

/// The first index, the last, and the step.
pub type Range = (u32, u32, u32);

/// Ranges that follow each other, and how many tasks may run at once.
pub fn array(text: &str) -> anyhow::Result<(Vec<Range>, u32)> {
    /// Of ranges that are interleaved, and so are taken apart.
    const MOST_SINGLE: usize = 100_000;
    let invalid =
        || format!("Invalid job array specification {text:?}; write it as in 0-15, 1,3,5 or 0-15:4%2");
    let bare = text.replace(['[', ']', ' '], "");
    let (list, most) = bare.split_once('%').unwrap_or((&bare, "0"));
    let range = |text: &str| {
        let (span, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        let (first, last, step): Range = (first.parse().ok()?, last.parse().ok()?, step.parse().ok()?);
        Some((first, last - last.checked_sub(first)?.checked_rem(step)?, step))
    };
    let ranges: Option<Vec<_>> = list.split(',').filter(|it| !it.is_empty()).map(range).collect();
    let mut ranges = ranges.filter(|it| !it.is_empty()).with_context(invalid)?;
    ranges.sort();
    if ranges.iter().tuple_windows().any(|(one, next)| next.0 <= one.1) {
        let all = ranges.iter().flat_map(|&range| indexes(range)).take(MOST_SINGLE + 1).collect_vec();
        if all.len() > MOST_SINGLE {
            bail!("{}, with ranges that do not overlap", invalid());
        }
        ranges = all.into_iter().sorted().dedup().map(|index| (index, index, 1)).collect();
    }
    Ok((joined(ranges).collect(), most.parse().ok().with_context(invalid)?))
}

pub fn indexes((first, last, step): Range) -> impl Iterator<Item = u32> + Clone {
    (first..=last).step_by(step as usize)
}

fn joined(ranges: impl IntoIterator<Item = Range>) -> impl Iterator<Item = Range> {
    let is_dense = |(first, last, step): Range| step == 1 || first == last;
    ranges.into_iter().coalesce(move |one, next| {
        match is_dense(one) && is_dense(next) && next.0 - 1 == one.1 {
            true => Ok((one.0, next.1, 1)),
            false => Err((one, next)),
        }
    })
}

pub fn show_array(ranges: &[Range], max_running: u32) -> String {
    let show = |range: Range| match range {
        (first, last, _) if first == last => first.to_string(),
        (first, last, 1) => format!("{first}-{last}"),
        (first, last, step) => format!("{first}-{last}:{step}"),
    };
    let most = if max_running > 0 { format!("%{max_running}") } else { String::new() };
    joined(ranges.iter().copied()).map(show).join(",") + &most
}

/// As in `4(x2),3`.
pub fn counts(each: impl Iterator<Item = u32>) -> String {
    each.dedup_with_count()
        .map(|(times, it)| if times > 1 { format!("{it}(x{times})") } else { it.to_string() })
        .join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_mebibytes_unless_they_have_a_unit() {
        let mib = |text| size(text).map(|bytes| bytes >> 20);
        assert_eq!(["4000", "4g", "4GB", "1K", "2T"].map(mib), [4000, 4096, 4096, 1, 2 << 20].map(Some));
        assert_eq!(["", "1.5G", "4X", "-1", "99999999999999T"].map(mib), [None; 5]);
        let shown = [(4 << 30, None), (4000 << 20, None), (1536 << 20, Some('G'))]
            .map(|(it, only)| show_size(it, 'M', only));
        assert_eq!(shown, ["4G", "4000M", "1.50G"]);
    }

    #[test]
    fn arrays_are_sets_of_indexes() {
        let again = |text| array(text).ok().map(|(ranges, most)| show_array(&ranges, most));
        assert_eq!(again("3,1,2,7-15:4%2").as_deref(), Some("1-3,7-15:4%2"));
        assert_eq!(again("0-8:2,1-3,3,").as_deref(), Some("0-4,6,8"));
        assert_eq!(["", "5-1", "1-5:0", "a", "1%x", "0-999999,5"].map(again), [const { None }; 6]);
    }

    #[test]
    fn generic_resources_have_a_type_and_a_count_or_not() {
        let read =
            |text| gres(text).unwrap().into_iter().map(|it| (it.name, it.model, it.count)).collect_vec();
        assert_eq!(
            read("gpu:a100:2,gres/fpga"),
            [("gpu".into(), Some("a100".into()), 2), ("fpga".into(), None, 1)]
        );
        assert_eq!((gres("gpu::1"), gpus("a100"), gpus("a100:4").map(|it| it.count)), (None, None, Some(4)));
    }
}
