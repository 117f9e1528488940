//! A connection to one member of etcd, with its TLS and its login.

use std::path::{Path, PathBuf};

use prost::Message;
use tonic::client::Grpc;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Request, Status};
use tonic_prost::ProstCodec;

use super::failure::root_cause;
use super::wire::{self, Login, Token};

/// Far more than a system's whole bundle of authorities.
const MAX_PEM_MIB: u64 = 32;

/// How to reach etcd. The files are read at each connection, so they can be renewed in place.
#[derive(Clone, Default)]
pub struct Connection {
    /// At least one, each with `http://` or `https://`.
    pub urls: Vec<String>,
    /// The ledger's, under which several URLs are checked to be one cluster.
    pub prefix: String,
    /// Without it, the system's authorities are trusted.
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// A user and the password.
    pub login: Option<(String, String)>,
}

#[derive(Clone)]
pub(super) struct Link {
    channel: Channel,
    pub token: Option<AsciiMetadataValue>,
}

impl Connection {
    pub(super) async fn connect(&self, url: &str) -> Result<Link, Status> {
        let Connection { ca, identity, login, .. } = self;
        let unfit = |error: tonic::transport::Error| Status::invalid_argument(root_cause(error));
        let mut endpoint = Endpoint::from_shared(url.to_owned()).map_err(unfit)?;
        if url.starts_with("https://") {
            let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
            let mut tls = ClientTlsConfig::new().domain_name(host);
            tls = match ca {
                Some(ca) => tls.ca_certificate(Certificate::from_pem(read(ca)?)),
                None => tls.with_native_roots(),
            };
            if let Some((certificate, key)) = identity {
                tls = tls.identity(Identity::from_pem(read(certificate)?, read(key)?));
            }
            endpoint = endpoint.tls_config(tls).map_err(unfit)?;
        }
        let mut link = Link { channel: endpoint.connect_lazy(), token: None };
        if let Some((name, password)) = login.clone() {
            match link.call(wire::AUTHENTICATE, Login { name, password }).await {
                Ok(Token { token }) => link.token = token.parse().ok(),
                // So the brokers can be given their user first, and then authentication be turned on.
                Err(status) if status.message().contains("authentication is not enabled") => {
                    tracing::warn!("etcd at {url} has authentication off, so it does not ask for etcd_user");
                }
                Err(status) => return Err(status),
            }
        }
        Ok(link)
    }
}

impl Link {
    /// One message each way, which also serves for the stream that renews leases.
    pub async fn call<A: Message + Default + 'static>(
        &self,
        path: &'static str,
        message: impl Message + 'static,
    ) -> Result<A, Status> {
        let mut request = Request::new(message);
        // A member that is cut off from the others then says so at once.
        request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
        if let Some(token) = &self.token {
            request.metadata_mut().insert("token", token.clone());
        }
        let mut grpc = Grpc::new(self.channel.clone()).max_decoding_message_size(usize::MAX);
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        let path = tonic::codegen::http::uri::PathAndQuery::from_static(path);
        Ok(grpc.unary(request, path, ProstCodec::default()).await?.into_inner())
    }
}

fn read(path: &Path) -> Result<String, Status> {
    allotment_input::text::read(path, MAX_PEM_MIB)
        .map_err(|error| Status::invalid_argument(format!("cannot read {path:?}: {error}")))
}
