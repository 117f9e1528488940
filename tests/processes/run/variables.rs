//! What a command is told of its grant, and the launchers that read it.

use serde_json::Value;

use super::*;

fn host(name: &str, cores: i32, address: &str) -> pb::NodeCapacity {
    pb::NodeCapacity { address: address.into(), ..node(name, cores) }
}

/// The values of `names` in a run with these flags, with `-` for one that is not set.
async fn values(site: &Site, flags: &str, names: &str) -> String {
    let words: Vec<_> = names.split(' ').map(|name| format!("${{{name}--}}")).collect();
    let mut command = site.wrapping(flags, &format!("printf %s \"{}\"", words.join(" ")));
    Process::spawn(command.env("CUDA_VISIBLE_DEVICES", "0,1")).finish().await.exits(0).stdout
}

#[tokio::test]
async fn a_command_sees_only_the_gpus_that_it_was_granted() {
    let site = Site::bare("").await;
    let card = |index| pb::GpuDevice {
        id: format!("GPU-{index}"),
        index,
        memory_bytes: 12 * GIB,
        ..Default::default()
    };
    let mps = pb::GpuSharingConfig {
        gpu_sharing_strategy: pb::GpuSharingStrategy::Mps.into(),
        max_shared_clients_per_gpu: 3,
    };
    let shared = |name, sharing| pb::NodeCapacity {
        gpus: vec![card(0), card(1)],
        gpu_sharing: Some(sharing),
        ..node(name, 8)
    };
    site.report([shared("mps", mps), shared("timed", time_sharing(4))]).await;
    site.set_pool("licence", 1).await;

    let names = "CUDA_VISIBLE_DEVICES CUDA_MPS_ACTIVE_THREAD_PERCENTAGE CUDA_MPS_PINNED_DEVICE_MEM_LIMIT OMP_NUM_THREADS";
    for (flags, expected) in [
        ("--node mps --cpus 3", " - - 3"),
        ("--node mps --gpus 2 --cpus 0.5", "GPU-0,GPU-1 - - 1"),
        ("--node mps --gpu-shares 1", "GPU-0 33 0=4096M 1"),
        ("--node timed --gpus 0.25", "GPU-0 - - 1"),
        ("--any-node --gpus 1 --cpus 2", " - - 2"),
        ("--pool licence=1", " - - -"),
    ] {
        assert_eq!(values(&site, flags, names).await, expected, "{flags}");
    }
    let nested = "$ALLOT run --node timed --gpus 1 -- printenv CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";
    site.launch("--node mps --gpu-shares 1", nested).finish().await.exits(1);
}

#[tokio::test]
async fn each_node_of_a_gang_gets_its_share_and_rank_from_run_and_env_alike() {
    let site = Site::bare("").await;
    site.report([host("big", 6, "big.example"), host("it's", 4, "192.0.2.7")]).await;
    let granted = site.run("request --processes 5 --threads-per-process 2 --json").await.exits(0).json();
    let (id, token) =
        (granted["allocation"]["id"].as_str().unwrap(), &granted["allocation"]["fencing_token"]);

    let names = "ALLOT_NODE ALLOT_FIRST_RANK PET_NODE_RANK PET_NPROC_PER_NODE PET_NNODES PET_MASTER_ADDR OMP_NUM_THREADS";
    let mut ports = Vec::new();
    for (node, expected) in [("big", "big 0 0 3 2 big.example 2"), ("it's", "it's 3 1 2 2 big.example 2")] {
        let inside = format!("--allocation {id} --node {node}");
        assert_eq!(values(&site, &inside, names).await, expected);
        let common = values(&site, &inside, "ALLOT_ALLOCATION ALLOT_FENCING_TOKEN ALLOT_NODES").await;
        assert_eq!(common, format!("{id} {token} big,it's"));

        let Value::Object(printed) =
            site.run(&format!("env {id} --node {node} --json")).await.exits(0).json()
        else {
            panic!("no object")
        };
        let evaluated = site
            .shell(&format!("eval \"$($ALLOT env {id} --node \"{node}\")\"; env; cat $ALLOT_HOSTFILE"))
            .await;
        let ran = site.launch(&inside, "env; cat $ALLOT_HOSTFILE").finish().await;
        for output in [evaluated, ran] {
            let output = output.exits(0).prints(&["\nbig.example slots=3\n192.0.2.7 slots=2\n"]);
            for (name, value) in printed.iter().filter(|(name, _)| !name.to_lowercase().contains("hostfile"))
            {
                let line = format!("{name}={}", value.as_str().unwrap());
                assert!(output.stdout.lines().any(|found| found == line), "no {line}: {output:#?}");
            }
        }
        ports.push(printed["MASTER_PORT"].as_str().unwrap().parse::<u16>().unwrap());
    }
    assert_eq!((ports[0], site.live().await.len()), (ports[1], 1));
}

#[tokio::test]
async fn a_node_with_several_parts_has_them_all_or_the_one_that_is_named() {
    let site = Site::start("1s").await;
    site.sandbox.write("set.toml", "[[parts]]\ncpus = 0.5\n[[parts]]\nprocesses = 3\ncpus = 0.5\n");
    let script = "echo $ALLOT_PROCESSES $NNODES; $ALLOT env; echo $?; $ALLOT env --part 1 | grep -e ' ALLOT_PROCESSES' -e ' NODE_RANK'";
    let output = site.launch("--file set.toml", script).finish().await.exits(0);
    let output = output.complains(&["several parts on this node (0, 1); choose one with --part"]);
    assert_eq!(output.stdout, "4 1\n2\nexport ALLOT_PROCESSES=3\nexport NODE_RANK=1\n");
}

#[tokio::test]
async fn an_address_that_is_not_a_host_is_never_written() {
    let site = Site::bare("").await;
    site.report([host("odd", 2, "-oProxyCommand=x slots=9")]).await;
    let refused = site.launch("--processes 2 --any-node", "say ran").finish().await;
    refused.exits(125).complains(&["cannot go in a hostfile", "--address"]);
    assert!(!site.has("ran") && site.live().await.is_empty());
    assert_eq!(values(&site, "--node odd", "ALLOT_HOSTFILE MASTER_ADDR ALLOT_NODE").await, "- - odd");
}

#[tokio::test]
async fn mpirun_starts_a_gang_from_its_hostfile() {
    let site = Site::start("1s").await;
    let _other = FakeAgent::start(&site, [host("b", 3, "127.0.0.1")]).await;
    // With no count, mpirun starts a process for each slot. Every node is this machine, so it needs no ssh.
    let mpirun = "mpirun --allow-run-as-root --bind-to none --mca plm isolated --mca oob_tcp_if_include lo";
    let rank = "sh -c 'echo $OMPI_COMM_WORLD_RANK/$OMPI_COMM_WORLD_SIZE'";
    for hostfile in ["", "--hostfile $ALLOT_HOSTFILE"] {
        let script = format!("{mpirun} {hostfile} {rank} > ranks && sort ranks");
        let output = site.launch("--processes 5 --any-node", &script).finish().await.exits(0);
        assert_eq!(output.stdout, "0/5\n1/5\n2/5\n3/5\n4/5\n", "{output:#?}");
    }
    assert_eq!(site.live().await, []);
}

#[tokio::test]
async fn cards_go_by_index_where_that_is_sure_and_always_by_id_too() {
    let site = Site::bare(FLAGS).await;
    let mut agent = site.report([node_with_cards(&[("GPU-a", 0), ("GPU-b", 1)])]).await;
    let names = "CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER ALLOT_GPUS NPROC_PER_NODE";
    assert_eq!(values(&site, "--gpus 2", names).await, "0,1 PCI_BUS_ID GPU-a,GPU-b 2");
    let own_order = "CUDA_DEVICE_ORDER=FASTEST_FIRST $ALLOT run --gpus 1 -- printenv CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER";
    assert_eq!(site.shell(own_order).await.stdout, "GPU-a\nFASTEST_FIRST\n");

    let id = site.run("request --gpus 2 --quiet").await.exits(0).stdout;
    let moved = node_with_cards(&[("GPU-new", 0), ("GPU-a", 1), ("GPU-b", 2)]);
    let unordered = pb::NodeCapacity { labels: Default::default(), ..moved.clone() };
    let under_mps = pb::GpuSharingConfig {
        gpu_sharing_strategy: pb::GpuSharingStrategy::Mps.into(),
        max_shared_clients_per_gpu: 2,
    };
    let renumbered = pb::NodeCapacity { gpu_sharing: Some(under_mps), ..moved.clone() };
    for (node, expected) in [(moved, "1,2"), (unordered, "GPU-a,GPU-b"), (renumbered, "GPU-a,GPU-b")] {
        agent.beat([node]).await.unwrap();
        assert_eq!(
            site.run(&format!("env {id} --json")).await.exits(0).json()["CUDA_VISIBLE_DEVICES"],
            expected
        );
    }
}

#[tokio::test]
async fn the_users_own_values_stay_and_an_outer_runs_do_not() {
    let site = Site::start("1s").await;
    let show = "printenv OMP_NUM_THREADS MASTER_PORT PET_MASTER_PORT";
    let own = site
        .shell(&format!("OMP_NUM_THREADS=7 MASTER_PORT=1234 $ALLOT run -- $ALLOT run --cpus 2 -- {show}"))
        .await;
    assert_eq!(own.exits(0).stdout, "7\n1234\n1234\n");
    let nested = site.launch("--cpus 2", "$ALLOT run --cpus 1 -- printenv OMP_NUM_THREADS");
    assert_eq!(nested.finish().await.exits(0).stdout, "1\n");
}

#[tokio::test]
async fn live_grants_ten_thousand_apart_have_different_ports() {
    let site = Site::bare("").await;
    site.report([node("n", 4)]).await;
    site.set_pool("filler", 10_000).await;
    let first = site.grant(cores(1)).await;
    let filler = pb::ResourceRequest { pools: [("filler".into(), 1)].into(), ..Default::default() };
    for count in [999; 10].into_iter().chain([9]) {
        futures_util::future::join_all((0..count).map(|_| site.grant(filler.clone()))).await;
    }
    let second = site.grant(cores(1)).await;
    assert_eq!(second.fencing_token - first.fencing_token, 10_000);
    let port = async |id: &str| values(&site, &format!("--allocation {id} --node n"), "MASTER_PORT").await;
    assert_ne!(port(&first.id).await, port(&second.id).await);
}
