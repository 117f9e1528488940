//! The patterns of files' names, as in `slurm-%A_%4a.out`.

use itertools::Itertools;

/// What `%a` gives in a job that is no array.
pub const NO_INDEX: u32 = u32::MAX - 1;

/// `value` gets each letter with its width. Slurm leaves an unknown one as it is.
pub fn fill(pattern: &str, value: impl Fn(char, usize) -> Option<String>) -> String {
    let (mut path, mut rest) = (String::new(), pattern.chars());
    while let Some(next) = rest.next() {
        if next != '%' {
            path.push(next);
            continue;
        }
        let digits: String = rest.take_while_ref(char::is_ascii_digit).collect();
        let (width, letter) = (digits.parse().unwrap_or(0).min(10), rest.next());
        path += &letter.and_then(|it| value(it, width)).unwrap_or_else(|| {
            let percent = value('%', 0).unwrap_or_default();
            format!("{percent}{digits}{}", String::from_iter(letter))
        });
    }
    path
}

pub fn padded(number: impl Into<u64>, width: usize) -> Option<String> {
    Some(format!("{:0width$}", number.into()))
}

/// Of a batch script's output, as a job's own pattern. A backslash turns all replacing off.
pub fn for_job(pattern: &str, is_array: bool) -> String {
    if pattern.contains('\\') {
        return pattern.replace('\\', "").replace('%', "%%");
    }
    let own =
        |letter, width| Some(if width == 0 { format!("%{letter}") } else { format!("%{width}{letter}") });
    fill(pattern, |letter, width| match letter {
        'A' => own('j', width),
        'a' if is_array => own('a', width),
        'a' => padded(NO_INDEX, width),
        'j' | 'J' => own('i', width),
        'n' | 't' => padded(0u32, width),
        's' => Some("batch".to_owned()),
        'N' | 'u' | 'x' | '%' => own(letter, 0),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_letter_keeps_its_meaning_and_no_other_gains_one() {
        assert_eq!(for_job("%x-%A_%4a.%j.%t%%%i%", true), "%x-%j_%4a.%i.0%%%%i%%");
        assert_eq!(for_job("%a", false), "4294967294");
        assert_eq!(for_job("\\%j", false), "%%j");
    }
}
