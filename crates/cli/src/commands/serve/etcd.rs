//! The flags that say how to reach etcd. `allot restore` shares them.

use std::path::PathBuf;

use allotment_broker::EtcdSettings;

use crate::args::flags;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "High availability")]
pub struct EtcdArgs {
    /// Keep the ledger in this etcd, where several brokers share it: one leads, and the others stand by
    #[arg(long, value_name = "URL[,URL…]", value_parser = flags::text)]
    etcd: Vec<String>,

    /// Every key goes under this one [default: /allot]
    #[arg(long, value_name = "KEY", value_parser = flags::text)]
    etcd_prefix: Option<String>,

    /// The authority of etcd's certificates [default: the system's]
    #[arg(long, value_name = "FILE")]
    etcd_ca: Option<PathBuf>,

    /// A client certificate for etcd
    #[arg(long, value_name = "FILE")]
    etcd_cert: Option<PathBuf>,

    /// Its key [default: in the same file]
    #[arg(long, value_name = "FILE")]
    etcd_key: Option<PathBuf>,

    /// A user of etcd, whose password is ALLOT_ETCD_PASSWORD, or etcd_password in the file
    #[arg(long, value_name = "NAME", value_parser = flags::text)]
    etcd_user: Option<String>,
}

impl EtcdArgs {
    pub fn over(self, file: EtcdSettings) -> EtcdSettings {
        EtcdSettings {
            urls: if self.etcd.is_empty() { file.urls } else { self.etcd },
            prefix: self.etcd_prefix.unwrap_or(file.prefix),
            ca: self.etcd_ca.or(file.ca),
            cert: self.etcd_cert.or(file.cert),
            key: self.etcd_key.or(file.key),
            user: self.etcd_user.or(file.user),
            ..file
        }
    }
}
