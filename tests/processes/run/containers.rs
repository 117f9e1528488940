//! Docker and Podman, played by `engine.sh`.

use std::{path::PathBuf, time::Duration};

use super::*;

async fn with_engine() -> Site {
    let site = Site::start("4s").await;
    // A file that this process has open for writing could not be executed while another test forks.
    site.sandbox.write("engine.sh", include_str!("engine.sh"));
    site.shell("install engine.sh bin/docker && install engine.sh bin/podman && mkdir containers")
        .await
        .exits(0);
    site
}

fn containers(site: &Site) -> Vec<PathBuf> {
    files_under(&site.sandbox.path("containers"))
}

async fn started(site: &Site, count: usize) -> Vec<PathBuf> {
    eventually("a container", async || Some(containers(site)).filter(|found| found.len() == count)).await
}

const SCRIPT: &str = "docker run $ALLOT_CONTAINER_ARGS image";

#[tokio::test]
async fn a_container_gets_the_grant_and_is_waited_for() {
    let site = with_engine().await;
    let card = |index| pb::GpuDevice { id: format!("GPU-{index}"), index, ..Default::default() };
    let _gpus =
        FakeAgent::start(&site, [pb::NodeCapacity { gpus: vec![card(0), card(1)], ..node("g", 4) }]).await;
    let request = "run --node g --cpus 1.5 --memory 1G";
    let mut scripted = site.allot(&format!("{request} --gpus 2 --container-runtime docker -- sh -c"));
    scripted.arg(SCRIPT);
    for (mut command, gpus) in [
        (site.allot(&format!("{request} --gpus 2 -- docker run image")), "--gpus=\"device=GPU-0,GPU-1\""),
        (scripted, "--gpus=\"device=GPU-0,GPU-1\""),
        (
            site.allot(&format!("{request} --gpus 1 -- bin/podman container run image")),
            "--device=nvidia.com/gpu=GPU-0",
        ),
        (site.allot(&format!("{request} -- docker run image")), "--env=NVIDIA_VISIBLE_DEVICES=void"),
    ] {
        let mut wrapper = Process::spawn(&mut command);
        let container = started(&site, 1).await.remove(0);
        tokio::time::sleep(Duration::from_millis(300)).await;
        let (arguments, id) = (fs::read_to_string(&container).unwrap(), site.only().await.id);
        let label = format!("--label=allot.allocation={id}");
        for expected in [&label, "--cpus=1.5", "--memory=1073741824", gpus, "--env=ALLOT_FENCING_TOKEN"] {
            assert!(arguments.lines().any(|argument| argument == expected), "no {expected} in {arguments}");
        }
        assert!(arguments.ends_with("\nimage\n") && wrapper.is_running());
        fs::remove_file(container).unwrap();
        wrapper.finish().await.exits(0);
        assert!(site.live().await.is_empty() && !site.has("signals"));
    }
}

#[tokio::test]
async fn containers_are_stopped_before_the_release_whoever_is_left_to_do_it() {
    for keeper_lives in [true, false] {
        let site = with_engine().await;
        site.sandbox.write("containers/other", "--label=allot.allocation=another\n");
        let wrapper =
            site.launch("--container-runtime docker", &format!("{SUPERVISORS}; {SCRIPT}; hold_as command"));
        site.pid("command").await;
        if keeper_lives {
            drop(wrapper);
        } else {
            kill_all(&site, wrapper).await;
        }
        assert_eq!(site.ending().await, EndReason::Killed);
        assert_eq!(containers(&site), [site.sandbox.path("containers/other")]);
        assert_eq!(site.hear("signals").await, "TERM\nKILL");
    }
}

#[tokio::test]
async fn a_run_inside_an_allocation_stops_only_its_own_containers() {
    let site = with_engine().await;
    let inside = format!("run --allocation {} -- docker run image", site.grant(cores(1)).await.id);
    let _first = Process::spawn(&mut site.allot(&inside));
    let first = started(&site, 1).await;
    let second = Process::spawn(&mut site.allot(&inside));
    started(&site, 2).await;
    second.terminate().await;
    assert_eq!(containers(&site), first);
    fs::remove_file(&first[0]).unwrap();
}

#[tokio::test]
async fn an_agent_that_cannot_call_the_runtime_stops_a_container_by_its_mark() {
    let site = with_engine().await;
    let wrapper =
        site.launch("--container-runtime docker", &format!("{SUPERVISORS}; {SCRIPT}; hold_as command"));
    let arguments = fs::read_to_string(&started(&site, 1).await[0]).unwrap();
    // As an engine would start it: outside the tree, with the limits that were asked for.
    let limit = arguments.lines().find_map(|argument| argument.strip_prefix("--ulimit=")).unwrap();
    let script = ". ./lib; trap '' TERM; hold_as contained";
    let _container =
        Process::spawn(&mut site.program(&["prlimit", &format!("--{limit}"), "sh", "-c", script]));
    let contained = site.pid("contained").await;
    site.sandbox.write("engine-down", "");
    let refused = Process::spawn(&mut site.allot("run -- docker run image")).finish().await;
    refused.exits(125).complains(&["cannot connect to the engine"]);

    kill_all(&site, wrapper).await;
    assert_eq!((site.ending().await, is_alive(contained)), (EndReason::Killed, false));
}

#[tokio::test]
async fn a_container_that_the_runtime_fails_to_stop_is_told_of_and_keeps_the_grant() {
    let site = with_engine().await;
    site.sandbox.write("kill-refused", "");
    let mut wrapper = Process::spawn(&mut site.allot("run --stop-leftovers -- docker run image"));
    wrapper.says("cannot stop a container: `docker kill` failed: permission denied").await;
    assert_eq!(site.live().await.len(), 1);
    fs::remove_file(site.sandbox.path("kill-refused")).unwrap();
    wrapper.finish().await.exits(0);
    assert!(containers(&site).is_empty() && site.live().await.is_empty());
}

/// What the runtime is given by a run with these flags.
async fn arguments(site: &Site, flags: &str, own: &str) -> Vec<String> {
    let mut command = site.allot(&format!("run {flags} -- docker run {own} image"));
    let wrapper = Process::spawn(command.env("CUDA_MPS_PIPE_DIRECTORY", site.sandbox.path("bin")));
    let container = started(site, 1).await.remove(0);
    let arguments = fs::read_to_string(&container).unwrap();
    fs::remove_file(container).unwrap();
    wrapper.finish().await.exits(0);
    arguments.lines().map(String::from).collect()
}

fn starting<'a>(arguments: &'a [String], start: &str) -> Vec<&'a str> {
    arguments.iter().map(String::as_str).filter(|argument| argument.starts_with(start)).collect()
}

#[tokio::test]
async fn a_container_is_capped_only_at_cpus_that_were_asked_for() {
    let site = with_engine().await;
    assert_eq!(starting(&arguments(&site, "--memory 1G", "").await, "--cpus"), [""; 0]);
    assert_eq!(starting(&arguments(&site, "--cpus 1", "").await, "--cpus"), ["--cpus=1"]);
}

#[tokio::test]
async fn a_container_can_reach_its_master() {
    let site = with_engine().await;
    let _other = FakeAgent::start(&site, [node("b", 2)]).await;
    let alone = arguments(&site, "", "").await;
    assert_eq!(starting(&alone, "--env=PET_MASTER_ADDR"), ["--env=PET_MASTER_ADDR=127.0.0.1"]);
    assert_eq!(starting(&alone, "--net"), [""; 0]);
    for (own, network) in [("", "--network=host"), ("--net=mine", "--net=mine")] {
        let gang = arguments(&site, "--processes 4 --any-node", own).await;
        assert_eq!(starting(&gang, "--env=MASTER_ADDR"), ["--env=MASTER_ADDR"]);
        assert_eq!(starting(&gang, "--net"), [network]);
    }
}

#[tokio::test]
async fn podman_under_dockers_name_gets_its_own_flags_and_mps_gets_what_it_needs() {
    let site = with_engine().await;
    let (gpu_sharing_strategy, max_shared_clients_per_gpu) = (pb::GpuSharingStrategy::Mps.into(), 2);
    let gpu_sharing = Some(pb::GpuSharingConfig { gpu_sharing_strategy, max_shared_clients_per_gpu });
    let gpus = vec![pb::GpuDevice { id: "GPU-a".into(), ..Default::default() }];
    let _gpus = FakeAgent::start(&site, [pb::NodeCapacity { gpus, gpu_sharing, ..node("g", 4) }]).await;
    let shared = arguments(&site, "--node g --gpu-shares 1", "").await;
    let user =
        format!("--user={}:{}", rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let volume = format!("--volume={}:/tmp/nvidia-mps", site.sandbox.path("bin").display());
    assert!(["--ipc=host".to_owned(), user, volume].iter().all(|it| shared.contains(it)), "{shared:?}");

    site.sandbox.write("version", "podman version 4.3.1");
    let whole = arguments(&site, "--node g --gpus 1", "").await;
    assert_eq!(starting(&whole, "--device"), ["--device=nvidia.com/gpu=GPU-a"]);
    assert_eq!([starting(&whole, "--gpus"), starting(&whole, "--ipc")].concat(), [""; 0]);
}
