//! `AccessService`.

use std::ops::Bound;
use std::time::Duration;

use allotment_access::{Rights, Subject, TokenEntry, YEAR, credential_name, token};
use allotment_api::check::{self, Within};
use allotment_api::pb::{self, ErrorReason, access_service_server::AccessService};
use allotment_api::{Failure, Invalid};
use allotment_ledger::{NodeRecord, NodeState};
use allotment_resources::Name;
use jiff::Timestamp;
use tonic::{Code, Request, Response};

use super::pages::MAX_PAGE;
use super::{Reply, Services};
use crate::access::{Caller, not_configured};
use crate::status::unavailable;

/// Nothing renews a certificate, and one that runs out stops a node. Revoking is how one ends early.
const USUAL_LIFETIME: Duration = YEAR.saturating_mul(10);
/// A certificate's times are whole seconds.
const SECOND: Duration = Duration::from_secs(1);

#[tonic::async_trait]
impl AccessService for Services {
    async fn get_authority(&self, _: Request<pb::GetAuthorityRequest>) -> Reply<pb::GetAuthorityResponse> {
        let trust = self.gate.trust();
        let certificates = trust.tls.iter().flat_map(|tls| &tls.authority).map(|der| der.to_vec()).collect();
        Ok(Response::new(pb::GetAuthorityResponse { certificates, tls: trust.tls.is_some() }))
    }

    async fn get_caller(&self, call: Request<pb::GetCallerRequest>) -> Reply<pb::GetCallerResponse> {
        let (caller, _) = Caller::of(call);
        Ok(Response::new(pb::GetCallerResponse {
            name: caller.name.to_string(),
            rights: caller.rights.as_ref().map(Into::into),
            expires_unix_ms: caller.expires.map(Timestamp::as_millisecond),
            unix_user: caller.unix_user().unwrap_or_default().to_string(),
        }))
    }

    async fn join(&self, call: Request<pb::JoinRequest>) -> Reply<pb::JoinResponse> {
        let (caller, call) = Caller::of(call);
        let node = check::name("node", &call.node)?;
        if !caller.rights.as_ref().is_some_and(|rights| rights.may_join_as(&node)) {
            return Err(caller.denied(format_args!("and {node:?} does not match")).into());
        }
        // Or any machine that has the token could get the credential of another.
        let is_anothers = |record: &NodeRecord| {
            record.state != NodeState::Lost
                && (record.agent.id.is_empty() || record.agent.id != call.agent_id)
        };
        let is_taken =
            self.engine.call(|ledger| ledger.node(&node).is_some_and(|it| is_anothers(&it.record)));
        if is_taken.await.map_err(unavailable)? {
            let message = format!(
                "node {node:?} is another machine's until it is lost or removed; give each machine a name of its own"
            );
            return Err(Failure::new(Code::FailedPrecondition, ErrorReason::InUse, message).into());
        }
        let rights = Rights::Agent { node: node.clone() };
        let (certificate, _) =
            self.issue(&caller, node, rights, USUAL_LIFETIME, &call.signing_request).await?;
        Ok(Response::new(pb::JoinResponse { certificate }))
    }

    async fn create_token(&self, call: Request<pb::CreateTokenRequest>) -> Reply<pb::CreateTokenResponse> {
        let (caller, call) = Caller::of(call);
        let (name, rights) = (credential_name("name", &call.name)?, rights(call.rights)?);
        let expires =
            check::duration("lifetime_ms", call.lifetime_ms)?.map(|lifetime| Timestamp::now() + lifetime);
        let trust = self.authenticating()?;
        if matches!(rights, Rights::Join { .. }) && trust.issuer.is_none() {
            return Err(cannot_sign().into());
        }
        let secret =
            token::generate(trust.tls.as_ref().and_then(|tls| tls.authority.first()).map(|der| &**der));
        let entry = TokenEntry { digest: token::hash(secret.as_bytes()), rights, expires };
        let (token, new) = (shown(&name, &entry), name.clone());
        let adding = self.gate.edit(move |file, before| {
            if before.tokens.contains_key(&new) {
                let message = format!("there is a token {new:?}; revoke it first, or choose another name");
                return Err(Failure::new(Code::AlreadyExists, ErrorReason::NameTaken, message));
            }
            file.add_token(&new, &entry);
            Ok(())
        });
        adding.await?;
        tracing::info!(token = name.as_str(), by = caller.name.as_str(), "a token is created");
        Ok(Response::new(pb::CreateTokenResponse { token: Some(token), secret }))
    }

    async fn list_tokens(&self, call: Request<pb::ListTokensRequest>) -> Reply<pb::ListTokensResponse> {
        let (after, trust) =
            (check::optional_name("page_token", &call.get_ref().page_token)?, self.gate.trust());
        let mut later = trust.credentials.tokens.range((Bound::Excluded(after), Bound::Unbounded));
        let tokens: Vec<_> = later.by_ref().take(MAX_PAGE).map(|(name, entry)| shown(name, entry)).collect();
        let next_page_token =
            later.next().and(tokens.last()).map(|last| last.name.clone()).unwrap_or_default();
        Ok(Response::new(pb::ListTokensResponse { tokens, next_page_token }))
    }

    async fn revoke_token(&self, call: Request<pb::RevokeTokenRequest>) -> Reply<pb::RevokeTokenResponse> {
        let (caller, call) = Caller::of(call);
        let name = credential_name("name", &call.name)?;
        self.authenticating()?;
        let existed = self.gate.edit(move |file, _| Ok(file.remove_token(&call.name))).await?;
        self.confirm_edit().await.map_err(unavailable)?;
        if existed {
            tracing::info!(token = name.as_str(), by = caller.name.as_str(), "a token is revoked");
        }
        Ok(Response::new(pb::RevokeTokenResponse { existed }))
    }

    async fn issue_certificate(
        &self,
        call: Request<pb::IssueCertificateRequest>,
    ) -> Reply<pb::IssueCertificateResponse> {
        let (caller, call) = Caller::of(call);
        let (name, rights) = (credential_name("name", &call.name)?, rights(call.rights)?);
        match &rights {
            Rights::Join { .. } => {
                return Err(Invalid::new("rights.role", "is join, which only a token can be").into());
            }
            Rights::Agent { node } if *node != name => {
                return Err(Invalid::new("name", "must be that of the node, for an agent").into());
            }
            _ => {}
        }
        let lifetime = check::duration("lifetime_ms", call.lifetime_ms)?.unwrap_or(USUAL_LIFETIME);
        let (certificate, expires) =
            self.issue(&caller, name, rights, lifetime, &call.signing_request).await?;
        Ok(Response::new(pb::IssueCertificateResponse {
            certificate,
            expires_unix_ms: expires.as_millisecond(),
        }))
    }

    async fn revoke_certificates(
        &self,
        call: Request<pb::RevokeCertificatesRequest>,
    ) -> Reply<pb::RevokeCertificatesResponse> {
        let (caller, call) = Caller::of(call);
        let name = credential_name("name", &call.name)?;
        self.authenticating()?;
        let revoking = self.gate.edit(move |file, before| {
            let earlier = before.revoked.get(call.name.as_str()).copied().unwrap_or_default();
            file.revoke_certificates(&call.name, whole_second(Timestamp::now()).max(earlier));
            Ok(())
        });
        revoking.await?;
        self.confirm_edit().await.map_err(unavailable)?;
        tracing::info!(name = name.as_str(), by = caller.name.as_str(), "certificates are revoked");
        Ok(Response::new(pb::RevokeCertificatesResponse {}))
    }
}

impl Services {
    /// If this broker still leads, any later leader reads the edit before it serves.
    async fn confirm_edit(&self) -> Result<(), allotment_engine::Unavailable> {
        self.engine.confirm()?.durable().await
    }

    fn authenticating(&self) -> Result<std::sync::Arc<crate::access::Trust>, Failure> {
        let open =
            || not_configured("this broker asks for no credentials; `allot init` sets up one that does");
        Some(self.gate.trust()).filter(|trust| trust.authenticates()).ok_or_else(open)
    }

    /// With the time at which the certificate expires.
    async fn issue(
        &self,
        caller: &Caller,
        name: Name,
        rights: Rights,
        lifetime: Duration,
        signing_request: &str,
    ) -> Result<(String, Timestamp), Failure> {
        let trust = self.gate.trust();
        let issuer = trust.issuer.as_ref().ok_or_else(cannot_sign)?;
        if let Some(&until) = trust.credentials.revoked.get(&name) {
            if until > Timestamp::now() {
                return Err(
                    caller.denied(format_args!("and the certificates of {name:?} are revoked until {until}"))
                );
            }
            // One from the very second of a revocation would fall under it.
            if until + SECOND > Timestamp::now() {
                tokio::time::sleep(SECOND).await;
            }
        }
        let issued = whole_second(Timestamp::now());
        let subject = Subject { name, rights, issued, expires: whole_second(issued + lifetime + SECOND) };
        let certificate = issuer.issue_to_client(&subject, signing_request)?;
        tracing::info!(
            name = subject.name.as_str(),
            role = subject.rights.role(),
            by = caller.name.as_str(),
            "a certificate is issued"
        );
        Ok((certificate, subject.expires))
    }
}

fn cannot_sign() -> Failure {
    not_configured("this broker cannot sign certificates; set its `client_ca_key`, as `allot init` does")
}

fn whole_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

fn rights(rights: Option<pb::Rights>) -> Result<Rights, Invalid> {
    Rights::check(&rights.unwrap_or_default()).within("rights")
}

fn shown(name: &Name, entry: &TokenEntry) -> pb::Token {
    let expires_unix_ms = entry.expires.map(Timestamp::as_millisecond);
    pb::Token { name: name.to_string(), rights: Some((&entry.rights).into()), expires_unix_ms }
}
