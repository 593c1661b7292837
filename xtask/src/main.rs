//! Development commands: `cargo xtask --help` lists them.
//!
//! This binary depends on no agentkit crate, so it starts quickly even when they do not compile.
//! Each command is a module of `command` and a variant of `Task`.

mod cache;
mod conda;
mod hosted;
mod inputs;
mod layers;
mod local_model;
mod postgres;
mod process;

mod command {
    pub(crate) mod api;
    pub(crate) mod bench;
    pub(crate) mod browser;
    pub(crate) mod crash;
    pub(crate) mod demo;
    pub(crate) mod features;
    pub(crate) mod fuzz;
    pub(crate) mod interop;
    pub(crate) mod live;
    pub(crate) mod model;
    pub(crate) mod outside;
    pub(crate) mod test;
}

use std::process::ExitCode;

use clap::Parser;

/// Development commands for agentkit
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Check the format, clippy, the tests and the docs' code. Needs no key and no model
    Test(command::test::Options),
    /// Build each crate with no feature, and with each feature alone
    Features,
    /// Check that the public API matches its listing, and that rustdoc has no warning
    Api(command::api::Options),
    /// Build and run three products and other programs that use agentkit from outside the checkout
    Outside,
    /// Test the `server` example's page in headless Chromium, and save screenshots
    Browser,
    /// Test against other people's servers and suites, which it installs with Node and Python
    Interop(command::interop::Options),
    /// Kill processes in mid-turn 200 times on each database, and check what the store kept
    Crash(command::crash::Options),
    /// Have an agent answer a question about a file, on the configured backend or a local model
    Demo(command::demo::Options),
    /// Run a tool loop and a resumed and a forked session on a real model
    Live(command::live::Options),
    /// Serve a local model in all three protocols until Ctrl-C
    Model(command::model::Options),
    /// Measure agentkit beside its peers and two floors
    Bench(command::bench::Options),
    /// Fuzz the three stream decoders with cargo-fuzz
    Fuzz(command::fuzz::Options),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Test(options) => command::test::run(&options),
        Task::Features => command::features::run(),
        Task::Api(options) => command::api::run(&options),
        Task::Outside => command::outside::run(),
        Task::Browser => command::browser::run(),
        Task::Interop(options) => command::interop::run(&options),
        Task::Crash(options) => command::crash::run(&options),
        Task::Demo(options) => command::demo::run(&options),
        Task::Live(options) => command::live::run(&options),
        Task::Model(options) => command::model::run(&options),
        Task::Bench(options) => command::bench::run(&options),
        Task::Fuzz(options) => command::fuzz::run(&options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<process::Interrupted>() => ExitCode::from(130),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
