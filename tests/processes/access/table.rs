//! Every RPC and route, with every role and with none.

use std::collections::BTreeSet;

use allotment_api::raw_messages::{Codec, Encoded};
use allotment_tests::*;
use prost::Message;
use reqwest::StatusCode;
use tonic::{Code, Request, client::Grpc};

/// Who gets in: an **o**perator, a **v**iewer, a **l**auncher, an **a**gent, a **j**oin token, a **s**tranger.
const RPCS: &[(&str, &str)] = &[
    ("allot.v1.AgentService/Heartbeat", "oa"),
    ("allot.v1.AgentService/Profile", "oa"),
    ("allot.v1.AgentService/Confine", "oa"),
    ("allot.v1.LauncherService/RequestResources", "ovl"),
    ("allot.v1.LauncherService/Release", "ol"),
    ("allot.v1.LauncherService/Renew", "ol"),
    ("allot.v1.LauncherService/Attend", "ol"),
    ("allot.v1.LauncherService/Collect", "ol"),
    ("allot.v1.LauncherService/Cancel", "ol"),
    ("allot.v1.LauncherService/Resize", "ol"),
    ("allot.v1.LauncherService/Book", "ovl"),
    ("allot.v1.LauncherService/Unbook", "ol"),
    ("allot.v1.LauncherService/ParseRequest", "ovl"),
    ("allot.v1.LauncherService/FindNodes", "ovl"),
    ("allot.v1.LauncherService/GetAllocation", "ovl"),
    ("allot.v1.LauncherService/GetPass", "ol"),
    ("allot.v1.LauncherService/PushSamples", "ol"),
    ("allot.v1.LauncherService/GetReport", "ovl"),
    ("allot.v1.LauncherService/Pipeline", "ol"),
    ("allot.v1.LauncherService/Batch", "ol"),
    ("allot.v1.JobService/Submit", "ol"),
    ("allot.v1.JobService/SubmitBatch", "ol"),
    ("allot.v1.JobService/GetJob", "ovl"),
    ("allot.v1.JobService/ListJobs", "ovl"),
    ("allot.v1.JobService/WaitJob", "ovl"),
    ("allot.v1.JobService/ChangeJob", "ol"),
    ("allot.v1.JobService/ReadLog", "ol"),
    ("allot.v1.JobService/KeepJob", "ol"),
    ("allot.v1.JobService/Attach", "ol"),
    ("allot.v1.RunnerService/RunJobs", "oa"),
    ("allot.v1.RunnerService/Relay", "oa"),
    ("allot.v1.RunnerService/AttachInside", "oa"),
    ("allot.v1.OperatorService/GetStatus", "ovl"),
    ("allot.v1.OperatorService/GetHistory", "ovl"),
    ("allot.v1.OperatorService/GetDemand", "ovl"),
    ("allot.v1.OperatorService/PlanMachines", "o"),
    ("allot.v1.OperatorService/GetNode", "ovl"),
    ("allot.v1.OperatorService/ListNodes", "ovl"),
    ("allot.v1.OperatorService/ListAllocations", "ovl"),
    ("allot.v1.OperatorService/ListPools", "ovl"),
    ("allot.v1.OperatorService/Watch", "ovl"),
    ("allot.v1.OperatorService/ListQueue", "ovl"),
    ("allot.v1.OperatorService/ListTenants", "ovl"),
    ("allot.v1.OperatorService/GetUsage", "ovl"),
    ("allot.v1.OperatorService/SetQuota", "o"),
    ("allot.v1.OperatorService/ListEvents", "ovl"),
    ("allot.v1.OperatorService/ListBookings", "ovl"),
    ("allot.v1.OperatorService/Drain", "o"),
    ("allot.v1.OperatorService/ScheduleDrain", "o"),
    ("allot.v1.OperatorService/Undrain", "o"),
    ("allot.v1.OperatorService/RemoveNode", "o"),
    ("allot.v1.OperatorService/Revoke", "o"),
    ("allot.v1.OperatorService/SetPool", "o"),
    ("allot.v1.OperatorService/RemovePool", "o"),
    ("allot.v1.OperatorService/Backup", "o"),
    ("allot.v1.AccessService/GetAuthority", "ovlajs"),
    ("allot.v1.AccessService/GetCaller", "ovlaj"),
    ("allot.v1.AccessService/Join", "oj"),
    ("allot.v1.AccessService/CreateToken", "o"),
    ("allot.v1.AccessService/ListTokens", "o"),
    ("allot.v1.AccessService/RevokeToken", "o"),
    ("allot.v1.AccessService/IssueCertificate", "o"),
    ("allot.v1.AccessService/RevokeCertificates", "o"),
    ("grpc.health.v1.Health/Check", "ovlajs"),
    ("grpc.health.v1.Health/Watch", "ovlajs"),
    ("grpc.reflection.v1.ServerReflection/ServerReflectionInfo", "ovlaj"),
    ("grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", "ovlaj"),
];

const ROUTES: &[(&str, &str)] = &[("/healthz", "ovlajs"), ("/metrics", "ov"), ("/", "ovlajs")];

/// With a row for each of the dashboard's files, which hold nothing of the cluster.
fn routes() -> Vec<(&'static str, &'static str)> {
    let is_file = |path: &&str| {
        path.starts_with("/dashboard/")
            && [".js", ".css", ".svg", ".html"].iter().any(|kind| path.ends_with(kind))
    };
    let files = allotment_broker::paths().filter(is_file).map(|path| (path, "ovlajs"));
    ROUTES.iter().copied().chain(files).collect()
}

#[test]
fn every_rpc_and_route_has_a_row() {
    let rpcs: BTreeSet<_> = RPCS.iter().map(|(rpc, _)| format!("/{rpc}")).collect();
    let mut defined = BTreeSet::new();
    for descriptors in [
        allotment_api::DESCRIPTORS,
        tonic_health::pb::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
    ] {
        for file in prost_types::FileDescriptorSet::decode(descriptors).unwrap().file {
            for service in &file.service {
                let path = |method: &str| format!("/{}.{}/{method}", file.package(), service.name());
                defined.extend(service.method.iter().map(|method| path(method.name())));
            }
        }
    }
    assert_eq!(rpcs, defined);
    // The broker serves no path beside these.
    let rows: BTreeSet<_> = rpcs.iter().map(String::as_str).chain(routes().iter().map(|row| row.0)).collect();
    assert_eq!(rows, allotment_broker::paths().collect());
}

/// Sends one empty message. Any answer but a refusal of the caller counts as `Ok`.
async fn try_rpc(rpc: &Rpc, name: &str) -> Code {
    let mut grpc = Grpc::new(rpc.channel());
    grpc.ready().await.unwrap();
    let (messages, path) = (tokio_stream::once(Encoded::default()), format!("/{name}").parse().unwrap());
    match grpc.streaming(Request::new(messages), path, Codec::<Encoded, Encoded>::default()).await {
        // Its role lets it in, and it has no user to run a job as.
        Err(status) if status.message().contains("proves no Unix user") => Code::Ok,
        Err(status)
            if !matches!(status.code(), Code::InvalidArgument | Code::ResourceExhausted | Code::NotFound) =>
        {
            status.code()
        }
        _ => Code::Ok,
    }
}

#[tokio::test]
async fn each_role_gets_in_exactly_where_its_row_says() {
    let broker = Secured::start("").await;
    let mut tokens = vec![('o', broker.operator_token.clone()), ('j', broker.join_token.clone())];
    let mut callers = vec![('s', Rpc::over(broker.brokers_with(broker.stranger()))), ('s', broker.another())];
    for (letter, role) in [('o', "operator"), ('v', "viewer"), ('l', "launcher"), ('a', "agent")] {
        tokens.push((letter, broker.token(&format!("{letter} --role {role}")).await));
        callers.push((letter, broker.certificate(role, &format!("--role {role}")).await));
    }
    let revoked = broker.token("gone --role operator").await;
    broker.operate("token revoke gone").await.exits(0);
    tokens.push(('s', revoked));
    callers.extend(tokens.iter().map(|(letter, token)| (*letter, broker.with_token(token))));

    let expected = |allowed: &str, letter| match letter {
        _ if allowed.contains(letter) => Code::Ok,
        's' => Code::Unauthenticated,
        _ => Code::PermissionDenied,
    };
    for (name, allowed) in RPCS {
        for (letter, rpc) in &callers {
            assert_eq!(try_rpc(rpc, name).await, expected(allowed, *letter), "{name} as {letter}");
        }
    }
    let web = web_client(Some(&broker.sandbox.path("secrets/ca.crt")));
    let tokens = tokens.iter().map(|(letter, token)| (*letter, "https", Some(token)));
    for (letter, scheme, token) in
        tokens.chain([('s', "https", None), ('s', "http", Some(&broker.operator_token))])
    {
        let url = |path: &str| format!("{scheme}://{}{path}", broker.address());
        let gets = routes().into_iter().map(|(path, allowed)| (path, allowed, web.get(url(path))));
        let post =
            |name| web.post(url(&format!("/{name}"))).header("content-type", "application/json").body("{}");
        for (path, allowed, request) in
            gets.chain(RPCS.iter().map(|&(name, allowed)| (name, allowed, post(name))))
        {
            let request = token.into_iter().fold(request, reqwest::RequestBuilder::bearer_auth);
            let response = request.send().await.unwrap();
            let got = match response.status() {
                StatusCode::UNAUTHORIZED => Code::Unauthenticated,
                StatusCode::FORBIDDEN => match response.text().await.unwrap().contains("proves no Unix user")
                {
                    true => Code::Ok,
                    false => Code::PermissionDenied,
                },
                other if other.is_server_error() => panic!("{path} as {letter}: {other}"),
                _ => Code::Ok,
            };
            assert_eq!(got, expected(allowed, letter), "{path} as {letter}");
        }
    }
}
