//! The credentials of brokers that share a ledger. etcd has the copy that counts, and each broker's file follows it.

use std::path::Path;

use allotment_access::files::{self, Readers};
use allotment_access::{Credentials, CredentialsFile, FileError};
use allotment_journal::Error;
use allotment_journal::etcd::{Document, Space, Version};

pub(crate) struct Shared {
    document: Document,
    known: Version,
    /// What the file held when the broker last read or wrote it. Anything else there is an operator's edit.
    on_disk: Option<String>,
}

impl Shared {
    pub fn new(space: Space) -> Self {
        Self { document: Document::new(space, "credentials"), known: Version::default(), on_disk: None }
    }

    /// The credentials in etcd, if they have changed. If it has none, it is given those that `own` makes.
    pub fn fetch(
        &mut self,
        path: &Path,
        own: impl FnOnce() -> Result<CredentialsFile, FileError>,
    ) -> Result<Option<Credentials>, Error> {
        let mut version = match self.document.newer_than(&self.known)? {
            None if self.known.text.is_some() => return Ok(None),
            newer => newer.unwrap_or_default(),
        };
        if version.text.is_none() {
            let own = own().and_then(|own| Self::check_size(&own).map(|()| own.text()));
            version =
                self.document.replace(&version, &own.map_err(|error| self.document.unusable(error))?)?;
        }
        let read = CredentialsFile::parse(path, version.text.as_deref().unwrap_or_default());
        let credentials = read.and_then(|file| file.credentials());
        let credentials = credentials.map_err(|error| self.document.unusable(error.problem))?;
        self.adopt(version, path);
        Ok(Some(credentials))
    }

    /// As etcd had it at the last `fetch`.
    pub fn file(&self, path: &Path) -> Result<CredentialsFile, FileError> {
        CredentialsFile::parse(path, self.known.text.as_deref().unwrap_or_default())
    }

    pub fn is_edited(&self, file: &CredentialsFile) -> bool {
        file.path().exists() && self.on_disk != Some(file.text())
    }

    /// Or publishing an edit of it would undo what it has missed.
    pub fn check_was_current(&self, file: &CredentialsFile) -> Result<(), FileError> {
        let problem = "is edited, and lacks changes that etcd has; use `allot token` and `allot cert`, or make it \
                       writable and start the broker again";
        if self.on_disk == self.known.text { Ok(()) } else { Err(FileError::new(file.path(), problem)) }
    }

    pub fn check_size(file: &CredentialsFile) -> Result<(), FileError> {
        let most = Document::MAX_BYTES;
        let problem = format_args!("would be over the {most} bytes that etcd takes; revoke unused tokens");
        if file.text().len() > most { Err(FileError::new(file.path(), problem)) } else { Ok(()) }
    }

    /// Gives every broker this file, unless another has changed the credentials since the last `fetch`.
    pub fn publish(&mut self, file: &CredentialsFile) -> Result<(), FileError> {
        let (text, refused) = (file.text(), |problem| FileError::new(file.path(), problem));
        let version =
            self.document.replace(&self.known, &text).map_err(|error| refused(error.to_string()))?;
        if version.text != Some(text) {
            return Err(refused("has just been changed on another broker; try again".to_owned()));
        }
        self.adopt(version, file.path());
        Ok(())
    }

    fn adopt(&mut self, version: Version, path: &Path) {
        // Through the parser where it can, which evens out line endings as it did for etcd's copy.
        let old = CredentialsFile::open(path).map(|file| file.text()).or_else(|_| files::read(path)).ok();
        if version.text != old
            && let Err(error) = self.mirror(path, old.as_deref(), version.text.as_deref().unwrap_or_default())
        {
            tracing::warn!("etcd's credentials are in force, and this broker's file lacks them: {error}");
            self.on_disk = old;
        } else {
            self.on_disk.clone_from(&version.text);
        }
        self.known = version;
    }

    fn mirror(&self, path: &Path, old: Option<&str>, new: &str) -> Result<(), FileError> {
        if let Some(old) = old.filter(|&old| Some(old) != self.on_disk.as_deref()) {
            let aside = path.with_added_extension("old");
            files::write(&aside, old, Readers::Owner)?;
            tracing::warn!("etcd's credentials replace those in {path:?}, which are kept as {aside:?}");
        }
        files::write(path, new, Readers::Owner)
    }
}
