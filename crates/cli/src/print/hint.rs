//! Commands for the user to type next, written so that they work when pasted.

use std::{env, fs};

use allotment_client::{Brokers, Settings};
use allotment_resources::text::printable;

/// `allot ARGUMENTS`, with `--broker` where the command would otherwise go to another one.
pub fn command(arguments: &str, brokers: &Brokers) -> String {
    let implied = Settings::default().resolve();
    if implied.as_ref() == Ok(brokers) {
        format!("{} {arguments}", program())
    } else {
        format!("{} {arguments} --broker {}", program(), quoted(&brokers.to_string()))
    }
}

/// One word for a shell.
pub fn quoted(text: &str) -> String {
    let text = printable(text);
    shlex::try_quote(&text).expect("a printable text has no NUL").into_owned()
}

/// `allot` if that runs this program, and else its path, as under `cargo run`.
pub fn program() -> String {
    let on_path = env::var_os("PATH")
        .and_then(|path| env::split_paths(&path).find_map(|dir| fs::canonicalize(dir.join("allot")).ok()));
    match env::current_exe() {
        Ok(this) if on_path.as_ref() != Some(&this) => quoted(&this.to_string_lossy()),
        _ => "allot".to_owned(),
    }
}
