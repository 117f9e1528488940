//! `allot init`: makes what a broker needs to be safe on a network.

use std::net::IpAddr;
use std::path::PathBuf;

use allotment_access::{Setup, tls};
use serde_json::json;

use crate::exit::bad_input;
use crate::{
    args::flags,
    print::{hint, output},
    process::dirs,
};

const EXAMPLES: &str = "\
It makes a certificate authority, the broker's certificate and configuration, and three tokens, which it \
shows once.

Examples:
  allot init
  allot init --host head.example.org --host 10.0.0.5
  allot init --renew                                     # a new certificate for the broker; then send it SIGHUP";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A name or an address by which other machines reach the broker. Repeat it for more names, or for standbys
    /// [default: this machine's name and addresses]
    #[arg(long, value_name = "HOST", value_parser = host, value_delimiter = ',')]
    host: Vec<String>,
    /// Where the files go [default: /etc/allot/broker for root, else ~/.config/allotment/broker]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The address that the broker is to serve on
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:7411", value_parser = flags::text, conflicts_with = "renew")]
    listen: String,
    /// Replace only the broker's certificate. It keeps its names, and gains those of --host
    #[arg(long)]
    renew: bool,
    /// Print JSON, for programs
    #[arg(long)]
    json: bool,
}

fn host(text: &str) -> Result<String, &'static str> {
    let host = text.trim().trim_matches(['[', ']']);
    tls::is_host(host).then(|| host.to_owned()).ok_or("expected a host name or an IP address, without a port")
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let dir = std::path::absolute(args.dir.map_or_else(dirs::broker_config_dir, Ok)?)?;
    let named = args.host.len();
    let mut hosts = if args.host.is_empty() && !args.renew { own_hosts() } else { args.host };
    for local in ["localhost", "127.0.0.1", "::1"] {
        if (!hosts.is_empty() || !args.renew) && !hosts.iter().any(|host| host == local) {
            hosts.push(local.to_owned());
        }
    }
    if args.renew {
        Setup::renew(&dir, &hosts).map_err(bad_input)?;
        output::note("The broker has a new certificate. Send it SIGHUP to put that in force.");
        return Ok(());
    }
    let port = args.listen.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
    let port = port.ok_or_else(|| bad_input("--listen needs a host and a port, such as 0.0.0.0:7411"))?;
    let Setup { config, ca, operator_token, launcher_token, join_token } =
        Setup::create(&dir, &hosts, &args.listen).map_err(bad_input)?;
    let address = |host: &String| {
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    };
    let broker = address(&hosts[0]);
    if args.json {
        let tokens = json!({ "operator": operator_token, "launcher": launcher_token, "join": join_token });
        let (config, ca) = (config.to_string_lossy(), ca.to_string_lossy());
        return output::print_json(
            &json!({ "broker": broker, "hosts": hosts, "config": config, "tls_ca": ca, "tokens": tokens }),
        );
    }
    // They may be a leader and its standbys, all of which a client must know.
    let broker = hosts[..named.max(1)].iter().map(address).collect::<Vec<_>>().join(",");
    let (here, broker) = (hint::program(), hint::quoted(&broker));
    output::print_line(format_args!(
        "The broker's certificate is for {}.\n\
         \nStart the broker:\n  {here} serve --config {}\n\
         \nAdd each node:\n  ALLOT_JOIN_TOKEN={join_token} allot agent --broker {broker}\n\
         \nBecome its operator, on any machine:\n  allot login --broker {broker} {operator_token}\n\
         \nOr a launcher, of the tenant \"default\":\n  allot login --broker {broker} {launcher_token}\n\
         \nKeep these tokens: the broker has only their hashes. `allot token create` makes more.",
        hosts.join(", "),
        hint::quoted(&config.to_string_lossy()),
    ))
}

/// Its name first. A link-local address needs a scope, which a certificate cannot hold.
fn own_hosts() -> Vec<String> {
    let address = |interface: nix::ifaddrs::InterfaceAddress| {
        let address = interface.address?;
        let v6 = address.as_sockaddr_in6().map(|it| it.ip()).filter(|ip| !ip.is_unicast_link_local());
        address.as_sockaddr_in().map(|it| IpAddr::from(it.ip())).or(v6.map(IpAddr::from))
    };
    let addresses =
        nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(address).filter(|ip| !ip.is_loopback());
    let name = rustix::system::uname().nodename().to_str().ok().and_then(|name| host(name).ok());
    name.into_iter().chain(addresses.map(|ip| ip.to_string())).collect()
}
