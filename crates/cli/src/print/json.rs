//! Prints the API's messages for `--json`.

pub use allotment_api::json::*;

use crate::print::output;

pub fn print(message: &impl ToJson) -> anyhow::Result<()> {
    output::print_json(&Json(message))
}
