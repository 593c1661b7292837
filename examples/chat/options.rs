//! The command line.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use agentkit::Price;
use clap::ArgGroup;

const VARIABLES: &str =
    "The model comes from AGENTKIT_BACKEND, AGENTKIT_API_KEY, AGENTKIT_BASE_URL and
AGENTKIT_MODEL, in the environment or in ./.env.";

/// A coding agent for the terminal.
#[derive(Clone, clap::Parser)]
#[command(name = "chat", after_help = VARIABLES)]
#[command(group = ArgGroup::new("has_tools").args(["root", "acp", "mcp_config"]).multiple(true))]
#[command(group = ArgGroup::new("has_root").args(["root", "acp"]))]
#[command(group = ArgGroup::new("has_prices").args(["prices", "price"]).multiple(true))]
pub(crate) struct Options {
    /// A turn each; piped input joins the first. With none, type them or pipe in one a line
    #[arg(value_name = "PROMPT")]
    pub(crate) prompts: Vec<String>,
    /// Print one JSON event a line, and then the result
    #[arg(long)]
    pub(crate) json: bool,
    /// Work in this directory, with the built-in tools
    #[arg(long, value_name = "DIR")]
    pub(crate) root: Option<PathBuf>,
    /// Serve an editor over the Agent Client Protocol, with each session's folder as the root
    #[arg(long, conflicts_with_all = ["prompts", "json", "session", "resume"])]
    pub(crate) acp: bool,
    /// Allow only some of Read,Grep,Glob,Write,Edit,Bash,Task,Skill and the MCP tools
    #[arg(long, value_name = "A,B", value_delimiter = ',', requires = "has_tools")]
    tools: Option<Vec<String>>,
    /// Start the MCP servers of this file
    #[arg(long, value_name = "FILE")]
    pub(crate) mcp_config: Vec<PathBuf>,
    /// Approve every call, unless a rule denies it or asks about it
    #[arg(long)]
    pub(crate) yes: bool,
    /// Run the calls that this rule covers without asking, such as 'Bash(cargo test:*)'
    #[arg(long, value_name = "RULE")]
    pub(crate) allow: Vec<String>,
    /// Never run the calls that this rule covers, such as 'Read(.env)'
    #[arg(long, value_name = "RULE")]
    pub(crate) deny: Vec<String>,
    /// Start the servers of the root's .mcp.json, apply its allow rules, and trust ./.env
    #[arg(long, requires = "has_root")]
    pub(crate) trust_project: bool,
    /// Confine commands to the root, which is the default
    #[arg(long, overrides_with = "no_sandbox")]
    sandbox: bool,
    /// Let commands reach whatever you can, as inside a container of your own
    #[arg(long, overrides_with = "sandbox")]
    pub(crate) no_sandbox: bool,
    /// Let commands reach this host, such as example.com or *.example.com
    #[arg(long, value_name = "HOST", requires = "has_root")]
    pub(crate) allow_host: Vec<String>,
    /// Let the tools read this folder too, and commands change it
    #[arg(long, value_name = "DIR", requires = "has_root")]
    pub(crate) add_dir: Vec<PathBuf>,
    /// Let commands see this variable, though it looks like a secret
    #[arg(long, value_name = "NAME", requires = "has_root")]
    pub(crate) pass_env: Vec<String>,
    /// Keep sessions in sqlite:PATH or postgres://...
    #[arg(long, value_name = "URL")]
    pub(crate) store: Option<String>,
    /// Resume this session, or create it
    #[arg(long, value_name = "ID")]
    pub(crate) session: Option<String>,
    /// First continue the session's unfinished turn
    #[arg(long, requires_all = ["store", "session"])]
    pub(crate) resume: bool,
    /// The model, also for a session begun with another
    #[arg(long, value_name = "NAME")]
    pub(crate) model: Option<String>,
    /// The model's window, if the backend lacks it
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u64).range(1024..))]
    pub(crate) context_window: Option<u64>,
    /// A table of prices in the form of litellm's model_prices_and_context_window.json
    #[arg(long, value_name = "FILE")]
    pub(crate) prices: Option<PathBuf>,
    /// A model's price per million tokens, as MODEL=INPUT,OUTPUT, then cache reads and writes
    #[arg(long, value_name = "PRICE", value_parser = crate::cost::parse_price)]
    pub(crate) price: Vec<(String, Price)>,
    /// Never let this run cost more, in the currency of the prices
    #[arg(long, value_name = "AMOUNT", requires = "has_prices")]
    pub(crate) max_cost: Option<f64>,
}

impl Options {
    pub(crate) fn is_interactive(&self) -> bool {
        self.prompts.is_empty()
            && !self.json
            && io::stdin().is_terminal()
            && io::stdout().is_terminal()
    }

    /// The names of `--tools`, if it is given.
    pub(crate) fn allowed_tools(&self) -> Option<impl Iterator<Item = &str>> {
        Some(self.tools.as_ref()?.iter().map(|name| name.trim()).filter(|name| !name.is_empty()))
    }
}
