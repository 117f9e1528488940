//! S3: the operator's settings, the prefixes that they allow, and one attempt at an upload.

use std::collections::HashMap;
use std::error::Error;
use std::time::Duration;
use std::{env, fmt};

use allotment_resources::text::printable;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path as Key;
use object_store::{Attribute, Attributes, ClientOptions, ObjectStore, RetryConfig};
use reqwest::Url;

use super::{File, LONGEST_TAIL, ReportsError};

const SCHEME: &str = "s3://";
/// S3's limit, in bytes.
const MAX_KEY: usize = 1024;
/// For one file. A report has well under a megabyte, which a poor link carries in this time.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Characters of a server's answer: enough for its reason, and not for a proxy's whole page.
const MAX_ERROR: usize = 300;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct S3Settings {
    /// As `s3://BUCKET/PREFIX`. With none, nothing is uploaded and the rest is not used.
    pub prefixes: Vec<String>,
    /// By default Amazon's, for the region.
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<String>,
    /// Without keys, asks the cloud's metadata service for the credentials of this machine's role.
    pub instance_credentials: bool,
}

impl fmt::Debug for S3Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("S3Settings")
            .field("prefixes", &self.prefixes)
            .field("endpoint", &self.endpoint)
            .field("region", &self.region)
            .field("instance_credentials", &self.instance_credentials)
            .finish_non_exhaustive()
    }
}

/// One spelling for each place: no empty segments, and no slash at the end.
pub fn tidy(url: &str) -> String {
    let Some(rest) = after_scheme(url) else { return url.to_owned() };
    format!("{SCHEME}{}", rest.split('/').filter(|segment| !segment.is_empty()).collect::<Vec<_>>().join("/"))
}

fn after_scheme(url: &str) -> Option<&str> {
    let (scheme, rest) = url.trim().split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME).then_some(rest)
}

struct Location {
    bucket: String,
    key: Key,
}

impl Location {
    fn parse(url: &str) -> Result<Self, String> {
        let malformed =
            || format!("is {url:?}, and must look like s3://BUCKET/PREFIX, with no `.` or `..` in it");
        let tidy = tidy(url);
        let rest = after_scheme(&tidy).ok_or_else(malformed)?;
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let is_name = bucket.starts_with(|c: char| c.is_ascii_alphanumeric())
            && bucket.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c));
        let key = Key::parse(key).ok().filter(|_| is_name).ok_or_else(malformed)?;
        Ok(Self { bucket: bucket.to_owned(), key })
    }

    /// By whole segments, so `team` does not let `team-b` in.
    fn is_inside(&self, prefix: &Self) -> bool {
        self.bucket == prefix.bucket && self.key.prefix_matches(&prefix.key)
    }
}

pub struct S3 {
    prefixes: Vec<Location>,
    /// By bucket.
    clients: HashMap<String, AmazonS3>,
}

impl S3 {
    /// It makes no connection.
    pub fn new(settings: &S3Settings) -> Result<Self, ReportsError> {
        let prefixes = settings.prefixes.iter().map(|prefix| Location::parse(prefix));
        let prefixes: Vec<_> = prefixes
            .collect::<Result<_, _>>()
            .map_err(|problem| ReportsError::Setting { key: "one of s3_prefixes", problem })?;
        let mut clients = HashMap::new();
        for Location { bucket, .. } in &prefixes {
            let client = builder(settings)?.with_bucket_name(bucket).build();
            clients.insert(bucket.clone(), client.map_err(|error| ReportsError::Client(cause(&error)))?);
        }
        Ok(Self { prefixes, clients })
    }

    /// Says what is wrong with a rule's `s3_output_path`.
    pub fn check(&self, url: &str) -> Result<(), String> {
        let (bytes, room) = (self.target(url)?.key.as_ref().len(), MAX_KEY - LONGEST_TAIL);
        if bytes > room {
            return Err(format!("has {bytes} bytes after the bucket, and S3's keys leave room for {room}"));
        }
        Ok(())
    }

    /// The only way to a client, so nothing is uploaded outside the prefixes.
    pub fn target(&self, url: &str) -> Result<Target<'_>, String> {
        let location = Location::parse(url)?;
        if self.prefixes.iter().any(|prefix| location.is_inside(prefix)) {
            return Ok(Target { client: &self.clients[&location.bucket], key: location.key });
        }
        if self.prefixes.is_empty() {
            return Err(format!(
                "is {url:?}, and this broker allows no uploads; its operator can set s3_prefixes"
            ));
        }
        let show = |prefix: &Location| tidy(&format!("{SCHEME}{}/{}", prefix.bucket, prefix.key)) + "/";
        let allowed: Vec<_> = self.prefixes.iter().map(show).collect();
        Err(format!("is {url:?}, and must be inside one of the allowed prefixes: {}", allowed.join(", ")))
    }
}

/// An allowed place.
pub struct Target<'a> {
    client: &'a AmazonS3,
    key: Key,
}

impl Target<'_> {
    pub async fn put(&self, file: &File, content: String) -> Result<(), String> {
        let attributes = Attributes::from_iter([(Attribute::ContentType, file.content_type)]);
        let key = self.key.clone().join(file.name);
        let put = self.client.put_opts(&key, content.into(), attributes.into()).await;
        put.map(drop).map_err(|error| cause(&error))
    }
}

/// The first of these variables that has a value.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.trim().is_empty()))
}

/// These go into headers. The message leaves the value out, since it may be a secret.
fn word(key: &'static str, value: &str) -> Result<String, ReportsError> {
    let value = value.trim();
    if value.is_empty() || !value.chars().all(|c| c.is_ascii_graphic()) {
        return Err(ReportsError::Setting {
            key,
            problem: "must be one word of ASCII characters".to_owned(),
        });
    }
    Ok(value.to_owned())
}

fn builder(settings: &S3Settings) -> Result<AmazonS3Builder, ReportsError> {
    // It fails only if a provider is in place already.
    let _ = rustls::crypto::CryptoProvider::clone(&allotment_access::tls::provider()).install_default();
    let mut builder = with_credentials(settings)?;
    if let Some(region) = settings.region.clone().or_else(|| variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]))
    {
        if !region.trim().chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
            let problem = format!("is {region:?}, and must be a name such as eu-west-1");
            return Err(ReportsError::Setting { key: "s3_region", problem });
        }
        builder = builder.with_region(region.trim());
    }
    let mut options = ClientOptions::new().with_timeout(TIMEOUT);
    if let Some(endpoint) =
        settings.endpoint.clone().or_else(|| variable(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]))
    {
        let is_plain =
            |url: &Url| url.username().is_empty() && url.query().is_none() && url.fragment().is_none();
        let url = Url::parse(&endpoint)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()) && is_plain(url));
        let url = url.ok_or_else(|| ReportsError::Setting {
            key: "s3_endpoint",
            problem: "must look like https://HOST or http://HOST:PORT".to_owned(),
        })?;
        if url.scheme() == "http" {
            // A machine that has no CA certificates can then upload too.
            options =
                options.with_allow_http(true).with_no_system_certificates(!settings.instance_credentials);
        }
        builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, url);
    }
    // The schedule of retries outlasts a restart, and the library's would not.
    Ok(builder
        .with_client_options(options)
        .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() }))
}

/// The library asks a metadata service whenever it has no keys, so none is built without them unless allowed.
fn with_credentials(settings: &S3Settings) -> Result<AmazonS3Builder, ReportsError> {
    let (id, secret, token) = match (&settings.access_key_id, &settings.secret_access_key) {
        (None, None) => (
            variable(&["AWS_ACCESS_KEY_ID"]),
            variable(&["AWS_SECRET_ACCESS_KEY"]),
            variable(&["AWS_SESSION_TOKEN"]),
        ),
        (id, secret) => (id.clone(), secret.clone(), None),
    };
    let missing =
        |key, other| ReportsError::Setting { key, problem: format!("is missing, and {other} needs it") };
    match (id, secret) {
        (Some(id), Some(secret)) => {
            let builder = AmazonS3Builder::new()
                .with_access_key_id(word("s3_access_key_id", &id)?)
                .with_secret_access_key(secret.trim());
            Ok(match token {
                Some(token) => builder.with_token(word("AWS_SESSION_TOKEN", &token)?),
                None => builder,
            })
        }
        (Some(_), None) => Err(missing("s3_secret_access_key", "the access key id")),
        (None, Some(_)) => Err(missing("s3_access_key_id", "the secret access key")),
        // The variables say where a container or a pod gets its role.
        (None, None) if settings.instance_credentials => Ok(AmazonS3Builder::from_env()),
        (None, None) => Err(ReportsError::NoCredentials),
    }
}

/// The innermost cause, for the holder to read. Of S3's answer it keeps only the code and the message, because
/// the rest may repeat the signed request, with its token.
fn cause(error: &(dyn Error + 'static)) -> String {
    let text =
        std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string();
    let element = |name: &str| Some(text.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let said = match (element("Code"), element("Message")) {
        (Some(code), Some(message)) => format!("the server answered {code}: {message}"),
        (Some(code), None) => format!("the server answered {code}"),
        _ => text.clone(),
    };
    printable(&said).chars().take(MAX_ERROR).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_servers_answer_is_shown_without_the_request_that_it_repeats() {
        let answer = std::io::Error::other(
            "403: <Error><Code>SignatureDoesNotMatch</Code><Message>Check your key.</Message>\
             <CanonicalRequest>x-amz-security-token:hush</CanonicalRequest></Error>",
        );
        assert_eq!(cause(&answer), "the server answered SignatureDoesNotMatch: Check your key.");
    }

    #[test]
    fn debug_output_has_no_keys() {
        let hush = || Some("hush".to_owned());
        let settings =
            S3Settings { access_key_id: hush(), secret_access_key: hush(), ..S3Settings::default() };
        assert!(!format!("{settings:?}").contains("hush"));
    }
}
