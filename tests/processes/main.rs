//! Tests of real `allot` processes, a module to a topic.

mod agent;
mod client;
mod commands;
mod config;
mod data_dir;
mod gpus;
mod invalid;
mod jobs;
mod jobs_files;
mod jobs_invalid;
mod profiling;
mod promises;
mod resize;
mod run;
mod services;
mod terminal;
mod workloads;
