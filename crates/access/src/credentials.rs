//! The broker's file of token hashes and revoked certificates, which both it and its operator edit.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use allotment_proto::{Invalid, check, pb};
use allotment_resources::Name;
use jiff::Timestamp;
use toml_edit::{DocumentMut, Item, Table, TableLike, value};

use crate::files::{self, Readers};
use crate::token::Digest;
use crate::{FileError, Rights};

/// Of tokens, and of revoked names. Each change rewrites the file. Nodes that join take no entry.
pub const MAX_TOKENS: usize = 20_000;

const TOKENS: &str = "tokens";
const REVOKED: &str = "revoked_certificates";
const TOKEN_KEYS: [&str; 6] = ["sha256", "role", "tenant", "user", "node", "expires"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TokenEntry {
    pub digest: Digest,
    pub rights: Rights,
    pub expires: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Credentials {
    pub tokens: BTreeMap<Name, TokenEntry>,
    /// A name's certificates are refused if they start no later than this.
    pub revoked: HashMap<Name, Timestamp>,
}

/// Edits keep the file's comments and order.
pub struct CredentialsFile {
    path: PathBuf,
    document: DocumentMut,
}

impl CredentialsFile {
    pub fn empty(path: &Path) -> Self {
        Self { path: path.to_owned(), document: DocumentMut::new() }
    }

    pub fn open(path: &Path) -> Result<Self, FileError> {
        Self::parse(path, &files::read(path)?)
    }

    /// As if the file at `path` held `text`.
    pub fn parse(path: &Path, text: &str) -> Result<Self, FileError> {
        // The parser's own text would quote the line, where a token may have been pasted.
        let document = text.parse().map_err(|error: toml_edit::TomlError| {
            let line = text[..error.span().map_or(0, |span| span.start)].matches('\n').count() + 1;
            FileError::new(path, format_args!("line {line} is not TOML: {}", error.message().trim()))
        })?;
        Ok(Self { path: path.to_owned(), document })
    }

    pub fn credentials(&self) -> Result<Credentials, FileError> {
        read(&self.document).map_err(|problem| FileError::new(&self.path, problem))
    }

    pub fn add_token(&mut self, name: &str, TokenEntry { digest, rights, expires }: &TokenEntry) {
        let pb::Rights { tenant, user, node, .. } = rights.into();
        let expires = expires.map(|time| time.to_string()).unwrap_or_default();
        let values = [hex::encode(digest), rights.role().to_owned(), tenant, user, node, expires];
        let entry: Table = TOKEN_KEYS.into_iter().zip(values).filter(|(_, text)| !text.is_empty()).collect();
        self.section(TOKENS).insert(name, entry.into());
    }

    pub fn remove_token(&mut self, name: &str) -> bool {
        self.section(TOKENS).remove(name).is_some()
    }

    pub fn revoke_certificates(&mut self, name: &str, until: Timestamp) {
        self.section(REVOKED).insert(name, value(until.to_string()));
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn text(&self) -> String {
        self.document.to_string()
    }

    pub fn save(&self) -> Result<(), FileError> {
        files::write(&self.path, &self.text(), Readers::Owner)
    }

    /// The file must have passed [`credentials`](Self::credentials).
    fn section(&mut self, name: &str) -> &mut dyn TableLike {
        let mut new = Table::new();
        new.set_implicit(true);
        self.document.entry(name).or_insert(new.into()).as_table_like_mut().expect("it was checked")
    }
}

/// Names are logged and stored, so a token that is pasted in the place of one is refused, and not shown.
pub fn credential_name(field: &str, text: &str) -> Result<Name, Invalid> {
    if crate::token::is_among(text) {
        return Err(Invalid::new(
            field,
            "looks like a token's secret; give the name that `allot token list` shows",
        ));
    }
    check::name(field, text)
}

fn read(document: &DocumentMut) -> Result<Credentials, String> {
    let (mut credentials, mut names) = (Credentials::default(), HashMap::new());
    for (section, entries) in document.iter() {
        let entries = entries.as_table_like().filter(|_| [TOKENS, REVOKED].contains(&section));
        let entries = entries.ok_or_else(|| {
            format!("{section:?} is out of place; the sections are [{TOKENS}.NAME] and [{REVOKED}]")
        })?;
        check::at_most(section, entries.len(), MAX_TOKENS).map_err(|invalid| invalid.to_string())?;
        for (name, item) in entries.iter() {
            let name =
                credential_name("a name", name).map_err(|invalid| format!("in {section}, {invalid}"))?;
            let within = |problem| format!("in {section}.{name:?}, {problem}");
            if section == REVOKED {
                credentials.revoked.insert(name.clone(), time("the value", item).map_err(within)?);
                continue;
            }
            let token = token(item).map_err(within)?;
            if let Some(other) = names.insert(token.digest, name.clone()) {
                return Err(within(format!("sha256 is that of {other:?} too; give each a token of its own")));
            }
            credentials.tokens.insert(name, token);
        }
    }
    Ok(credentials)
}

fn token(item: &Item) -> Result<TokenEntry, String> {
    let keys = || TOKEN_KEYS.join(", ");
    let entry =
        item.as_table_like().ok_or_else(|| format!("a section is expected, with the keys {}", keys()))?;
    if let Some((key, _)) = entry.iter().find(|(key, _)| !TOKEN_KEYS.contains(key)) {
        return Err(format!("the key {key:?} is unknown; the keys are {}", keys()));
    }
    let text = |key| {
        entry.get(key).map_or(Some(""), Item::as_str).ok_or_else(|| format!("{key} must be a text in quotes"))
    };
    let digest = hex::FromHex::from_hex(text("sha256")?.trim())
        .map_err(|_| "sha256 must be the 64 digits that `printf %s TOKEN | sha256sum` prints")?;
    let rights = Rights::from_words(text("role")?, text("tenant")?, text("user")?, text("node")?);
    let expires = entry.get("expires").map(|item| time("expires", item)).transpose()?;
    Ok(TokenEntry { digest, rights: rights.map_err(|invalid| invalid.to_string())?, expires })
}

/// In quotes or not.
fn time(key: &str, item: &Item) -> Result<Timestamp, String> {
    let text = item.as_datetime().map(ToString::to_string).or_else(|| item.as_str().map(str::to_owned));
    let time = text.and_then(|text| text.trim().parse().ok());
    time.ok_or_else(|| format!("{key} must be a time with its zone, such as 2030-01-31T12:00:00Z"))
}
