//! Permission rules in Claude Code's syntax.

mod command;
mod evaluator;
mod path_pattern;
mod programs;
mod rule;
mod sandbox_settings;
mod settings;
mod shell;
mod wildcard;

use std::{
    fmt,
    path::Path,
    pin::Pin,
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, atomic::Ordering},
};

use agentkit_core::{
    ApprovalRequest, Decision, Error, ErrorKind, Result, Value, async_trait,
    hook::{Hook, ToolOffer, TurnContext},
};

use self::{
    evaluator::{Evaluator, Ruling},
    rule::{Rule, Rules},
};
use crate::{
    Workspace,
    workspace::{
        json_file,
        observer::{Observer, RULES_VERSION},
    },
};

type Asker =
    Arc<dyn Fn(ApprovalRequest) -> Pin<Box<dyn Future<Output = Decision> + Send>> + Send + Sync>;

/// A hook that denies, asks about or allows each call, by rules such as `Bash(git diff:*)`,
/// `Read(.env)` and `mcp__github`. Deny rules come first, then ask, then allow.
///
/// ```
/// # fn main() -> agentkit_core::Result<()> {
/// # use agentkit_tools::{Permissions, Workspace};
/// let workspace = Workspace::open(".")?;
/// let permissions = Permissions::load(&workspace)?;
/// permissions.allow("Bash(cargo test:*)")?;
/// let builder = agentkit_core::Agent::builder().tools(workspace.tools()).hook(permissions);
/// # Ok(()) }
/// ```
///
/// A call that no rule covers runs if its tool is read-only, and is otherwise asked about. Clones
/// share the rules, and a rule that is added applies from the next call.
///
/// **Rules are no sandbox.** They judge a command by its text, and a program that is allowed can do
/// whatever Bash's sandbox lets it.
#[derive(Clone)]
pub struct Permissions {
    shared: Arc<Shared>,
    on_ask: Option<Asker>,
    allow_unmatched: bool,
}

struct Shared {
    workspace: Workspace,
    rules: RwLock<Rules>,
}

impl Permissions {
    /// No rules yet. Grep and Glob pass over the files that its rules protect, in the turns that
    /// have this hook and wherever they were made from `workspace` or a clone of it.
    pub fn new(workspace: &Workspace) -> Self {
        let shared = Arc::new(Shared { workspace: workspace.clone(), rules: RwLock::default() });
        workspace.observers.add(&shared);
        Self { shared, on_ask: None, allow_unmatched: false }
    }

    /// As [`new`](Self::new), with the deny and ask rules of the workspace's
    /// `.claude/settings.json` and `.claude/settings.local.json`, where those exist. Their allow
    /// rules wait for [`trust_project`](Self::trust_project), since a cloned repository must not
    /// be able to run code.
    ///
    /// # Errors
    /// [`ErrorKind::Config`], with the file and the cause, if a file or one of its deny or ask
    /// rules is malformed. A malformed allow rule is among the [`warnings`](Self::warnings).
    pub fn load(workspace: &Workspace) -> Result<Self> {
        let permissions = Self::new(workspace);
        for file in json_file::project_settings(workspace.root()) {
            let mut rules = settings::read(&file, workspace)?;
            rules.untrusted = std::mem::take(&mut rules.allow);
            rules.untrusted_grants = std::mem::take(&mut rules.grants);
            permissions.shared.rules_mut().append(rules);
        }
        Ok(permissions)
    }

    /// What the settings files have that is not applied, such as hooks or a malformed allow rule.
    /// Show these to the user. They are also logged with `tracing`.
    pub fn warnings(&self) -> Vec<String> {
        self.shared.rules().warnings.clone()
    }

    /// The project's allow rules that do not apply yet, and the folders and hosts that its `sandbox`
    /// settings would open, for asking the user about them.
    pub fn untrusted_rules(&self) -> Vec<String> {
        let rules = self.shared.rules();
        let grants = &rules.untrusted_grants;
        (rules.untrusted.iter().map(|rule| rule.text.clone()))
            .chain(grants.readable.iter().map(|at| format!("commands to read {}", at.display())))
            .chain(grants.writable.iter().map(|at| format!("commands to change {}", at.display())))
            .chain(grants.hosts.iter().map(|host| format!("commands to reach {host}")))
            .collect()
    }

    /// Applies all that [`untrusted_rules`](Self::untrusted_rules) lists. A session whose sandbox
    /// has started gets no further folders or hosts.
    pub fn trust_project(&self) {
        let rules = &mut *self.shared.rules_mut();
        rules.allow.append(&mut rules.untrusted);
        rules.grants.append(std::mem::take(&mut rules.untrusted_grants));
    }

    /// Adds all the rules of a settings file that the user trusts, such as their own.
    ///
    /// # Errors
    /// As [`load`](Self::load), and also if the file does not exist. No rule is added then.
    pub fn add_file(&self, path: impl AsRef<Path>) -> Result<()> {
        let rules = settings::read(path.as_ref(), &self.shared.workspace)?;
        self.shared.rules_mut().append(rules);
        Ok(())
    }

    /// As [`add_file`](Self::add_file), without what the file allows.
    #[cfg(all(unix, feature = "mcp", feature = "skills"))]
    pub(crate) fn add_restrictions(&self, path: &Path) -> Result<()> {
        let rules = settings::read(path, &self.shared.workspace)?;
        let (allow, grants) = Default::default();
        self.shared.rules_mut().append(Rules { allow, grants, ..rules });
        Ok(())
    }

    /// Whether a settings file turns the sandbox on.
    #[cfg(all(unix, feature = "mcp", feature = "skills"))]
    pub(crate) fn wants_sandbox(&self) -> bool {
        self.shared.rules().wants_sandbox
    }

    /// Adds a rule for calls that run without a question.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if the rule is malformed.
    pub fn allow(&self, rule: &str) -> Result<()> {
        self.add(Rule::allowing(rule, &self.shared.workspace), |rules| &mut rules.allow)
    }

    /// Adds a rule for calls that are always asked about.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if the rule is malformed.
    pub fn ask(&self, rule: &str) -> Result<()> {
        self.add(Rule::restricting(rule, &self.shared.workspace), |rules| &mut rules.ask)
    }

    /// Adds a rule for calls that never run. A tool that is denied as a whole is not offered.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if the rule is malformed.
    pub fn deny(&self, rule: &str) -> Result<()> {
        self.add(Rule::restricting(rule, &self.shared.workspace), |rules| &mut rules.deny)
    }

    fn add(
        &self,
        rule: Result<Rule, String>,
        list: fn(&mut Rules) -> &mut Vec<Rule>,
    ) -> Result<()> {
        let rule = rule.map_err(|cause| Error::new(ErrorKind::Config, cause))?;
        list(&mut self.shared.rules_mut()).push(rule);
        Ok(())
    }

    /// The rule to [`allow`](Self::allow) when the user answers "always": for exactly this command,
    /// for changes to this file, or for this tool. `None` if it would not help, because a deny or
    /// ask rule comes first.
    pub fn rule_for(&self, tool: &str, input: &Value) -> Option<String> {
        let workspace = &self.shared.workspace;
        let text = rule::narrowest(workspace, tool, input)?;
        let mut rules = self.shared.rules().clone();
        rules.allow.push(Rule::allowing(&text, workspace).ok()?);
        (Evaluator { workspace, rules: &rules }.call(tool, input) == Ruling::Allow).then_some(text)
    }

    /// The parts of a Bash command that no rule allows, for telling why it needs approval.
    pub fn unallowed_parts(&self, command: &str) -> Vec<String> {
        Evaluator { workspace: &self.shared.workspace, rules: &self.shared.rules() }
            .unallowed(command)
    }

    /// Lets `decide` answer the questions. Without it, a question suspends the turn, which needs a
    /// session.
    #[must_use]
    pub fn on_ask<F>(self, decide: impl Fn(ApprovalRequest) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Decision> + Send + 'static,
    {
        Self { on_ask: Some(Arc::new(move |call| Box::pin(decide(call)))), ..self }
    }

    /// Runs the calls that no rule covers, without a question. Deny and ask rules still hold, and a
    /// command that cannot be checked against them is still asked about.
    #[must_use]
    pub fn allow_unmatched(self, on: bool) -> Self {
        Self { allow_unmatched: on, ..self }
    }

    async fn ruling(&self, tool: &str, input: &Value) -> Result<Ruling> {
        let (shared, tool, input) = (Arc::clone(&self.shared), tool.to_owned(), input.clone());
        let judge = move |workspace: &Workspace, _: &_| {
            Ok(Evaluator { workspace, rules: &shared.rules() }.call(&tool, &input))
        };
        self.shared.workspace.run(judge).await.map_err(crate::util::hook_error)
    }
}

fn refusal(rule: &str) -> Decision {
    Decision::Deny(format!("the rule `{rule}` forbids this. Do not try to get around it."))
}

#[async_trait]
impl Hook for Permissions {
    async fn tools(&self, offer: &mut ToolOffer, _: &TurnContext) -> Result<()> {
        let rules = self.shared.rules();
        let is_hidden = |tool: &str| rules.deny.iter().any(|rule| rule.restricts_whole(tool));
        if offer.definitions().any(|tool| is_hidden(&tool.name)) {
            offer.retain(|tool| !is_hidden(&tool.name));
        }
        Ok(())
    }

    async fn before_tool(&self, call: &ApprovalRequest) -> Result<Decision> {
        let tool = &call.tool_use.name;
        match self.ruling(tool, &call.input).await? {
            Ruling::Deny(rule) => return Ok(refusal(&rule)),
            _ if call.needs_approval => {}
            Ruling::Allow => return Ok(Decision::Allow),
            Ruling::Unmatched if call.read_only || self.allow_unmatched => {
                return Ok(Decision::Allow);
            }
            Ruling::Unmatched | Ruling::Ask => {}
        }
        let Some(decide) = &self.on_ask else { return Ok(Decision::Suspend) };
        let decision = decide(call.clone()).await;
        // The answer may have changed the input, and a link may have changed while it was awaited.
        let input = match &decision {
            Decision::Allow => &call.input,
            Decision::AllowWith(input) => input,
            _ => return Ok(decision),
        };
        match self.ruling(tool, input).await? {
            Ruling::Deny(rule) => Ok(refusal(&rule)),
            _ => Ok(decision),
        }
    }

    fn hides_file(&self, tool: &str, start: &Path, file: &Path) -> bool {
        self.shared.hides(tool, start, file)
    }
}

impl Shared {
    fn rules(&self) -> RwLockReadGuard<'_, Rules> {
        self.rules.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn rules_mut(&self) -> RwLockWriteGuard<'_, Rules> {
        let rules = self.rules.write().unwrap_or_else(PoisonError::into_inner);
        RULES_VERSION.fetch_add(1, Ordering::SeqCst);
        rules
    }
}

impl Observer for Shared {
    fn hides(&self, tool: &str, start: &Path, file: &Path) -> bool {
        Evaluator { workspace: &self.workspace, rules: &self.rules() }.hides(tool, start, file)
    }

    #[cfg(unix)]
    fn access(&self) -> crate::workspace::access::Access {
        let rules = self.rules();
        let mut access = rules.sandbox.clone();
        access.append(rules.grants.clone());
        // The sandbox searches only the named folders, and commands also see the system's.
        let restrictions = rules.deny.iter().chain(&rules.ask);
        for rule in restrictions.filter(|rule| rule.restricts_tool("Read")) {
            if let rule::Scope::Paths(pattern) = &rule.scope {
                access.hidden.extend(pattern.only_place_outside(self.workspace.root()));
            }
        }
        access
    }
}

impl fmt::Debug for Permissions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules = self.shared.rules();
        let texts = |rules: &[Rule]| rules.iter().map(|rule| rule.text.clone()).collect::<Vec<_>>();
        f.debug_struct("Permissions")
            .field("deny", &texts(&rules.deny))
            .field("ask", &texts(&rules.ask))
            .field("allow", &texts(&rules.allow))
            .finish_non_exhaustive()
    }
}
