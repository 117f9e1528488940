//! Trace reading and replay, and the bench, against a broker inside the test.

mod bench;
mod files;
mod replay;
mod swf;

use std::path::PathBuf;

use allotment_api::pb::{self, operator_service_client::OperatorServiceClient};
use allotment_broker::{Broker, Config};
use allotment_client::Brokers;
use allotment_ledger::Policy;
use allotment_sim::{FileError, openb::Trace};
use tempfile::TempDir;
use tokio_util::sync::{CancellationToken, DropGuard};

const NODES: &str = "\
sn,cpu_milli,memory_mib,gpu,model
alpha,16000,65536,2,T4
beta,48000,196608,4,V100
gamma,8000,32768,0,
delta,24500,98304,2,T4
";
const PODS: &str = "\
name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos
notebook,2000,4096,1,300,,BE
serve,4000,8192,1,450,T4|A10,LS
train,12000,49152,2,1000,V100,LS
tune,6000,,1,1000,,BE
prepare,7500,16384,0,0,,BE
";

fn read(nodes: impl AsRef<[u8]>, pods: impl AsRef<[u8]>) -> Result<Trace, FileError> {
    let directory = TempDir::new().unwrap();
    let write = |name, bytes: &[u8]| -> PathBuf {
        let path = directory.path().join(name);
        std::fs::write(&path, bytes).unwrap();
        path
    };
    Trace::read(&write("nodes.csv", nodes.as_ref()), &write("pods.csv", pods.as_ref()))
}

/// A real broker, which stops when this is dropped.
struct TestBroker {
    brokers: Brokers,
    _stop: DropGuard,
    _directory: TempDir,
}

impl TestBroker {
    async fn start(policy: Policy) -> Self {
        let (directory, stop) = (TempDir::new().unwrap(), CancellationToken::new());
        let config = Config { listen: "127.0.0.1:0".to_owned(), policy, ..Config::default() };
        let broker = Broker::start(&config, directory.path()).await.unwrap();
        let brokers = broker.local_addr().to_string().parse().unwrap();
        tokio::spawn(broker.run(stop.clone()));
        Self { brokers, _stop: stop.drop_guard(), _directory: directory }
    }

    async fn status(&self) -> pb::GetStatusResponse {
        let mut operator = OperatorServiceClient::new(self.brokers.endpoints()[0].connect_lazy());
        operator.get_status(pb::GetStatusRequest::default()).await.unwrap().into_inner()
    }
}
