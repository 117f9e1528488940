//! Label selectors: their meaning and their syntax.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::limits::{MAX_SELECTOR, MAX_SELECTOR_DEPTH, MAX_SELECTOR_TESTS};
use crate::{Name, NodeCapacity};

/// A condition on a node's labels.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Selector {
    /// The label is set, to anything.
    Has(Name),
    /// The label is set to one of these values, which are sorted.
    In(Name, Arc<[Name]>),
    Not(Box<Selector>),
    And(Box<[Selector]>),
    Or(Box<[Selector]>),
}

impl Selector {
    pub fn matches(&self, node: &NodeCapacity) -> bool {
        match self {
            Self::Has(key) => node.label(key).is_some(),
            Self::In(key, values) => node.label(key).is_some_and(|value| values.binary_search(value).is_ok()),
            Self::Not(inner) => !inner.matches(node),
            Self::And(all) => all.iter().all(|inner| inner.matches(node)),
            Self::Or(any) => any.iter().any(|inner| inner.matches(node)),
        }
    }

    /// About how many bytes its text takes.
    pub fn weight(&self) -> usize {
        8 + match self {
            Self::Has(key) => key.len(),
            Self::In(key, values) => key.len() + values.iter().map(|value| value.len() + 4).sum::<usize>(),
            Self::Not(inner) => inner.weight(),
            Self::And(terms) | Self::Or(terms) => terms.iter().map(Self::weight).sum(),
        }
    }

    /// One form for selectors that differ only in order, grouping, repeats and double negation.
    fn normalized(self) -> Self {
        let is_and = matches!(self, Self::And(_));
        match self {
            Self::Has(_) => self,
            Self::In(_, ref values) if values.len() == 1 => self,
            Self::In(key, values) => Self::In(key, sorted_once(values.to_vec()).into()),
            Self::Not(inner) => match inner.normalized() {
                Self::Not(twice) => *twice,
                inner => negate(inner),
            },
            Self::And(terms) | Self::Or(terms) => {
                let mut flat: Vec<Self> = Vec::with_capacity(terms.len());
                for term in terms.into_iter().map(Self::normalized) {
                    match term {
                        Self::And(inner) if is_and => flat.extend(inner),
                        Self::Or(inner) if !is_and => flat.extend(inner),
                        term => flat.push(term),
                    }
                }
                let mut flat = sorted_once(flat);
                // `a=x or a=y` is `a in (x, y)`, and `a!=x and a!=y` is `a notin (x, y)`.
                flat.dedup_by(|later, earlier| {
                    let tests = match (later, earlier) {
                        (Self::Not(later), Self::Not(earlier)) if is_and => (&mut **later, &mut **earlier),
                        _ if is_and => return false,
                        tests => tests,
                    };
                    let (Self::In(key, more), Self::In(same, values)) = tests else { return false };
                    (key == same).then(|| *values = sorted_once([&**values, more].concat()).into()).is_some()
                });
                match flat.len() {
                    1 => flat.remove(0),
                    _ if is_and => Self::And(flat.into()),
                    _ => Self::Or(flat.into()),
                }
            }
        }
    }
}

/// It parses as a selector that means the same.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = |text: &Name| {
            let is_keyword =
                ["and", "or", "not", "in", "notin"].iter().any(|it| it.eq_ignore_ascii_case(text));
            match text.is_empty() || is_keyword || text.contains(ends_word) {
                true => format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")),
                false => text.to_string(),
            }
        };
        let grouped = |term: &Self| match term {
            Self::And(_) | Self::Or(_) if std::mem::discriminant(term) != std::mem::discriminant(self) => {
                format!("({term})")
            }
            _ => term.to_string(),
        };
        let test = |key, values: &[Name], [one, many]: [&str; 2]| match values {
            [value] => format!("{}{one}{}", word(key), word(value)),
            _ => format!("{} {many} ({})", word(key), Vec::from_iter(values.iter().map(word)).join(", ")),
        };
        f.write_str(&match self {
            Self::Has(key) => word(key),
            Self::In(key, values) => test(key, values, ["=", "in"]),
            Self::Not(inner) if let Self::In(key, values) = &**inner => test(key, values, ["!=", "notin"]),
            Self::Not(inner) => format!("not {}", grouped(inner)),
            Self::And(terms) => Vec::from_iter(terms.iter().map(grouped)).join(" and "),
            Self::Or(terms) => Vec::from_iter(terms.iter().map(grouped)).join(" or "),
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SelectorError {
    #[error(
        "expected {expected} at character {at}; a selector looks like `zone=a and not spot`, \
         and a value with spaces or punctuation goes in double quotes"
    )]
    Syntax { expected: &'static str, at: usize },
    #[error("is longer than {MAX_SELECTOR} bytes; give the nodes a common label instead")]
    TooLong,
    #[error("has more than {MAX_SELECTOR_TESTS} tests; `KEY in (a, b, …)` counts as one")]
    TooManyTests,
    #[error("nests deeper than {MAX_SELECTOR_DEPTH} levels; use fewer parentheses and `not`s")]
    TooDeep,
}

/// It gives the normal form, so that spelling changes no fingerprint.
impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        if text.len() > MAX_SELECTOR {
            return Err(SelectorError::TooLong);
        }
        let mut parser = Parser { text, rest: text, tests: 0 };
        let selector = parser.any(0)?;
        if parser.rest.trim_start().is_empty() {
            Ok(selector.normalized())
        } else {
            Err(parser.expected("`and`, `or` or the end"))
        }
    }
}

struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
    tests: usize,
}

type Parsed<T = Selector> = Result<T, SelectorError>;

impl Parser<'_> {
    fn any(&mut self, depth: usize) -> Parsed {
        self.series(|it| it.all(depth), |it| it.sign("||") || it.sign("|") || it.keyword("or"), Selector::Or)
    }

    fn all(&mut self, depth: usize) -> Parsed {
        let and = |it: &mut Self| it.sign("&&") || it.sign("&") || it.sign(",") || it.keyword("and");
        self.series(|it| it.term(depth), and, Selector::And)
    }

    /// One item, or several that are joined.
    fn series(
        &mut self,
        item: impl Fn(&mut Self) -> Parsed,
        joint: impl Fn(&mut Self) -> bool,
        join: fn(Box<[Selector]>) -> Selector,
    ) -> Parsed {
        let first = item(self)?;
        if !joint(self) {
            return Ok(first);
        }
        let mut items = vec![first, item(self)?];
        while joint(self) {
            items.push(item(self)?);
        }
        Ok(join(items.into()))
    }

    fn term(&mut self, depth: usize) -> Parsed {
        if depth > MAX_SELECTOR_DEPTH {
            Err(SelectorError::TooDeep)
        } else if self.sign("!") || self.keyword("not") {
            self.term(depth + 1).map(negate)
        } else if self.sign("(") {
            let inner = self.any(depth + 1)?;
            self.close().map(|()| inner)
        } else {
            self.test()
        }
    }

    fn test(&mut self) -> Parsed {
        self.tests += 1;
        if self.tests > MAX_SELECTOR_TESTS {
            return Err(SelectorError::TooManyTests);
        }
        let key = self.word("a label")?;
        Ok(if self.sign("==") || self.sign("=") {
            Selector::In(key, Arc::new([self.word("a value")?]))
        } else if self.sign("!=") {
            negate(Selector::In(key, Arc::new([self.word("a value")?])))
        } else if self.keyword("in") {
            Selector::In(key, self.list()?)
        } else if self.keyword("notin") {
            negate(Selector::In(key, self.list()?))
        } else {
            Selector::Has(key)
        })
    }

    fn list(&mut self) -> Parsed<Arc<[Name]>> {
        if !self.sign("(") {
            return Err(self.expected("`(`"));
        }
        let mut values = vec![self.word("a value")?];
        while self.sign(",") {
            values.push(self.word("a value")?);
        }
        self.close()?;
        Ok(values.into())
    }

    fn close(&mut self) -> Parsed<()> {
        if self.sign(")") { Ok(()) } else { Err(self.expected("`)`")) }
    }

    fn word(&mut self, what: &'static str) -> Parsed<Name> {
        if self.sign("\"") {
            return self.quoted();
        }
        let (word, rest) = self.rest.split_at(self.rest.find(ends_word).unwrap_or(self.rest.len()));
        if word.is_empty() {
            return Err(self.expected(what));
        }
        self.rest = rest;
        Ok(word.into())
    }

    fn quoted(&mut self) -> Parsed<Name> {
        let mut word = String::new();
        let mut chars = self.rest.chars();
        while let Some(c) = chars.next() {
            match c {
                '"' => {
                    self.rest = chars.as_str();
                    return Ok(word.into());
                }
                '\\' => word.extend(chars.next()),
                _ => word.push(c),
            }
        }
        self.rest = "";
        Err(self.expected("a closing `\"`"))
    }

    #[inline]
    fn sign(&mut self, sign: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    fn keyword(&mut self, keyword: &str) -> bool {
        let split = self.rest.trim_start().split_at_checked(keyword.len());
        let is_it = |(word, rest): &(&str, &str)| {
            word.eq_ignore_ascii_case(keyword) && rest.chars().next().is_none_or(ends_word)
        };
        split.filter(is_it).map(|(_, rest)| self.rest = rest).is_some()
    }

    fn expected(&self, expected: &'static str) -> SelectorError {
        let read = &self.text[..self.text.len() - self.rest.trim_start().len()];
        SelectorError::Syntax { expected, at: read.chars().count() + 1 }
    }
}

/// `<`, `>` and `'` do too, so that `mem>4` is refused and not read as a label's name.
fn ends_word(c: char) -> bool {
    c.is_whitespace() || matches!(c, '(' | ')' | '!' | '=' | ',' | '&' | '|' | '"' | '\'' | '<' | '>')
}

fn sorted_once<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items.dedup();
    items
}

fn negate(selector: Selector) -> Selector {
    Selector::Not(Box::new(selector))
}

#[cfg(test)]
mod tests {
    use proptest::test_runner::{Config, RngSeed};
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;

    const KEYS: [&str; 2] = ["a", "b"];
    const VALUES: [&str; 3] = ["x", "y", "z"];

    fn selector() -> impl Strategy<Value = Selector> {
        let key = || select(&KEYS).prop_map(Name::from);
        let is_in = (key(), vec(select(&VALUES).prop_map(Name::from), 1..3)).prop_map(|(key, mut values)| {
            values.sort();
            Selector::In(key, values.into())
        });
        prop_oneof![1 => key().prop_map(Selector::Has), 3 => is_in].prop_recursive(4, 24, 3, |inner| {
            prop_oneof![
                inner.clone().prop_map(negate),
                vec(inner.clone(), 1..4).prop_map(|terms| Selector::And(terms.into())),
                vec(inner, 1..4).prop_map(|terms| Selector::Or(terms.into())),
            ]
        })
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(2000) })]

        #[test]
        fn the_normal_form_matches_the_same_nodes(selector in selector()) {
            let normal = selector.clone().normalized();
            let values = || VALUES.map(Some).into_iter().chain([None]);
            for values in values().flat_map(|a| values().map(move |b| [a, b])) {
                let labels = KEYS.into_iter().zip(values).filter_map(|(key, value)| Some((key.into(), value?.into())));
                let node = NodeCapacity { labels: labels.collect(), ..NodeCapacity::default() };
                prop_assert_eq!(normal.matches(&node), selector.matches(&node), "{:?} on {:?}", normal, values);
            }
            prop_assert_eq!(selector.to_string().parse(), Ok(normal.clone()));
            prop_assert_eq!(normal.clone().normalized(), normal);
        }
    }

    #[test]
    fn spellings_mean_what_they_say() {
        let labels = [("zone", "a"), ("ssd", ""), ("note", "two words")];
        let labels = labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        let node = NodeCapacity { name: "n1".into(), labels, ..NodeCapacity::default() };
        for (text, expected) in [
            ("ssd", true),
            ("!ssd", false),
            ("zone=a, ssd", true),
            ("zone == b || name=n1", true),
            ("zone!=a", false),
            ("rack!=r1", true),
            ("zone in (c, b, a) AND not spot", true),
            ("zone notin (a)", false),
            ("spot and zone=b or ssd", true),
            ("spot and (zone=b or ssd)", false),
            (r#"note="two \words""#, true),
            ("nothing", false),
        ] {
            assert_eq!(text.parse::<Selector>().unwrap().matches(&node), expected, "{text}");
        }
    }

    #[test]
    fn odd_words_are_written_in_quotes() {
        let text = r#""not"="a \"b\" \\" and zone notin ("", "(")"#;
        assert_eq!(text.parse::<Selector>().unwrap().to_string(), text);
    }

    #[test]
    fn lists_equal_their_single_tests() {
        for (list, tests) in [("a in (x, y)", "a=y or a=x"), ("a notin (x, y)", "a!=y and a!=x")] {
            assert_eq!(list.parse::<Selector>(), tests.parse());
        }
    }

    #[test]
    fn mistakes_are_located() {
        for (text, place) in
            [("", 1), ("a=", 3), ("(a", 3), ("a b", 3), ("mem>4", 4), ("é=\"x", 5), ("a in b", 6)]
        {
            let error = text.parse::<Selector>().unwrap_err();
            assert!(matches!(error, SelectorError::Syntax { at, .. } if at == place), "{text}: {error}");
        }
    }

    #[test]
    fn size_and_nesting_are_bounded() {
        assert_eq!("(".repeat(10_000).parse::<Selector>(), Err(SelectorError::TooDeep));
        assert_eq!(
            ["a"; MAX_SELECTOR_TESTS + 1].join(",").parse::<Selector>(),
            Err(SelectorError::TooManyTests)
        );
        assert!(["a"; MAX_SELECTOR_TESTS].join(",").parse::<Selector>().is_ok());
        assert_eq!("a".repeat(MAX_SELECTOR + 1).parse::<Selector>(), Err(SelectorError::TooLong));
    }
}
