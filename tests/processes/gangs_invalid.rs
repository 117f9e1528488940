//! Bad values in the fields of jobs, parts, holders and resizes: each is refused by name, and changes nothing.

use allotment_tests::*;

use crate::invalid::{assert_all_refused, busy_broker, cases, gpu, long, misjudged};

fn job(request: &mut pb::ResourceRequest) -> &mut pb::Resources {
    request.job.get_or_insert_default()
}

fn gang(request: &mut pb::ResourceRequest) -> &mut pb::Gang {
    request.gang.get_or_insert_default()
}

fn count(request: &mut pb::ResourceRequest, count: pb::processes::Count) {
    job(request).processes = Some(pb::Processes { count: Some(count) });
}

fn length(request: &mut pb::ResourceRequest, length: pb::walltime::Length) {
    job(request).walltime = Some(pb::Walltime { length: Some(length) });
}

fn holder(request: &mut pb::ResourceRequest) -> &mut pb::Holder {
    let valid =
        pb::Holder { node: "a".into(), boot_id: "b".into(), pid_namespace: 1, mark: 2, container_runtime: 0 };
    request.holder.insert(valid)
}

#[tokio::test]
async fn jobs() {
    use pb::{processes::Count::*, walltime::Length::*};
    let (broker, _) = busy_broker().await;
    let mut valid = pb::ResourceRequest::default();
    count(&mut valid, PerDirectory(2));
    let cases = cases! { r: pb::ResourceRequest;
        "per_submission" => count(r, PerSubmission(0)),
        "per_submission" => count(r, PerSubmission(-1)),
        "per_submission" => count(r, PerSubmission(i64::MAX)),
        "per_directory" => count(r, PerDirectory(0)),
        "per_directory" => count(r, PerDirectory(i64::MIN)),
        "processes" => { count(r, PerDirectory(100_000)); r.directories = 100_000 },
        "directories" => r.directories = -1,
        "directories" => r.directories = i64::MAX,
        "threads_per_process" => job(r).threads_per_process = Some(0),
        "threads_per_process" => job(r).threads_per_process = Some(i64::MAX),
        "gpus_per_process" => job(r).gpus_per_process = Some(-1),
        "gpus_per_process" => job(r).gpus_per_process = Some(1 << 32),
        "memory_per_cpu_mb" => job(r).memory_per_cpu_mb = Some(-1),
        "memory_per_cpu_mb" => job(r).memory_per_cpu_mb = Some(i64::MAX),
        "memory_per_cpu_mb" => { job(r).memory_per_cpu_mb = Some(1 << 32); r.cpu_millis = Some(1 << 39) },
        "memory_per_gpu_mb" => job(r).memory_per_gpu_mb = Some(-1),
        "memory_per_gpu_mb" => job(r).memory_per_gpu_mb = Some(i64::MAX),
        "per_submission_ms" => length(r, PerSubmissionMs(0)),
        "per_directory_ms" => length(r, PerDirectoryMs(i64::MAX)),
        "walltime" => { length(r, PerDirectoryMs(1 << 38)); r.directories = 1000 },
        "walltime_ms" => { length(r, PerSubmissionMs(1)); r.walltime_ms = Some(1) },
        "cpu_millis" => { job(r).threads_per_process = Some(1); r.cpu_millis = Some(1000) },
        "cpu_millis" => r.cpu_millis = Some(0),
        "max_cpu_millis" => r.max_cpu_millis = Some(2000),
        "memory_bytes" => { job(r).memory_per_cpu_mb = Some(1); r.memory_bytes = 1 },
        "gpu" => { job(r).gpus_per_process = Some(1); gpu(r).count = 1 },
        "gpu" => gpu(r).millis = 500,
        "gpu" => gpu(r).shares = 1,
        "layout" => gang(r).layout = 99,
        "processes_per_node" => gang(r).processes_per_node = -1,
        "processes_per_node" => { gang(r).processes_per_node = 1; gang(r).set_layout(pb::Layout::Spread) },
        "within" => gang(r).within = long(),
        "holder.node" => holder(r).node.clear(),
        "holder.boot_id" => holder(r).boot_id = long(),
        "holder.pid_namespace" => holder(r).pid_namespace = 0,
        "holder.mark" => holder(r).mark = 3,
        "holder.mark" => holder(r).mark = 1 << 52,
        "holder.container_runtime" => holder(r).container_runtime = 99,
    };
    let wrong = misjudged(valid.clone(), cases, async |request| broker.request(request).await).await;
    assert_all_refused(&broker, wrong).await;
    broker.grant(valid).await;
}

#[tokio::test]
async fn parts() {
    let (broker, _) = busy_broker().await;
    let valid = pb::ResourceRequest { parts: vec![cores(1), cores(2)], ..Default::default() };
    let cases = cases! { r: pb::ResourceRequest;
        "parts" => r.parts = vec![cores(1); 17],
        "parts" => r.cpu_millis = Some(1000),
        "parts" => r.selector = "zone".into(),
        "parts" => job(r).threads_per_process = Some(1),
        "gang" => gang(r).processes_per_node = 1,
        "gang" => gang(r).set_layout(pb::Layout::Spread),
        "parts[1].cpu_millis" => r.parts[1].cpu_millis = Some(-1),
        "parts[1].parts" => r.parts[1].parts = vec![cores(1)],
        "parts[1].pools" => r.parts[1].pools = entry("licence", 1),
        "parts[1].key" => r.parts[1].key = "k".into(),
        "parts[1].ttl_ms" => r.parts[1].ttl_ms = Some(1000),
        "parts[1].holder" => _ = holder(&mut r.parts[1]),
        "parts[0].job.walltime" => length(&mut r.parts[0], pb::walltime::Length::PerSubmissionMs(1)),
    };
    let wrong = misjudged(valid.clone(), cases, async |request| broker.request(request).await).await;
    assert_all_refused(&broker, wrong).await;
    broker.grant(valid).await;
}

#[tokio::test]
async fn resizes() {
    let (broker, id) = busy_broker().await;
    let change = pb::PlacementChange { memory_bytes: Some(1), ..Default::default() };
    let valid = pb::ResizeRequest { id, placements: vec![change], ..Default::default() };
    let cases = cases! { r: pb::ResizeRequest;
        "id" => r.id.clear(),
        "placements" => r.placements.clear(),
        "placements" => r.placements = vec![r.placements[0].clone(); 5000],
        "node" => r.placements[0].node = long(),
        "part" => r.placements[0].part = Some(-1),
        "release" => r.placements[0].release = true,
        "processes" => r.placements[0].processes = Some(0),
        "processes" => r.placements[0].processes = Some(i32::MAX),
        "cpu_millis" => r.placements[0].cpu_millis = Some(-1),
        "cpu_millis" => r.placements[0].cpu_millis = Some(i64::MAX),
        "memory_bytes" => r.placements[0].memory_bytes = Some(-1),
        "scratch_bytes" => r.placements[0].scratch_bytes = Some(i64::MAX),
        "bandwidth_mbps" => r.placements[0].bandwidth_mbps = Some(i64::MIN),
        "gpu_millis" => r.placements[0].gpu_millis = Some(-1),
        "gpu_millis" => r.placements[0].gpu_millis = Some(1500),
        "gpu_millis" => { r.placements[0].gpu_millis = Some(0); r.placements[0].release_gpus = vec!["g".into()] },
        "release_gpus" => r.placements[0].release_gpus = vec![String::new()],
        "resources" => r.placements[0].resources = entry("fpga", -1),
        "pools" => r.pools = entry("licence", -1),
        "pools" => r.pools = entry("", 1),
        "add" => r.add = Some(cores(1)),
        "add.cpu_millis" => { r.placements.clear(); r.add = Some(cores(-1)) },
        "add.key" => { r.placements.clear(); r.add = Some(keyed("k")) },
    };
    let wrong = misjudged(valid.clone(), cases, async |resize| broker.launcher().resize(resize).await).await;
    assert_all_refused(&broker, wrong).await;
    broker.launcher().resize(valid).await.unwrap();
}

#[tokio::test]
async fn searches_for_nodes() {
    let (broker, _) = busy_broker().await;
    let cases =
        cases! { r: pb::FindNodesRequest; "boot_id" => r.boot_id = long(), "host" => r.host = long() };
    let valid = pb::FindNodesRequest { boot_id: "b".into(), host: "a".into() };
    let wrong = misjudged(valid, cases, async |search| broker.launcher().find_nodes(search).await).await;
    assert_all_refused(&broker, wrong).await;
}
