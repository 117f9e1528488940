//! Tests of real `allot` processes, a module to a topic.

mod access;
mod agent;
mod backup;
mod client;
mod commands;
mod config;
mod dashboard;
mod data_dir;
mod deploy;
mod details;
mod gpus;
mod invalid;
mod jobs;
mod jobs_files;
mod jobs_invalid;
mod metrics;
mod profiling;
mod promises;
mod queue;
mod resize;
mod run;
mod services;
mod swf;
mod terminal;
mod top;
mod workloads;
