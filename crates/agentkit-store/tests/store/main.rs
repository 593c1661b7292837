//! The stores, on real files and real servers.
#![cfg(unix)]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

#[macro_use]
mod database;
#[path = "../fixtures/additions/scene.rs"]
mod added_scene;
#[path = "../support/postgres.rs"]
mod postgres_server;
#[path = "../fixtures/sample.rs"]
mod sample;
#[path = "../fixtures/0.1.0/scene.rs"]
mod scene;

mod additions;
mod budgets;
mod conformance;
mod damage;
mod fixtures;
mod opening;
mod polling;
mod postgres;
mod release;
mod sessions;
mod sqlite;
mod tls;
mod urls;
