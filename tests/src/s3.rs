//! A real S3 server, s3s-fs, that checks each request's signature against one pair of keys.

use std::fs;

use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use s3s::{S3, S3Request, auth::SimpleAuth, dto::HeadObjectInput, service::S3ServiceBuilder};
use s3s_fs::FileSystem;
use tempfile::TempDir;
use tokio::{net::TcpListener, task::JoinSet};

use crate::{Port, files_under};

/// It has one bucket, and stops when it is dropped.
pub struct S3Server {
    port: Port,
    root: TempDir,
    serving: JoinSet<()>,
}

impl S3Server {
    pub const BUCKET: &str = "profiles";
    pub const ACCESS_KEY_ID: &str = "test-key";
    pub const SECRET_ACCESS_KEY: &str = "test-secret";

    /// Its port refuses connections until [`Self::boot`].
    pub fn stopped() -> Self {
        let root = TempDir::with_prefix("allot-s3-").unwrap();
        fs::create_dir(root.path().join(Self::BUCKET)).unwrap();
        Self { port: Port::reserve(), root, serving: JoinSet::new() }
    }

    pub async fn start() -> Self {
        let mut server = Self::stopped();
        server.boot().await;
        server
    }

    pub async fn boot(&mut self) {
        let mut service = S3ServiceBuilder::new(self.store());
        service.set_auth(SimpleAuth::from_single(Self::ACCESS_KEY_ID, Self::SECRET_ACCESS_KEY));
        let (service, listener) = (service.build(), TcpListener::bind(self.port.address()).await.unwrap());
        self.serving.spawn(async move {
            let (http, mut connections) = (Builder::new(TokioExecutor::new()), JoinSet::new());
            loop {
                let (socket, _) = listener.accept().await.unwrap();
                connections.spawn(http.serve_connection(TokioIo::new(socket), service.clone()).into_owned());
            }
        });
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.port.address())
    }

    /// Sorted.
    pub fn keys(&self) -> Vec<String> {
        let bucket = self.root.path().join(Self::BUCKET);
        files_under(&bucket)
            .iter()
            .map(|file| file.strip_prefix(&bucket).unwrap().display().to_string())
            .collect()
    }

    pub fn content(&self, key: &str) -> String {
        fs::read_to_string(self.root.path().join(Self::BUCKET).join(key)).unwrap()
    }

    pub async fn content_type(&self, key: &str) -> String {
        let request = S3Request {
            input: HeadObjectInput { bucket: Self::BUCKET.into(), key: key.into(), ..Default::default() },
            method: Default::default(),
            uri: Default::default(),
            headers: Default::default(),
            extensions: Default::default(),
            credentials: None,
            region: None,
            service: None,
            trailing_headers: None,
        };
        self.store().head_object(request).await.unwrap().output.content_type.unwrap()
    }

    fn store(&self) -> FileSystem {
        FileSystem::new(self.root.path()).unwrap()
    }
}
