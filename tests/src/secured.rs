//! A broker with an authority of its own, as `allot init` sets it up, and callers of each role.

use std::ops::{Deref, DerefMut};

use allotment_client::{Brokers, Credentials, Settings};

use crate::{Broker, Output, Process, Rpc, Signal, eventually};

/// Dereferences to the broker, whose own connection has no credentials and no TLS.
pub struct Secured {
    broker: Broker,
    pub operator_token: String,
    pub join_token: String,
}

impl Secured {
    /// Its files are in the sandbox's `secrets`.
    pub async fn start(flags: &str) -> Self {
        let mut broker = Broker::stopped_plain(&format!("--config secrets/allot.toml {flags}"));
        let made = broker.sandbox.run("init --dir secrets --host localhost --json").await.exits(0).json();
        broker.boot().await;
        let token = |role: &str| made["tokens"][role].as_str().unwrap().to_owned();
        Self { broker, operator_token: token("operator"), join_token: token("join") }
    }

    pub fn brokers_with(&self, credentials: Credentials) -> Brokers {
        self.address().parse::<Brokers>().unwrap().with_credentials(credentials)
    }

    pub fn with_token(&self, token: &str) -> Rpc {
        Rpc::over(self.brokers_with(Credentials::new().token(token).unwrap()))
    }

    pub fn as_operator(&self) -> Rpc {
        self.with_token(&self.operator_token)
    }

    /// TLS, and no credential.
    pub fn stranger(&self) -> Credentials {
        Credentials::new().tls_ca(self.sandbox.path("secrets/ca.crt")).unwrap()
    }

    pub fn spawn_with(&self, token: &str, args: &str) -> Process {
        Process::spawn(self.command(args).env("ALLOT_TOKEN", token))
    }

    pub async fn run_with(&self, token: &str, args: &str) -> Output {
        self.spawn_with(token, args).finish().await
    }

    pub async fn operate(&self, args: &str) -> Output {
        self.run_with(&self.operator_token, args).await
    }

    /// `args` are those of `allot token create`.
    pub async fn token(&self, args: &str) -> String {
        self.operate(&format!("token create {args}")).await.exits(0).stdout.trim().to_owned()
    }

    /// Its files go to the sandbox's directory of that name.
    pub async fn certificate(&self, name: &str, flags: &str) -> Rpc {
        self.operate(&format!("cert create {name} --out {name} --force {flags}")).await.exits(0);
        let settings = Settings::from_file(&self.sandbox.path(name).join("client.toml")).unwrap();
        Rpc::over(settings.load().unwrap())
    }
}

impl Broker {
    /// Sends SIGHUP, and gives the line of the log that says how it went.
    pub async fn reload(&mut self) -> String {
        let outcomes = |process: &Process| -> Vec<String> {
            process.stderr().lines().filter(|line| line.contains(" reload")).map(String::from).collect()
        };
        let earlier = outcomes(self.process()).len();
        self.process().signal(Signal::HUP);
        let process = &*self.process();
        eventually("a reload", async || outcomes(process).get(earlier).cloned()).await
    }
}

impl Deref for Secured {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}

impl DerefMut for Secured {
    fn deref_mut(&mut self) -> &mut Broker {
        &mut self.broker
    }
}
