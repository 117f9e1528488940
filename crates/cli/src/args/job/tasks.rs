//! Ids of jobs and tasks, and lists of indexes. `fuzz` includes this file, so it uses nothing else of this crate.

use std::{fmt, str::FromStr};

use allotment_client::pb;

/// A job, or with an index one of its tasks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Target {
    pub id: u32,
    pub index: Option<u32>,
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (id, index) =
            text.trim().split_once('_').map_or((text.trim(), None), |(id, index)| (id, Some(index)));
        let parsed = id.parse().ok().zip(index.map(str::parse).transpose().ok());
        parsed
            .map(|(id, index)| Self { id, index })
            .ok_or("expected a job's id, such as 17, or a task's, such as 17_3")
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.id)?;
        self.index.map_or(Ok(()), |index| write!(f, "_{index}"))
    }
}

pub fn job_id(text: &str) -> Result<u32, &'static str> {
    match text.parse()? {
        Target { id, index: None } => Ok(id),
        _ => Err("expected a whole job, such as 17; --after-each goes task by task"),
    }
}

/// The value of `--array`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Array {
    pub ranges: Vec<pb::IndexRange>,
    pub max_running: Option<u32>,
}

pub fn array(text: &str) -> Result<Array, String> {
    let text = text.trim().trim_start_matches('[').trim_end_matches(']');
    let (ranges, most) = text.split_once('%').map_or((text, None), |(ranges, most)| (ranges, Some(most)));
    let number = |text: &str| {
        text.trim()
            .parse::<u32>()
            .map_err(|_| format!("{text:?} is no index; expected a list such as 0-99, 1,5,9 or 0-99:10%4"))
    };
    let range = |text: &str| {
        let (span, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        match (number(first)?, number(last)?, number(step)?) {
            (first, last, _) if last < first => Err(format!("{span} is empty; write the lower index first")),
            (.., 0) => Err("a step must be at least 1".to_owned()),
            (first, last, step) => Ok(pb::IndexRange { first, last, step }),
        }
    };
    let limit =
        |text| number(text).ok().filter(|&it| it > 0).ok_or("after %: expected a whole number, at least 1");
    let max_running = most.map(limit).transpose()?;
    let ranges = if ranges.is_empty() && most.is_some() {
        Ok(Vec::new())
    } else {
        ranges.split(',').map(range).collect()
    };
    Ok(Array { ranges: ranges?, max_running })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrays_are_read_as_slurm_writes_them() {
        let read = |text| {
            array(text).map(|it| {
                (Vec::from_iter(it.ranges.iter().map(|it| (it.first, it.last, it.step))), it.max_running)
            })
        };
        assert_eq!(read("0-99"), Ok((vec![(0, 99, 1)], None)));
        assert_eq!(read("[1, 5,10-20:5%4]"), Ok((vec![(1, 1, 1), (5, 5, 1), (10, 20, 5)], Some(4))));
        assert_eq!(read("%2"), Ok((Vec::new(), Some(2))));
        for (text, cause) in [
            ("", "no index"),
            ("9-1", "empty"),
            ("1-9:0", "step"),
            ("1%0", "at least 1"),
            ("1..9", "no index"),
        ] {
            assert!(read(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
