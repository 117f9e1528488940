//! Brokers that share a ledger in a real etcd.

mod cluster;
mod failover;
mod journal;
mod moving;
mod security;
