//! Machines that get their own credentials with a join token.

use allotment_tests::*;
use pb::NodeState::Ready;

#[tokio::test]
async fn a_join_token_serves_many_machines_within_its_pattern_until_it_is_revoked() {
    let broker = Secured::start("").await;
    let (operator, token) = (broker.as_operator(), broker.token("scaler --role join --node spot-*").await);
    let agent = |name: &str, dir: &str| {
        broker.spawn(&format!("agent --name {name} --state-dir {dir} --join {token}"))
    };
    let (first, second) = (agent("spot-1", "1"), agent("spot-2", "2"));
    operator.node_becomes("spot-1", Ready).await;
    operator.node_becomes("spot-2", Ready).await;
    let mut actors: Vec<_> =
        operator.history(1).await.unwrap().into_iter().take(2).map(|event| event.actor).collect();
    actors.sort();
    assert_eq!(actors, ["cert:spot-1", "cert:spot-2"]);

    agent("head", "3").finish().await.exits(1).complains(&["spot-*", "does not match"]);
    agent("spot-2", "3").finish().await.exits(1).complains(&["another machine's"]);
    // A node that is only stopped goes to no other machine, and its own may join anew.
    second.terminate().await.exits(0);
    agent("spot-2", "3").finish().await.exits(1).complains(&["another machine's"]);
    broker.operate("cert revoke spot-2").await.exits(0);
    agent("spot-2", "2").says("reporting spot-2").await;
    broker.operate("token revoke scaler").await.exits(0);
    agent("spot-3", "3").finish().await.exits(1).complains(&["revoked"]);

    // One that has joined needs the token no more, whether or not it is still given.
    first.terminate().await.exits(0);
    let mut again = agent("spot-1", "1");
    again.says("reporting spot-1").await;
    again.terminate().await.exits(0);
    broker.sandbox.spawn("agent --name spot-1 --state-dir 1").says("reporting spot-1").await;
}

#[tokio::test]
async fn an_agent_waits_for_the_broker_that_it_is_to_join() {
    let mut broker = Secured::start("").await;
    broker.terminate().await;
    let mut agent = broker.spawn(&format!("agent --name n --join {}", broker.join_token));
    agent.says("waiting for a broker").await;
    broker.boot().await;
    broker.as_operator().node_becomes("n", Ready).await;
}

#[tokio::test]
async fn a_revoked_agent_falls_silent_until_it_is_given_a_new_credential() {
    let broker = Secured::start("--suspect-after 1500ms").await;
    let operator = broker.as_operator();
    broker.run("agent --name n").await.exits(1).complains(&["--join"]);
    broker.certificate("n", "--role agent").await;
    let mut agent = broker.spawn("agent --name n --tls-ca n/ca.crt --tls-cert n/client.pem");
    operator.node_becomes("n", Ready).await;

    broker.operate("cert revoke n").await.exits(0);
    agent.says("is revoked").await;
    operator.node_becomes("n", pb::NodeState::Suspect).await;
    broker.sandbox.write("n/client.pem", "cut short");
    agent.signal(Signal::HUP);
    agent.says("cannot reload").await;
    broker.certificate("n", "--role agent").await;
    agent.signal(Signal::HUP);
    operator.node_becomes("n", Ready).await;
}

#[tokio::test]
async fn up_has_its_own_agent_in_a_secured_broker() {
    let mut broker = Secured::start("").await;
    broker.terminate().await;
    let mut up =
        broker.sandbox.spawn(&format!("up --name head --listen {} {}", broker.address(), broker.flags));
    up.says("Allotment is up").await;
    broker.as_operator().node_becomes("head", Ready).await;
    broker.run("status").await.exits(1);
    up.terminate().await.exits(0);
}

#[tokio::test]
async fn init_tells_agents_and_users_of_every_host_that_it_is_given() {
    let printed =
        Sandbox::default().run("init --dir s --host head1,head2 --host 2001:db8::3").await.exits(0).stdout;
    assert_eq!(printed.matches("head1:7411,head2:7411,[2001:db8::3]:7411").count(), 3, "{printed}");
}
