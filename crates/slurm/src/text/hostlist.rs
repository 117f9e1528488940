//! Lists of nodes, as in `n[01-03,7],login`.

use anyhow::Context;
use itertools::Itertools;

/// As in Slurm.
const MOST: usize = 64 << 10;

/// At the commas and spaces that are not between brackets.
pub fn split(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let ends_name = move |it: char| {
        depth += i32::from(it == '[') - i32::from(it == ']');
        depth == 0 && (it == ',' || it.is_whitespace())
    };
    text.split(ends_name).filter(|it| !it.is_empty())
}

pub fn expand(text: &str) -> anyhow::Result<Vec<String>> {
    let mut names = Vec::new();
    for pattern in split(text) {
        let invalid =
            || format!("Invalid hostlist: {text}; write it as in n[1-4],n7, with at most {MOST} names");
        names.extend(expand_one(pattern, MOST.saturating_sub(names.len())).with_context(invalid)?);
    }
    Ok(names)
}

fn expand_one(mut pattern: &str, most: usize) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    // A stray bracket is left for the last line to refuse.
    while let Some((prefix, rest)) = pattern.split_once('[').filter(|(prefix, _)| !prefix.contains(']')) {
        let (list, mut numbers);
        ((list, pattern), numbers) = (rest.split_once(']')?, Vec::new());
        for range in list.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (width, first, last) = (first.len(), first.parse::<u64>().ok()?, last.parse::<u64>().ok()?);
            let count = usize::try_from(last.checked_sub(first)?).ok()?.saturating_add(numbers.len() + 1);
            (count.saturating_mul(names.len()) <= most).then_some(())?;
            numbers.extend((first..=last).map(|number| format!("{prefix}{number:0width$}")));
        }
        names = names
            .iter()
            .cartesian_product(&numbers)
            .map(|(name, number)| format!("{name}{number}"))
            .collect();
    }
    (!pattern.contains(']')).then(|| names.into_iter().map(|name| name + pattern).collect())
}

/// What stands before a name's last digits, their value and how many they are.
type Key<'a> = (&'a str, Option<u64>, usize);

/// It sorts `n9` before `n10`.
pub fn key(name: &str) -> Key<'_> {
    let prefix = name.trim_end_matches(|it: char| it.is_ascii_digit());
    name[prefix.len()..]
        .parse()
        .map_or((name, None, 0), |number| (prefix, Some(number), name.len() - prefix.len()))
}

/// It keeps the order, which is that of the ranks.
pub fn compress<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let groups = names.into_iter().map(key).chunk_by(|&(prefix, number, _)| (prefix, number.is_some()));
    let show = |((prefix, is_numbered), group): ((&str, bool), Vec<Key>)| {
        if !is_numbered {
            return vec![prefix; group.len()].join(",");
        }
        let singles =
            group.iter().map(|&(_, number, width)| (number.unwrap_or(0), number.unwrap_or(0), width));
        let ranges = singles.coalesce(|one @ (first, last, width), next @ (number, _, digits)| {
            let follows = last.checked_add(1) == Some(number) && format!("{number:0width$}").len() == digits;
            if follows { Ok((first, number, width)) } else { Err((one, next)) }
        });
        let show = |(first, last, width)| {
            if first == last { format!("{first:0width$}") } else { format!("{first:0width$}-{last:0width$}") }
        };
        let list = ranges.map(show).join(",");
        if group.len() == 1 { format!("{prefix}{list}") } else { format!("{prefix}[{list}]") }
    };
    groups.into_iter().map(|(kind, group)| show((kind, group.collect()))).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compressing_undoes_expanding() {
        for text in ["n[01-03,7],login", "n[9-11]", "n[2,1]", "a1,b,b", "n[08-10,011]"] {
            assert_eq!(compress(expand(text).unwrap().iter().map(|it| &**it)), text);
        }
        assert_eq!(expand("r[1-2]n[1-2]-ib x").unwrap(), ["r1n1-ib", "r1n2-ib", "r2n1-ib", "r2n2-ib", "x"]);
        for text in
            ["n[1-", "n[3-1]", "n]", "a],n[1]", "n[a]", "n[0-18446744073709551615]", "n[1-999][1-999]"]
        {
            assert!(expand(text).is_err(), "{text}");
        }
    }
}
