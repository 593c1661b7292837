//! A loopback server that imitates the three protocols over plain HTTP/1.1, and over TLS.
//!
//! It writes its root certificate to the file that its argument names, and prints its plain address
//! and then its TLS address. It plays the [`Scenario`] that each request's path names, and ends when
//! its standard input closes.

mod billed;
mod cache;
mod events;
mod http;
mod prompt;
mod tls;

use std::collections::{HashMap, HashSet};
use std::io::{self, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{env, process, thread};

use anyhow::{Context, Result, bail, ensure};
use common::{Backend, Route, Scenario, Traffic, tool, words};
use memchr::memmem;
use tokio::{sync::watch, time::Instant};

use crate::http::{Body, Request};

const LARGE_CHUNK: usize = 16 << 10;
const LATE_TERMINATOR: Duration = Duration::from_millis(5);
/// What a tool's result has once, on each protocol.
const RESULT_MARKS: [&str; 3] = ["tool_use_id", "function_call_output", "tool_call_id"];
/// The newest results, which a client may not clear.
const KEPT_RESULTS: usize = 10;
/// There is a thread for each of thousands of connections.
const STACK_SIZE: usize = 256 << 10;

#[derive(Default)]
struct Server {
    runs: Mutex<HashMap<u64, Run>>,
    /// Long replies are built once, so that the server keeps ahead of every client.
    long_replies: Mutex<HashMap<(Backend, Scenario), Arc<Body>>>,
}

#[derive(Default)]
struct Run {
    warm_ups: usize,
    connections: HashSet<usize>,
    traffic: Traffic,
    model: billed::Model,
    /// When the paced replies go on, once all of them are open.
    pacing_starts: watch::Sender<Option<Instant>>,
}

impl Run {
    /// Counts a request, and returns how many came before it.
    fn count(&mut self, connection: usize) -> usize {
        self.connections.insert(connection);
        self.traffic.connections = self.connections.len();
        self.traffic.requests += 1;
        self.traffic.requests - 1
    }
}

fn main() -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let server = Arc::new(Server::default());
    let root_file = env::args_os().nth(1).context("name a file for the root certificate")?;
    let tls_address = tls::start(Arc::clone(&server), root_file.as_ref())?;
    println!("{} {tls_address}", listener.local_addr()?);
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(0)
    });
    for (connection, socket) in listener.incoming().enumerate() {
        let (server, socket) = (Arc::clone(&server), socket?);
        thread::Builder::new().stack_size(STACK_SIZE).spawn(move || {
            // An I/O error is a client that has hung up.
            if let Err(error) = server.serve(&socket, connection)
                && !error.is::<io::Error>()
            {
                eprintln!("server: {error:#}");
            }
        })?;
    }
    Ok(())
}

impl Server {
    fn serve(&self, mut socket: &TcpStream, connection: usize) -> Result<()> {
        socket.set_nodelay(true)?;
        let mut reader = BufReader::new(socket);
        while let Some(request) = Request::read(&mut reader)? {
            if let Some(run) = request.path.strip_prefix("/traffic/") {
                let traffic = self.with_run(run.parse()?, |run| run.traffic.clone());
                return Ok(socket.write_all(&http::json(&serde_json::to_string(&traffic)?))?);
            }
            self.answer(socket, connection, &request)?;
        }
        Ok(())
    }

    fn answer(&self, socket: &TcpStream, connection: usize, request: &Request) -> Result<()> {
        let (route, backend) = destination(&request.path)?;
        if self.is_warm_up(route) {
            return Ok(Body::new(short_reply(backend, 0)).send(socket)?);
        }

        let round = if route.scenario.tool_rounds() > 0 { round_of(&request.body)? } else { 0 };
        let body = self.reply(backend, route, round, &request.body)?;
        self.with_run(route.run, |run| {
            run.count(connection);
            run.traffic.reply_bytes += body.size();
        });
        match route.scenario {
            Scenario::LateLoop(rounds) if round < rounds => body.send_late(socket, LATE_TERMINATOR),
            Scenario::Slow(_) => body.send_paced(socket, events::before_text(backend) + 1),
            _ => body.send(socket),
        }?;
        Ok(())
    }

    fn reply(
        &self,
        backend: Backend,
        route: Route,
        round: usize,
        request: &[u8],
    ) -> Result<Arc<Body>> {
        let scenario = route.scenario;
        let cached = |build: &dyn Fn() -> Body| {
            let mut replies = lock(&self.long_replies);
            Arc::clone(replies.entry((backend, scenario)).or_insert_with(|| Arc::new(build())))
        };
        Ok(match scenario {
            Scenario::Text(deltas) | Scenario::Slow(deltas) => {
                cached(&|| Body::new(events::text(backend, 0, words(deltas))))
            }
            Scenario::Large(bytes) => cached(&|| {
                let events = events::text(backend, 0, ["x".repeat(bytes).as_str()]);
                Body::new(events.concat().as_bytes().chunks(LARGE_CHUNK))
            }),
            Scenario::Loop(rounds) | Scenario::LateLoop(rounds) if round < rounds => {
                Arc::new(Body::new(events::call_of_loop(backend, round)))
            }
            Scenario::Loop(_) | Scenario::LateLoop(_) => {
                Arc::new(Body::new(short_reply(backend, round)))
            }
            Scenario::Coding(_)
            | Scenario::CodingFull(_)
            | Scenario::Trace(_)
            | Scenario::Fleet(_) => {
                let events = self.with_run(route.run, |run| {
                    run.model.answer(backend, scenario, request, &mut run.traffic.bill)
                })?;
                Arc::new(Body::new(events))
            }
            Scenario::Served(_) => bail!("{route} is played only over TLS"),
        })
    }

    fn is_warm_up(&self, route: Route) -> bool {
        route.warm_up
            && self.with_run(route.run, |run| {
                run.warm_ups += 1;
                run.warm_ups <= route.scenario.connections()
            })
    }

    fn with_run<T>(&self, run: u64, visit: impl FnOnce(&mut Run) -> T) -> T {
        visit(lock(&self.runs).entry(run).or_default())
    }
}

fn destination(path: &str) -> Result<(Route, Backend)> {
    let backend = Backend::ALL.into_iter().find(|backend| path.contains(backend.endpoint()));
    Ok((Route::parse(path)?, backend.with_context(|| format!("{path} names no endpoint"))?))
}

/// The number of tool results in a request. Each must be whole, or old and cleared with a note.
fn round_of(request: &[u8]) -> Result<usize> {
    let count = |mark: &str| memmem::find_iter(request, mark).count();
    let round = RESULT_MARKS.into_iter().map(count).sum::<usize>();
    let whole = count(tool::LINE_MARK) / tool::LINES_PER_RESULT;
    let is_complete =
        whole == round || whole >= KEPT_RESULTS && whole + count(tool::CLEARED_MARK) >= round;
    ensure!(is_complete, "only {whole} of {round} results are whole");
    Ok(round)
}

fn short_reply(backend: Backend, round: usize) -> Vec<String> {
    events::text(backend, round, words(Scenario::SHORT_REPLY))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
