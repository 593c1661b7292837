//! What a client can ask the server for. The base URL says it all, so any client can take part.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

/// The server's limit on HTTP/2, which is the vendors'.
pub const STREAMS_PER_CONNECTION: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug, clap::ValueEnum)]
pub enum Backend {
    Claude,
    Openai,
    OpenaiChat,
}

impl Backend {
    pub const ALL: [Self; 3] = [Self::Claude, Self::Openai, Self::OpenaiChat];

    pub fn name(self) -> &'static str {
        match self {
            Self::Claude => "claude",
            Self::Openai => "openai",
            Self::OpenaiChat => "openai-chat",
        }
    }

    /// agentkit's default model.
    pub fn model(self) -> &'static str {
        match self {
            Self::Claude => "claude-sonnet-5-6",
            Self::Openai => "gpt-6.2-sol",
            Self::OpenaiChat => "gpt-6.1-terra",
        }
    }

    /// What follows the base URL.
    pub fn endpoint(self) -> &'static str {
        match self {
            Self::Claude => "/v1/messages",
            Self::Openai => "/v1/responses",
            Self::OpenaiChat => "/v1/chat/completions",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub enum Scenario {
    /// This many small text deltas at full speed, each in an HTTP chunk of its own.
    Text(usize),
    /// One text delta of this many bytes, in HTTP chunks of 16 KB.
    Large(usize),
    /// A tool call, until the request holds this many results of the tool; then a short reply.
    /// Only the request decides, so many sessions can share one URL.
    Loop(usize),
    /// The same, with the HTTP terminator 5 ms behind each call's last event.
    LateLoop(usize),
    /// One delta a second, for this many seconds.
    Slow(usize),
    /// Over TLS. Each reply stops after its first delta until this many are open, and then goes
    /// on at 50 deltas a second.
    Served(usize),
    /// This many steps of the [coding session](crate::coding), billed by a model of the cache.
    Coding(usize),
    /// The same, in which the model also loads a skill and searches for tools.
    CodingFull(usize),
    /// The [trace](crate::trace) with this number, billed likewise.
    Trace(usize),
    /// This many [short sessions, and as many extractions](crate::fleet), billed likewise.
    Fleet(usize),
}

impl Scenario {
    /// The number of deltas in the reply that ends a tool loop or a warm-up.
    pub const SHORT_REPLY: usize = 3;
    /// The number of deltas in each reply of [`Self::Served`], and the time between two.
    pub const SERVED_REPLY: usize = 150;
    pub const SERVED_PAUSE: Duration = Duration::from_millis(20);

    pub fn is_billed(self) -> bool {
        matches!(self, Self::Coding(_) | Self::CodingFull(_) | Self::Trace(_) | Self::Fleet(_))
    }

    /// How many HTTP/2 connections it takes. There is a warm-up request for each.
    pub fn connections(self) -> usize {
        match self {
            Self::Served(sessions) => sessions.div_ceil(STREAMS_PER_CONNECTION),
            _ => 1,
        }
    }

    pub fn tool_rounds(self) -> usize {
        match self {
            Self::Loop(rounds) | Self::LateLoop(rounds) => rounds,
            _ => 0,
        }
    }
}

/// The first `count` deltas of every reply that is made of words.
pub fn words(count: usize) -> impl Iterator<Item = &'static str> + Clone {
    [" the", " quick", " brown", " fox", ",", " jumps", " over", ".\n"]
        .into_iter()
        .cycle()
        .take(count)
}

/// The path of a base URL, such as `/loop/200/warm/7`.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Route {
    pub scenario: Scenario,
    /// The run's first requests get a short reply and are left out of its [`Traffic`].
    pub warm_up: bool,
    /// Requests with the same number are counted together.
    pub run: u64,
}

impl Route {
    /// Reads the route at the start of `path`.
    pub fn parse(path: &str) -> Result<Self> {
        let segments: Vec<_> = path.split('/').collect();
        let ["", name, size, start @ ("warm" | "cold"), run, ..] = segments[..] else {
            bail!("{path} does not start with /SCENARIO/SIZE/warm|cold/RUN");
        };
        let size = size.parse().context("the scenario's size is not a number")?;
        let scenario = match name {
            "text" => Scenario::Text(size),
            "large" => Scenario::Large(size),
            "loop" => Scenario::Loop(size),
            "late-loop" => Scenario::LateLoop(size),
            "slow" => Scenario::Slow(size),
            "served" => Scenario::Served(size),
            "coding" => Scenario::Coding(size),
            "coding-full" => Scenario::CodingFull(size),
            "trace" => Scenario::Trace(size),
            "fleet" => Scenario::Fleet(size),
            _ => bail!("there is no scenario {name}"),
        };
        let run = run.parse().context("the run is not a number")?;
        Ok(Self { scenario, warm_up: start == "warm", run })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, size) = match self.scenario {
            Scenario::Text(size) => ("text", size),
            Scenario::Large(size) => ("large", size),
            Scenario::Loop(size) => ("loop", size),
            Scenario::LateLoop(size) => ("late-loop", size),
            Scenario::Slow(size) => ("slow", size),
            Scenario::Served(size) => ("served", size),
            Scenario::Coding(size) => ("coding", size),
            Scenario::CodingFull(size) => ("coding-full", size),
            Scenario::Trace(size) => ("trace", size),
            Scenario::Fleet(size) => ("fleet", size),
        };
        let start = if self.warm_up { "warm" } else { "cold" };
        write!(formatter, "/{name}/{size}/{start}/{}", self.run)
    }
}

/// What the server saw of one run. `GET /traffic/RUN` answers with it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub requests: usize,
    pub connections: usize,
    /// The size of the reply bodies, without HTTP's framing.
    pub reply_bytes: usize,
    pub is_http2: bool,
    pub bill: Bill,
}

/// The input bill of a run, in tokens at the plain price.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Bill {
    pub paid: f64,
    /// With each token written once, and read from then on until a pause outlasts the cache.
    pub ideal: f64,
    pub largest_prompt: usize,
    /// How often the model fetched a cleared result back.
    pub fetches: usize,
    /// The requests that were compaction's, and no step of the script.
    pub summaries: usize,
    pub losses: Vec<Loss>,
}

/// A step whose request did not read all of the request before it from the cache.
#[derive(Clone, Serialize, Deserialize)]
pub struct Loss {
    pub step: usize,
    pub cause: Cause,
    /// The tokens of the request that were not read from the cache.
    pub unread_tokens: usize,
}

#[derive(Clone, Copy, PartialEq, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Expiry,
    Compaction,
    Clearing,
    ToolsLoaded,
    Other,
}

impl Cause {
    pub const ALL: [Self; 5] =
        [Self::Expiry, Self::Compaction, Self::Clearing, Self::ToolsLoaded, Self::Other];
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Expiry => "a pause",
            Self::Compaction => "a summary",
            Self::Clearing => "clearing",
            Self::ToolsLoaded => "loading tools",
            Self::Other => "another cause",
        })
    }
}
