"""The manual's three head nodes, with Debian's etcd.

The machine is head1. The others are network namespaces, with copies of its units.
"""

import pytest
from cluster import install_package, manual, tokens
from guest import Guest, until

PAGE = "docs/operations/availability.md"
BROKERS = ",".join(f"head{number}.example.org:7411" for number in (1, 2, 3))

NETWORK = """
    ip link add heads up type bridge && ip address add 10.1.0.1/24 dev heads
    for n in 1 2 3; do echo "10.1.0.$n head$n.example.org" >>/etc/hosts; done
    for n in 2 3; do
        ip netns add head$n
        ip link add head$n up master heads type veth peer name eth0 netns head$n
        ip -n head$n address add 10.1.0.$n/24 dev eth0
        ip -n head$n link set eth0 up && ip -n head$n link set lo up
    done
"""
# Each starts with what the installation left in etcd's directory.
COPY_UNITS = """
    cp --archive /var/lib/etcd /var/lib/etcd-$name
    for unit in etcd allot-broker; do
        copy=/etc/systemd/system/$unit-$name.service
        systemctl cat $unit >$copy
        printf '[Service]\\nNetworkNamespacePath=/run/netns/%s\\n' $name >>$copy
    done
    cd /etc/systemd/system
    echo "BindPaths=/var/lib/etcd-$name:/var/lib/etcd" >>etcd-$name.service
    sed --in-place "s/^StateDirectory=.*/&-$name/; /^RuntimeDirectory=/d" allot-broker-$name.service
    systemctl daemon-reload
"""


@pytest.mark.long
def test_the_recipe_makes_one_cluster_which_outlasts_its_leaders_machine(guest: Guest) -> None:
    root = guest.root
    install_package(guest)
    root.run(NETWORK + "cp --recursive /usr/share/doc/allotment/examples/ha .")
    made = tokens(root.run("cd ha\n" + manual(PAGE, "./make-etcd-keys")))
    member = manual(PAGE, "apt install")
    root.run(f"cd ha; name=head1\n{member}")
    for name in ["head2", "head3"]:
        root.run(f"name={name}\n{COPY_UNITS}")
        # The unit reads the file of its own name.
        own = member.replace("default/etcd", "default/etcd-$name").replace("block etcd", "block etcd-$name")
        root.run(f"rm -rf /var/lib/etcd-{name}/allot; cd ha; name={name}\n{own}")
    until("etcd", lambda: root.succeeds("for it in etcd{,-head2,-head3}; do systemctl is-active $it; done"))

    listed = root.run("cd ha; name=head1\n" + manual(PAGE, "member list"))
    assert listed.count(", started, ") == 3
    root.run(f"allot login --broker {BROKERS} {made['operator']}")
    held = root.run("allot pool set licence 1 >&2 && allot request --pool licence=1 --quiet")
    root.run("systemctl start allot-broker-head2 allot-broker-head3")
    assert root.json("allot status --json --broker head1.example.org:7411")["role"] == "leader"

    root.run("systemctl kill --signal STOP etcd allot-broker")
    until("a failover", lambda: root.succeeds("allot allocations"))
    assert [it["id"] for it in root.json("allot allocations --json")] == [held]
    root.run("allot request --pool licence=1", status=3)
