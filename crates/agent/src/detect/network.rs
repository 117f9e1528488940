//! The address and speed of the interface that has the default route, from the kernel's tables.

use std::ffi::OsStr;
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use sysinfo::{IpNetwork, Networks};

/// `RTF_UP` and `RTF_REJECT`, among a route's flags.
const UP: u32 = 0x0001;
const REJECT: u32 = 0x0200;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Link {
    pub address: IpAddr,
    /// Zero if it is down, or has no hardware that states a speed.
    pub mbps: u64,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Route<'a> {
    metric: u32,
    interface: &'a str,
    /// `None` for an IPv6 route, whose gateway is link-local and so says nothing about addresses.
    gateway: Option<Ipv4Addr>,
}

pub fn default_link() -> Option<Link> {
    let [v4, v6] =
        ["/proc/net/route", "/proc/net/ipv6_route"].map(|path| fs::read_to_string(path).unwrap_or_default());
    let interfaces = Networks::new_with_refreshed_list().ok()?;
    default_routes(&v4, &v6).iter().find_map(|route| {
        let interface = interfaces.get(OsStr::new(route.interface))?;
        let address = choose_address(interface.ip_networks(), route.gateway)?;
        Some(Link { address, mbps: real_mbps(&Path::new("/sys/class/net").join(route.interface)) })
    })
}

/// A veth or a tunnel states a speed that is made up. A bond, a bridge or a VLAN has no more than the
/// hardware under it. The kernel allows no circle among those.
fn real_mbps(interface: &Path) -> u64 {
    let read = |file| fs::read_to_string(interface.join(file)).unwrap_or_default();
    let stated = read("speed").trim().parse().ok().filter(|_| read("carrier").trim() == "1").unwrap_or(0);
    if interface.join("device").exists() {
        return stated;
    }
    let entries = fs::read_dir(interface).into_iter().flatten().flatten();
    let lower = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"lower_"));
    stated.min(lower.map(|entry| real_mbps(&entry.path())).sum())
}

/// IPv4 before IPv6, and each by metric.
fn default_routes<'a>(v4: &'a str, v6: &'a str) -> Vec<Route<'a>> {
    let hex = |field: &str| u32::from_str_radix(field, 16).ok();
    let route = |line: &'a str| {
        let (flags, route) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [interface, "00000000", gateway, flags, _, _, metric, "00000000", _, _, _] => {
                let gateway = Some(hex(gateway)?.to_ne_bytes().into());
                (flags, Route { metric: metric.parse().ok()?, interface, gateway })
            }
            [_, "00", _, _, _, metric, _, _, flags, interface] => {
                (flags, Route { metric: hex(metric)?, interface, gateway: None })
            }
            _ => return None,
        };
        (hex(flags)? & (UP | REJECT) == UP).then_some(route)
    };
    let sorted = |table: &'a str| {
        let mut routes: Vec<_> = table.lines().filter_map(route).collect();
        routes.sort();
        routes
    };
    sorted(v4).into_iter().chain(sorted(v6)).collect()
}

/// Prefers the gateway's subnet, then the lowest address, so that the order of the list is no matter.
fn choose_address(networks: &[IpNetwork], gateway: Option<Ipv4Addr>) -> Option<IpAddr> {
    let rank = |network: &IpNetwork| match (network.addr, gateway) {
        (IpAddr::V4(address), Some(gateway)) if !address.is_link_local() => {
            let shared_bits = (address.to_bits() ^ gateway.to_bits()).leading_zeros();
            Some((shared_bits < network.prefix.into(), network.addr))
        }
        (IpAddr::V6(address), None) if !address.is_unicast_link_local() => Some((false, network.addr)),
        _ => None,
    };
    networks.iter().filter_map(rank).min().map(|(_, address)| address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_routes_come_best_first() {
        let gateway = Ipv4Addr::new(192, 0, 2, 1);
        let via = format!("{:08X}", u32::from_ne_bytes(gateway.octets()));
        let v4 = format!(
            "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT\n\
             wlan0\t00000000\t{via}\t0003\t0\t0\t600\t00000000\t0\t0\t0\n\
             tun0\t00000000\t{via}\t0003\t0\t0\t0\t00000080\t0\t0\t0\n\
             docker0\t000011AC\t00000000\t0001\t0\t0\t0\t0000FFFF\t0\t0\t0\n\
             eth0\t00000000\t{via}\t0003\t0\t0\t100\t00000000\t0\t0\t0\n"
        );
        let any = "0".repeat(32);
        let v6 = format!(
            "{any} 00 {any} 00 {any} ffffffff 00000001 00000000 00200200 lo\n\
             {any} 40 {any} 00 {any} 00000001 00000001 00000000 00000001 eth2\n\
             {any} 00 {any} 00 {any} 00000010 00000001 00000000 00000003 eth1\n"
        );
        let found: Vec<_> = default_routes(&v4, &v6).iter().map(|it| (it.interface, it.gateway)).collect();
        assert_eq!(found, [("eth0", Some(gateway)), ("wlan0", Some(gateway)), ("eth1", None)]);
        assert_eq!(default_routes("", ""), []);
    }

    #[test]
    fn only_hardware_that_is_up_has_a_speed() {
        let root = tempfile::tempdir().unwrap();
        for (name, speed, carrier, below, expected) in [
            ("eth0", "1000", "1", "device", 1000),
            ("eth1", "1000", "1", "device", 1000),
            ("unplugged", "1000", "0", "device", 0),
            ("virtio", "-1", "1", "device", 0),
            ("veth", "10000", "1", "", 0),
            ("bridge", "10000", "1", "lower_eth0 lower_veth lower_unplugged", 1000),
            ("bond", "2000", "1", "lower_eth0 lower_eth1", 2000),
            ("standby", "1000", "1", "lower_eth0 lower_eth1", 1000),
            ("vlan", "2000", "1", "lower_bond", 2000),
        ] {
            let dir = root.path().join(name);
            fs::create_dir(&dir).unwrap();
            fs::write(dir.join("speed"), format!("{speed}\n")).unwrap();
            fs::write(dir.join("carrier"), format!("{carrier}\n")).unwrap();
            for link in below.split_whitespace() {
                let target = root.path().join(link.strip_prefix("lower_").unwrap_or(""));
                std::os::unix::fs::symlink(target, dir.join(link)).unwrap();
            }
            assert_eq!(real_mbps(&dir), expected, "{name}");
        }
    }

    #[test]
    fn the_address_is_one_that_others_can_reach() {
        let mut networks =
            ["fe80::1/64", "198.51.100.7/24", "2001:db8::5/64", "169.254.3.3/16", "192.0.2.9/24"]
                .map(|network| network.parse::<IpNetwork>().unwrap());
        for _ in 0..networks.len() {
            networks.rotate_left(1);
            let chosen =
                |gateway: Option<[u8; 4]>| choose_address(&networks, gateway.map(Into::into)).unwrap();
            assert_eq!(chosen(Some([198, 51, 100, 1])).to_string(), "198.51.100.7");
            assert_eq!(chosen(Some([203, 0, 113, 1])).to_string(), "192.0.2.9");
            assert_eq!(chosen(None).to_string(), "2001:db8::5");
        }
        assert_eq!(choose_address(&["fe80::1/64".parse().unwrap()], None), None);
    }
}
