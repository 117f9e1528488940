//! Reads the API's enums from flags, by their words.

pub use allotment_api::words::Word;
use clap::builder::{PossibleValuesParser, TypedValueParser};

/// No enum of the API has a number beyond it.
const HIGHEST_NUMBER: i32 = 127;

fn all<W: Word>() -> impl Iterator<Item = (String, W)> {
    let values = (0..=HIGHEST_NUMBER).filter_map(|number| W::try_from(number).ok());
    values.filter_map(|value| Some((value.word()?, value)))
}

/// Reads a flag's value, and lists the words in help and completions. It needs `ignore_case`.
pub fn parser<W: Word>() -> impl TypedValueParser<Value = W> {
    // clap keeps possible values for the life of the program.
    PossibleValuesParser::new(all::<W>().map(|(word, _)| &*word.leak())).try_map(|text| {
        all()
            .find(|(word, _)| word.eq_ignore_ascii_case(&text))
            .map(|(_, value)| value)
            .ok_or("it is unknown")
    })
}
