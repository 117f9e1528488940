//! The calls about callers and their credentials.

use std::time::Duration;

use allotment_proto::pb::{self, access_service_client::AccessServiceClient as Stub};

use crate::{
    Client, Error,
    message::{message, millis},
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
        let call = message!(JoinRequest {
            node: node.to_owned(),
            agent_id: agent_id.to_owned(),
            signing_request: signing_request.to_owned(),
        });
        Ok(self.unary(call, async |to, m| Stub::new(to).join(m).await).await?.certificate)
    }

    /// If an answer is lost on the way, the retry gets [`Error::NameTaken`]: revoke the token, and start again.
    pub async fn create_token(
        &self,
        name: &str,
        rights: pb::Rights,
        lifetime: Option<Duration>,
    ) -> Result<pb::CreateTokenResponse, Error> {
        let call = message!(CreateTokenRequest {
            name: name.to_owned(),
            rights: Some(rights),
            lifetime_ms: lifetime.map(millis),
        });
        self.unary(call, async |to, m| Stub::new(to).create_token(m).await).await
    }

    /// Every token, by name.
    pub async fn tokens(&self) -> Result<Vec<pb::Token>, Error> {
        all_pages(|page_token| async move {
            let call = message!(ListTokensRequest { page_token });
            let page = self.unary(call, async |to, m| Stub::new(to).list_tokens(m).await).await?;
            Ok((page.tokens, page.next_page_token))
        })
        .await
    }

    /// Says whether there was such a token. Its open streams end.
    pub async fn revoke_token(&self, name: &str) -> Result<bool, Error> {
        let call = message!(RevokeTokenRequest { name: name.to_owned() });
        Ok(self.unary(call, async |to, m| Stub::new(to).revoke_token(m).await).await?.existed)
    }

    /// Has the broker sign the key of a PKCS #10 request.
    pub async fn issue_certificate(
        &self,
        name: &str,
        rights: pb::Rights,
        lifetime: Option<Duration>,
        signing_request: &str,
    ) -> Result<pb::IssueCertificateResponse, Error> {
        let call = message!(IssueCertificateRequest {
            name: name.to_owned(),
            rights: Some(rights),
            lifetime_ms: lifetime.map(millis),
            signing_request: signing_request.to_owned(),
        });
        self.unary(call, async |to, m| Stub::new(to).issue_certificate(m).await).await
    }

    /// Revokes every certificate of that name so far. Their open streams end.
    pub async fn revoke_certificates(&self, name: &str) -> Result<(), Error> {
        let call = message!(RevokeCertificatesRequest { name: name.to_owned() });
        self.unary(call, async |to, m| Stub::new(to).revoke_certificates(m).await).await.map(drop)
    }
}
