//! HTTP calls to a broker: its dashboard and its metrics.

use std::{fs, path::Path};

use reqwest::{Certificate, Client, Method, RequestBuilder};

use crate::{Broker, shared_token};

/// It trusts only the authority in that file, and follows no proxy.
pub fn web_client(authority: Option<&Path>) -> Client {
    _ = Clone::clone(&*allotment_access::tls::provider()).install_default();
    let roots = authority.map(|path| Certificate::from_pem(&fs::read(path).unwrap()).unwrap());
    Client::builder().no_proxy().tls_certs_only(roots).build().unwrap()
}

impl Broker {
    /// As its operator.
    pub fn http(&self, method: Method, path: &str) -> RequestBuilder {
        if self.is_plain() {
            return web_client(None).request(method, format!("http://{}{path}", self.address()));
        }
        web_client(Some(&self.sandbox.path("pki/ca.crt")))
            .request(method, format!("https://{}{path}", self.address()))
            .bearer_auth(shared_token("operator"))
    }

    /// The status and the body.
    pub async fn get(&self, path: &str) -> (u16, String) {
        let response = crate::soon(path, self.http(Method::GET, path).send()).await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }
}
