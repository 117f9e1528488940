//! Each way of giving a credential serves the wrapper, the keeper and an `allot` that the command calls.

use super::*;

#[tokio::test]
async fn every_kind_of_credential_releases_from_the_wrapper_and_from_the_keeper() {
    let broker = Secured::start("--socket socket --notice 1s").await;
    let (operator, sandbox) = (broker.as_operator(), &broker.sandbox);
    operator.set_pool("licence", 1).await;
    let token = broker.token("ada --role launcher").await;
    broker.certificate("certified", "--role launcher").await;
    sandbox.write("token", &token);
    sandbox.write("client.toml", "token_file = 'token'");
    sandbox.write("lib", PRELUDE);
    sandbox.write("hold", "");
    let shell = |script: String| {
        let mut command = Command::new("bash");
        command.args(["-c", &script]).current_dir(sandbox.path("")).env_clear();
        command.env("HOME", sandbox.path("home")).env("TMPDIR", sandbox.path(""));
        Process::spawn(command.env("ALLOT_BROKER", broker.address()).env("ALLOT", binary()))
    };
    for (variables, flags, nests) in [
        ("ALLOT_TOKEN=$(cat token)", "", true),
        ("ALLOT_TOKEN_FILE=$PWD/token", "", true),
        ("ALLOT_CLIENT_CONFIG=$PWD/client.toml", "", true),
        ("ALLOT_CLIENT_CONFIG=$PWD/certified/client.toml", "", true),
        ("ALLOT_TOKEN=stale", "--token-file token", true),
        ("", "--token-file <(cat token)", false),
        ("", "--tls-ca certified/ca.crt --tls-cert certified/client.pem", true),
        ("", "--broker unix:socket", true),
    ] {
        let run = format!("{variables} exec $ALLOT run --pool licence=1 --ttl 1h {flags} -- sh -c");
        let nested = if nests { "cd / && $ALLOT whoami" } else { "true" };
        let script = format!("env; cat /proc/$PPID/cmdline; {nested}");
        let output = shell(format!("{run} '{script}'")).finish().await.exits(0);
        assert_eq!(output.stderr, "", "{run}");
        assert_eq!(output.stdout.contains(&token), variables.contains("cat token"), "{run}");
        assert_eq!(operator.allocation_pages(Default::default()).await.concat(), [], "{run}");

        let mut wrapper = shell(format!("{run} '. ./lib; echo started; hold'"));
        wrapper.says("started").await;
        drop(wrapper);
        let is_empty =
            async || operator.allocation_pages(Default::default()).await.concat().is_empty().then_some(());
        eventually(&format!("the keeper of `{run}` to release"), is_empty).await;
    }
}
