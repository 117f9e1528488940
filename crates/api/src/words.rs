//! The API's enums as the lower-case words that flags, tables and JSON share.

use crate::pb;

pub trait Word: Copy + TryFrom<i32> + Send + Sync + 'static {
    /// `None` for a value that is unset, or newer than this program.
    fn word(self) -> Option<String>;

    fn word_or_unknown(self) -> String {
        self.word().unwrap_or_else(|| "unknown".to_owned())
    }
}

/// The build script calls it for each enum.
macro_rules! words {
    ($name:ty $(, $number:literal => $word:literal)*) => {
        impl Word for $name {
            fn word(self) -> Option<String> {
                match self as i32 {
                    $($number => Some($word.to_owned()),)*
                    _ => None,
                }
            }
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/words.rs"));
