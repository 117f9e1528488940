//! The calls about callers and their credentials.

use std::time::Duration;

use allotment_proto::pb::{self, access_service_client::AccessServiceClient as Stub};

use crate::{
    Client, Error,
    message::{call, message, millis},
    operator::all_pages,
};

impl Client {
    /// Whom the broker takes this client for.
    pub async fn caller(&self) -> Result<pb::GetCallerResponse, Error> {
        self.unary(pb::GetCallerRequest::default(), async |to, m| Stub::new(to).get_caller(m).await).await
    }

    /// The certificates, in DER, that the broker's own leads to. They can be trusted if this client has TLS.
    #[doc(hidden)]
    pub async fn authority(&self) -> Result<Vec<Vec<u8>>, Error> {
        let send = async |to, m| Stub::new(to).get_authority(m).await;
        Ok(self.unary(pb::GetAuthorityRequest::default(), send).await?.certificates)
    }

    /// With a join token, gets a node's certificate. The request and the certificate are in PEM.
    #[doc(hidden)]
    pub async fn join(&self, node: &str, agent_id: &str, signing_request: &str) -> Result<String, Error> {
        let [node, agent_id, signing_request] = [node, agent_id, signing_request].map(str::to_owned);
        Ok(call!(self, join, JoinRequest { node, agent_id, signing_request }).await?.certificate)
    }

    /// If an answer is lost on the way, the retry gets [`Error::NameTaken`]: revoke the token, and start again.
    pub async fn create_token(
        &self,
        name: &str,
        rights: pb::Rights,
        lifetime: Option<Duration>,
    ) -> Result<pb::CreateTokenResponse, Error> {
        let (name, rights, lifetime_ms) = (name.to_owned(), Some(rights), lifetime.map(millis));
        call!(self, create_token, CreateTokenRequest { name, rights, lifetime_ms }).await
    }

    /// Every token, by name.
    pub async fn tokens(&self) -> Result<Vec<pb::Token>, Error> {
        all_pages(|page_token| async move {
            let page = call!(self, list_tokens, ListTokensRequest { page_token }).await?;
            Ok((page.tokens, page.next_page_token))
        })
        .await
    }

    /// Says whether there was such a token. Its open streams end.
    pub async fn revoke_token(&self, name: &str) -> Result<bool, Error> {
        Ok(call!(self, revoke_token, RevokeTokenRequest { name: name.to_owned() }).await?.existed)
    }

    /// Has the broker sign the key of a PKCS #10 request.
    pub async fn issue_certificate(
        &self,
        name: &str,
        rights: pb::Rights,
        lifetime: Option<Duration>,
        signing_request: &str,
    ) -> Result<pb::IssueCertificateResponse, Error> {
        let (name, signing_request) = (name.to_owned(), signing_request.to_owned());
        let (rights, lifetime_ms) = (Some(rights), lifetime.map(millis));
        call!(self, issue_certificate, IssueCertificateRequest { name, rights, lifetime_ms, signing_request })
            .await
    }

    /// Revokes every certificate of that name so far. Their open streams end.
    pub async fn revoke_certificates(&self, name: &str) -> Result<(), Error> {
        call!(self, revoke_certificates, RevokeCertificatesRequest { name: name.to_owned() }).await.map(drop)
    }
}
