//! The API's enums as the lower-case words that flags, tables and JSON share.

use allotment_client::pb;
use clap::builder::{PossibleValuesParser, TypedValueParser};

/// No enum of the API has a number beyond it.
const HIGHEST_NUMBER: i32 = 127;

pub trait Word: Copy + TryFrom<i32> + Send + Sync + 'static {
    /// `None` for a value that is unset, or newer than this program.
    fn word(self) -> Option<String>;

    fn word_or_unknown(self) -> String {
        self.word().unwrap_or_else(|| "unknown".to_owned())
    }
}

macro_rules! words {
    ($($name:ident $prefix:literal,)*) => {$(
        impl Word for pb::$name {
            fn word(self) -> Option<String> {
                let word = self.as_str_name().strip_prefix($prefix)?;
                (self != Self::Unspecified).then(|| word.to_ascii_lowercase())
            }
        }
    )*};
}

words! {
    AlertKind "ALERT_KIND_",
    ContainerRuntime "CONTAINER_RUNTIME_",
    DeliveryState "DELIVERY_STATE_",
    EndReason "END_REASON_",
    EventType "EVENT_TYPE_",
    GpuSharingStrategy "GPU_SHARING_STRATEGY_",
    NodeState "NODE_STATE_",
    RejectionKind "REJECTION_KIND_",
    RenewalStatus "RENEWAL_STATUS_",
    Role "ROLE_",
}

/// These are spelled as in SageMaker, whose rules they come from.
impl Word for pb::RuleStatus {
    fn word(self) -> Option<String> {
        (self != Self::Unspecified).then(|| format!("{self:?}"))
    }
}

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
