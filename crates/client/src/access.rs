//! The calls about callers and their credentials.

use std::time::Duration;

use allotment_api::millis;

use crate::pb::{self, access_service_client::AccessServiceClient};
use crate::{Channel, Client, Error};

fn service(channel: Channel) -> AccessServiceClient<Channel> {
    AccessServiceClient::new(channel)
}

impl Client {
    /// Whom the broker takes this client for.
    pub async fn caller(&self) -> Result<pb::GetCallerResponse, Error> {
        self.unary(pb::GetCallerRequest {}, async |channel, call| service(channel).get_caller(call).await)
            .await
    }

    /// The certificates, in DER, that the broker's own leads to. They can be trusted if this client has TLS.
    pub async fn authority(&self) -> Result<Vec<Vec<u8>>, Error> {
        let send = async |channel, call| service(channel).get_authority(call).await;
        Ok(self.unary(pb::GetAuthorityRequest {}, send).await?.certificates)
    }

    /// With a join token, gets a node's certificate. The request and the certificate are in PEM.
    pub async fn join(&self, node: &str, agent_id: &str, signing_request: &str) -> Result<String, Error> {
        let call = pb::JoinRequest {
            node: node.to_owned(),
            agent_id: agent_id.to_owned(),
            signing_request: signing_request.to_owned(),
        };
        Ok(self.unary(call, async |channel, call| service(channel).join(call).await).await?.certificate)
    }

    /// If an answer is lost on the way, the retry gets [`Error::NameTaken`]: revoke the token, and start again.
    pub async fn create_token(
        &self,
        name: &str,
        rights: pb::Rights,
        lifetime: Option<Duration>,
    ) -> Result<pb::CreateTokenResponse, Error> {
        let call = pb::CreateTokenRequest {
            name: name.to_owned(),
            rights: Some(rights),
            lifetime_ms: lifetime.map(millis),
        };
        self.unary(call, async |channel, call| service(channel).create_token(call).await).await
    }

    /// Every token, by name.
    pub async fn tokens(&self) -> Result<Vec<pb::Token>, Error> {
        let (mut tokens, mut page_token) = (Vec::new(), String::new());
        loop {
            let send = async |channel, call| service(channel).list_tokens(call).await;
            let page = self.unary(pb::ListTokensRequest { page_token }, send).await?;
            tokens.extend(page.tokens);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(tokens);
            }
        }
    }

    /// Says whether there was such a token. Its open streams end.
    pub async fn revoke_token(&self, name: &str) -> Result<bool, Error> {
        let call = pb::RevokeTokenRequest { name: name.to_owned() };
        Ok(self.unary(call, async |channel, call| service(channel).revoke_token(call).await).await?.existed)
    }

    /// Has the broker sign the key of a PKCS #10 request.
    pub async fn issue_certificate(
        &self,
        name: &str,
        rights: pb::Rights,
        lifetime: Option<Duration>,
        signing_request: &str,
    ) -> Result<pb::IssueCertificateResponse, Error> {
        let call = pb::IssueCertificateRequest {
            name: name.to_owned(),
            rights: Some(rights),
            lifetime_ms: lifetime.map(millis),
            signing_request: signing_request.to_owned(),
        };
        self.unary(call, async |channel, call| service(channel).issue_certificate(call).await).await
    }

    /// Revokes every certificate of that name so far. Their open streams end.
    pub async fn revoke_certificates(&self, name: &str) -> Result<(), Error> {
        let call = pb::RevokeCertificatesRequest { name: name.to_owned() };
        self.unary(call, async |channel, call| service(channel).revoke_certificates(call).await)
            .await
            .map(drop)
    }
}
