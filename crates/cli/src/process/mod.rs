//! This process's own surroundings: its directories, signals, log and service manager.

pub mod batch_scheduling;
pub mod dirs;
pub mod huge_pages;
pub mod logging;
pub mod signals;
pub mod systemd;
