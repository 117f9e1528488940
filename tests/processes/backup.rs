//! Tests of backup.
