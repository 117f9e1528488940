//! Brokers that share a ledger in a real etcd.

mod failover;
mod journal;
mod moving;
mod security;
