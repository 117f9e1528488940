//! Keeps the pages of other sites from using a visitor's browser against the broker.

use std::net::IpAddr;

use allotment_api::Failure;
use hyper::header::{CONTENT_TYPE, HOST, HeaderValue, ORIGIN};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::{HeaderMap, Uri, Version};

use super::{Peer, Source, Trust, denied};

pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

pub(super) fn check(trust: &Trust, peer: &Peer, request: &Parts) -> Result<(), Failure> {
    let origin = request.headers.get(ORIGIN);
    // A browser speaks HTTP/2 only under TLS, and names its origin in every POST.
    if origin.is_none() && request.version == Version::HTTP_2 && is_grpc(&request.headers) {
        return Ok(());
    }
    let header = request.headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let host = request.uri.authority().or(header.as_ref());
    let is_listed = |name: &str| trust.settings.allowed_hosts.iter().any(|it| it.eq_ignore_ascii_case(name));
    // Another site can point a name of its own at this address, and its pages are then of our origin.
    let rebindable = trust.goes_by_uid() && matches!(peer.source, Source::Plain(_));
    if rebindable
        && !host.map_or(!request.headers.contains_key(HOST), |host| {
            is_beyond_dns(host.host()) || is_listed(host.host())
        })
    {
        return Err(denied(
            "this broker asks for no credentials, so it serves pages only as localhost or by an IP address; \
             use one of those, or add the name to `allowed_hosts`"
                .to_owned(),
        ));
    }
    let is_ours = |origin: &HeaderValue| {
        let origin = Uri::try_from(origin.as_bytes()).ok().filter(|origin| origin.scheme().is_some());
        origin
            .as_ref()
            .and_then(Uri::authority)
            .is_some_and(|from| Some(from) == host || is_listed(from.host()))
    };
    // A plain GET carries no origin. Following a link to the dashboard shows the linking page nothing.
    let says = |name, values: &[&str]| {
        request.headers.get(name).is_some_and(|it| values.iter().any(|value| it == value))
    };
    let embedded =
        says("sec-fetch-site", &["cross-site", "same-site"]) && !says("sec-fetch-dest", &["document"]);
    if embedded || !origin.is_none_or(is_ours) {
        return Err(denied(
            "a page of another site may not call the broker; for a proxy, add its name to `allowed_hosts`"
                .to_owned(),
        ));
    }
    Ok(())
}

/// Whether no site's name server decides where it leads.
fn is_beyond_dns(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}
