//! Slurm's spellings.

pub mod hostlist;
pub mod options;
pub mod pattern;
pub mod table;
pub mod time;
pub mod values;
