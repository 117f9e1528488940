//! `allot up`: a broker and this machine's agent, in one process.

use std::{
    fs::Permissions,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::fs::PermissionsExt,
    time::Duration,
};

use allotment_broker::{Broker, Config};
use allotment_client::{Brokers, Client, Settings, pb};
use allotment_resources::text::printable;
use anyhow::{Context, anyhow};
use tempfile::TempDir;
use tokio::sync::watch;

use super::{
    agent::{self, ConfineArgs, NodeArgs},
    serve::{self, BrokerArgs},
};
use crate::{
    print::{hint, output, table},
    process::{
        logging,
        signals::{self, Hangups},
        systemd,
    },
};

const EXAMPLES: &str = "\
The ledger is kept on disk, so grants outlive a restart. SIGTERM or Ctrl-C stops both cleanly.

Examples:
  allot up
  allot up --cpus 8 --memory 16G              # offer only a part of this machine
  allot up --demo                             # a made-up cluster, to look at the dashboard
  allot up --config /etc/allot/broker/allot.toml    # let other machines join, after `allot init`";

/// The node joins within milliseconds of its agent's start.
const POLL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Fill a throwaway broker with a simulated cluster and moving load, in place of this machine
    #[arg(long, conflicts_with_all = ["data_dir", "config", "etcd", "NodeArgs"])]
    demo: bool,

    #[command(flatten)]
    broker: BrokerArgs,

    #[command(flatten, next_help_heading = "This machine")]
    node: NodeArgs,

    #[command(flatten)]
    confine: ConfineArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let config = args.broker.clone().into_config()?;
    if args.demo {
        return super::demo::run(config).await;
    }
    logging::init(config.log_format);
    let hangups = Hangups::catch()?;
    // First, so that a second `up` is led to the first one's broker, and not to another port.
    let mut agent = agent::prepare(args.node, args.confine, true).map_err(lead_to_broker)?;
    let mut broker = serve::start(&config).await?;
    agent.announce(&reachable(broker.local_addr()).into());
    let secured = config.access.authenticates() || config.access.tls_cert.is_some();
    let private = secured.then(|| private_socket(&mut broker)).transpose()?;
    let own = private.as_ref().map_or_else(|| reachable(broker.local_addr()).into(), |(_, own)| own.clone());
    let shutdown = signals::shutdown()?;
    serve::keep_reloading(args.broker, &broker, hangups, shutdown.clone());
    logging::announce(config.log_format, broker.local_addr());
    systemd::ready();

    let way_in = WayIn::of(&config, broker.local_addr());
    let greeting = tokio::spawn(greet(own.clone(), way_in, agent.name().to_owned()));
    // A signal goes to the agent, which needs the broker to leave.
    let report = async {
        let reported = agent.run(watch::channel(own).1, shutdown.clone()).await;
        greeting.abort();
        reported
    };
    Ok(serve::run_beside(broker, &shutdown, report).await??)
}

/// Two brokers know nothing of each other's grants.
fn lead_to_broker(error: anyhow::Error) -> anyhow::Error {
    let Some(allotment_agent::Error::Offered { brokers, .. }) = error.downcast_ref() else { return error };
    let way_in = brokers.as_ref().map(|brokers| format!(", as in `{}`", hint::command("nodes", brokers)));
    anyhow!(
        "{error}, and a second broker would grant the same hardware again; use that one{}. To offer only what \
         it does not, give --cpus and --memory, and --gpus 0 or other cards in CUDA_VISIBLE_DEVICES",
        way_in.unwrap_or_default()
    )
}

/// For the broker's own agent, which needs no credential there. It lasts as long as the directory.
fn private_socket(broker: &mut Broker) -> anyhow::Result<(TempDir, Brokers)> {
    let dir = tempfile::Builder::new().prefix("allot-").permissions(Permissions::from_mode(0o700)).tempdir();
    let dir = dir.context("cannot make a temporary directory; check TMPDIR")?;
    let socket = dir.path().join("socket");
    broker.listen_on_socket(&socket)?;
    let brokers = format!("unix:{}", socket.display()).parse();
    Ok((dir, brokers.context("cannot use the temporary directory; check TMPDIR")?))
}

/// How a user of this machine reaches the broker.
struct WayIn {
    brokers: Brokers,
    dashboard: String,
}

impl WayIn {
    fn of(config: &Config, address: SocketAddr) -> Self {
        let (address, scheme) =
            (reachable(address), if config.access.tls_cert.is_some() { "https" } else { "http" });
        let socket =
            config.access.socket.as_ref().and_then(|path| format!("unix:{}", path.display()).parse().ok());
        // That of `allot login`, which has the credentials.
        let known = Settings::default().resolve().ok().filter(|_| config.access.authenticates());
        Self {
            brokers: socket.or(known).unwrap_or_else(|| address.into()),
            dashboard: format!("{scheme}://{address}/"),
        }
    }
}

/// A wildcard is an address to listen on, not one to call.
pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    address
}

/// Says what to type next, once that will work.
async fn greet(own: Brokers, WayIn { brokers, dashboard }: WayIn, name: String) {
    let client = Client::new(own);
    let node = loop {
        match client.node(&name).await {
            Ok(node) if node.state() == pb::NodeState::Ready => break node,
            _ => tokio::time::sleep(POLL).await,
        }
    };
    let step = |purpose, arguments: &str| (purpose, hint::command(arguments, &brokers));
    let mut steps = vec![
        step("  Ask for resources", "request --cpus 1 --memory 256MiB"),
        step("  See what is free", "nodes"),
        step("  Follow each change", "watch --from 1"),
        step("  Release a grant", "release ID"),
    ];
    if node.labels.contains_key(allotment_api::jobs::USER_LABEL) {
        steps.push(("  Run a job", hint::command("submit --follow", &brokers) + " -- hostname"));
    }
    if node.drained {
        steps.insert(0, step("  Undrain it first", &format!("undrain {}", hint::quoted(&name))));
    }
    let capacity = node.capacity.as_ref().map(ToString::to_string).unwrap_or_default();
    // The broker serves whether or not anyone reads this.
    let _ = output::print_line(format_args!(
        "\nAllotment is up. This machine is the node {}, with {}.\nThe dashboard is at {dashboard}\n\nIn another terminal:\n{}\n\nCtrl-C stops it.",
        printable(&name),
        printable(&capacity),
        table::fields(&steps),
    ));
}
