//! The stores, on real files and real servers.
#![cfg(unix)]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

#[macro_use]
mod database;
#[path = "../support/postgres.rs"]
mod postgres_server;

mod batched_budgets;
mod budgets;
mod conformance;
mod damage;
mod migration;
mod network;
mod old_data;
mod opening;
mod polling;
mod postgres;
mod relay;
mod sessions;
mod sqlite;
mod tls;
mod urls;
