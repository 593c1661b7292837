//! The prompt, and its commands.

use std::path::Path;

use agentkit::{
    Error, ErrorKind, ModelCall, QueryOptions, Result, Role, Session,
    tools::{McpStatus, Toolbox, Undone},
};

use crate::{
    conversation::Conversation,
    cost::usage_of,
    memory::Memory,
    options::Options,
    sign_in,
    terminal::{Style, Typed, glance, notice, read_line},
    transcript::tokens,
};

const LISTED_SESSIONS: usize = 20;
const HELP: &str = "\
/sessions     list the latest sessions
/resume N|ID  switch to one of them
/fork [TURN]  go on in a copy of this session, as it is now or was after that turn
/new          start an empty session
/retry        continue a turn that failed or whose process died
/undo         restore the files that the last turn changed
/compact      summarise the conversation, to make room
/cost         show the tokens used, and their cost
/model [NAME] show or change the model
/remember     keep this run's \"always\" answers for this project
/forget       forget those answers, and that the project is trusted
/mcp          list the MCP servers and their state
/sign-in NAME, /sign-out NAME  sign in to one of them, or forget its token
/quit         leave; so does Ctrl-D
A line typed while a turn runs steers it. Ctrl-C stops the turn and keeps the conversation.";

struct Prompt<'a> {
    conversation: &'a mut Conversation,
    /// What the up arrow brings back.
    typed: Vec<String>,
    /// The ids that `/sessions` last numbered.
    listed: Vec<String>,
}

pub(crate) async fn run(conversation: &mut Conversation, options: &Options) -> Result<()> {
    let model = conversation.model().await?;
    let place = match &options.root {
        Some(root) => format!("working in {}", root.display()),
        None if conversation.toolbox.is_some() => "only MCP tools".to_owned(),
        None => "no tools (add --root DIR)".to_owned(),
    };
    notice(Style::Dim, &format!("{model} · {place} · /help lists the commands"));
    let mut prompt = Prompt { conversation, typed: Vec::new(), listed: Vec::new() };
    prompt.recall().await?;
    let mut outcome = if options.resume { prompt.conversation.resume().await } else { Ok(()) };
    loop {
        match outcome {
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                notice(Style::Yellow, "[stopped]")
            }
            Err(error) => notice(Style::Red, &format!("error: {error}")),
            Ok(()) => {}
        }
        if prompt.conversation.session.pending().await.is_ok_and(|turn| turn.is_some()) {
            notice(
                Style::Yellow,
                "A turn is unfinished. /retry continues it; a new prompt sets it aside.",
            );
        }
        notice(Style::Plain, "");
        let line = prompt.next_line().await?;
        let Some(line) = line.filter(|line| !matches!(line.trim(), "/quit" | "/exit")) else {
            return Ok(());
        };
        prompt.typed.push(line.clone());
        outcome = prompt.obey(line.trim()).await;
    }
}

/// Tells a command from a prompt that begins with a path.
pub(crate) fn is_command(line: &str) -> bool {
    line.split(' ').next().is_some_and(|word| word.rfind('/') == Some(0))
}

impl Prompt<'_> {
    /// Returns `None` after Ctrl-D.
    async fn next_line(&self) -> Result<Option<String>> {
        let keyboard = &self.conversation.approver.keyboard;
        if let Some(command) = keyboard.take_command().await {
            return Ok(Some(command));
        }
        loop {
            match read_line("> ".into(), keyboard.take_draft().await, self.typed.clone()).await? {
                Typed::Line(line) if line.trim().is_empty() => {}
                Typed::Line(line) => return Ok(Some(line)),
                Typed::CtrlC => notice(Style::Dim, "Ctrl-D or /quit leaves."),
                Typed::End => return Ok(None),
            }
        }
    }

    async fn obey(&mut self, line: &str) -> Result<()> {
        let Conversation { agent, session, .. } = &*self.conversation;
        let (command, argument) = line.split_once(' ').map_or((line, ""), |(c, a)| (c, a.trim()));
        let next = match (command, argument) {
            ("/help", _) => {
                notice(Style::Plain, HELP);
                return Ok(());
            }
            ("/retry", _) => return self.conversation.resume().await,
            ("/undo", _) => return self.undo().await,
            ("/compact", _) => return self.conversation.compact().await,
            ("/cost", _) => return self.show_cost().await,
            ("/model", name) => return self.model(name).await,
            ("/remember", _) => return self.remember().await,
            ("/forget", _) => {
                Memory::update(self.root(), |memory| *memory = Memory::default())?;
                notice(Style::Dim, "The next run will ask again.");
                return Ok(());
            }
            ("/mcp", _) => {
                self.list_servers();
                return Ok(());
            }
            ("/sign-in" | "/sign-out", server) => {
                let toolbox = self.conversation.toolbox.as_ref();
                let mcp = toolbox.ok_or_else(|| mistake("there are no MCP servers"))?.mcp();
                return match command {
                    "/sign-in" => sign_in::start(mcp, server).await,
                    _ => sign_in::end(mcp, server).await,
                };
            }
            ("/sessions", _) | ("/resume", "") => return self.list().await,
            ("/resume", id) => {
                let numbered =
                    id.parse().ok().and_then(|n: usize| self.listed.get(n.checked_sub(1)?));
                agent.resume_session(numbered.map_or(id, String::as_str)).await?
            }
            ("/fork", "") => session.fork().await?,
            ("/fork", turn) => {
                session
                    .fork_at(turn.parse().map_err(|_| mistake("/fork takes a turn's number"))?)
                    .await?
            }
            ("/new", _) => agent.create_session(QueryOptions::new()).await?,
            _ if is_command(line) => {
                return Err(mistake(&format!("there is no command {command}")));
            }
            _ => {
                self.conversation.set_aside().await?;
                return self.conversation.ask(line).await;
            }
        };
        let previous = std::mem::replace(&mut self.conversation.session, next);
        notice(
            Style::Dim,
            &format!("Now in session {}; left {}.", self.conversation.session.id(), previous.id()),
        );
        previous.close().await;
        self.recall().await
    }

    /// Shows where the session left off, and puts its prompts on the up arrow.
    async fn recall(&mut self) -> Result<()> {
        let history = self.conversation.session.history().await?;
        let prompts = prompts(&self.conversation.session).await?;
        if let Some(last) = prompts.last() {
            notice(Style::Dim, &format!("Turn {}: {}", prompts.len(), glance(last, 64)));
        }
        if let Some(reply) = history.last().filter(|message| message.role == Role::Assistant) {
            notice(Style::Dim, &format!("  │ {}", glance(reply.text().trim(), 72)));
        }
        let from_user = history.iter().filter(|m| m.is_prompt() || m.is_steered());
        let unknown: Vec<_> =
            from_user.map(|m| m.text()).filter(|line| !self.typed.contains(line)).collect();
        self.typed.extend(unknown);
        Ok(())
    }

    async fn undo(&self) -> Result<()> {
        let Conversation { toolbox, session, .. } = &*self.conversation;
        let undone = match toolbox.as_ref().and_then(Toolbox::checkpoints) {
            Some(checkpoints) => checkpoints.undo(Some(session.id())).await?,
            None => Undone::default(),
        };
        if !undone.restored.is_empty() {
            // An unfinished turn must not go on as if its changes were still there.
            self.conversation.set_aside().await?;
        }
        for path in &undone.restored {
            notice(Style::Plain, &format!("Restored {}", path.display()));
        }
        for (path, reason) in &undone.skipped {
            let what = if path == Path::new(".") { "some files".as_ref() } else { path.as_path() };
            notice(Style::Yellow, &format!("Left {} alone: {reason}", what.display()));
        }
        if undone == Undone::default() {
            notice(Style::Dim, "Nothing to undo.");
        }
        Ok(())
    }

    async fn show_cost(&self) -> Result<()> {
        let Conversation { session, setup, tally, .. } = &*self.conversation;
        let show = |what: &str, ledger: &[ModelCall]| {
            let cost = setup.prices.iter().map(|prices| format!(" cost {}", prices.cost(ledger)));
            let cost: String = cost.collect();
            notice(Style::Plain, &format!("{what}: {}{cost}", tokens(&usage_of(ledger))));
        };
        let turns = session.turns().await?;
        show(
            "This session's turns",
            &turns.iter().flat_map(|t| t.ledger.clone()).collect::<Vec<_>>(),
        );
        show("This run", &tally.borrow().ledger);
        match (&setup.budget, &setup.prices) {
            (Some(cap), _) => {
                notice(Style::Plain, &format!("Left of the cap: {:.6}", cap.remaining()))
            }
            (_, None) => notice(Style::Dim, "--price or --prices adds the cost."),
            _ => {}
        }
        Ok(())
    }

    async fn model(&mut self, name: &str) -> Result<()> {
        if !name.is_empty() {
            self.conversation.set_aside().await?;
            self.conversation.set_model(name).await?;
        }
        notice(Style::Plain, &format!("The model is {}.", self.conversation.model().await?));
        Ok(())
    }

    async fn remember(&self) -> Result<()> {
        let rules = self.conversation.approver.rules_for_always().await;
        Memory::update(self.root(), |memory| memory.allowed.extend(rules))?;
        let kept = Memory::of(self.root()).allowed;
        kept.iter()
            .for_each(|rule| notice(Style::Plain, &format!("Allowed in this project: {rule}")));
        if kept.is_empty() {
            notice(Style::Dim, "No question has been answered with \"always\".");
        }
        Ok(())
    }

    fn root(&self) -> &Path {
        self.conversation.setup.options.root.as_deref().unwrap_or(".".as_ref())
    }

    fn list_servers(&self) {
        let toolbox = self.conversation.toolbox.as_ref();
        let servers = toolbox.map(|toolbox| toolbox.mcp().status()).unwrap_or_default();
        for McpStatus { name, state, tools, .. } in &servers {
            let noun = if tools.len() == 1 { "tool" } else { "tools" };
            notice(Style::Plain, &format!("{name} ({} {noun}): {state}", tools.len()));
        }
        if servers.is_empty() {
            notice(Style::Dim, "There are no MCP servers. --mcp-config FILE starts some.");
        }
    }

    async fn list(&mut self) -> Result<()> {
        let Conversation { agent, session: current, .. } = &*self.conversation;
        self.listed.clear();
        for row in agent.list_sessions(None, LISTED_SESSIONS).await? {
            let read = async { prompts(&agent.resume_session(&row.session_id).await?).await };
            let subject = match read.await.as_deref() {
                Ok([]) => "(empty)".to_owned(),
                Ok([.., last]) => glance(last, 34),
                Err(error) => format!("(error: {error})"),
            };
            let age = match row.updated_at.elapsed().unwrap_or_default().as_secs() / 60 {
                minutes @ ..120 => format!("{minutes} min"),
                minutes @ ..2880 => format!("{} h", minutes / 60),
                minutes => format!("{} d", minutes / 1440),
            };
            let mark = if row.session_id == current.id() { '*' } else { ' ' };
            let number = self.listed.len() + 1;
            notice(
                Style::Plain,
                &format!("{mark}{number:2}  {:26} {age:>7}  {subject}", row.session_id),
            );
            self.listed.push(row.session_id);
        }
        notice(Style::Dim, "/resume N switches to one.");
        Ok(())
    }
}

async fn prompts(session: &Session) -> Result<Vec<String>> {
    let history = session.history().await?;
    Ok(history.iter().filter(|message| message.is_prompt()).map(|prompt| prompt.text()).collect())
}

fn mistake(what: &str) -> Error {
    Error::new(ErrorKind::InvalidRequest, format!("{what}; see /help"))
}
