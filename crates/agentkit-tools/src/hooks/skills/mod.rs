//! Skills: folders of instructions that the model loads when it needs them.

mod front_matter;
mod reminder;

use std::{
    collections::{BTreeMap, HashSet},
    fmt::Display,
    path::{Path, PathBuf},
    sync::Arc,
};

use agentkit_core::{
    CallKind, Preview, Tool, ToolContext, ToolDefinition, ToolOutput, Value, async_trait,
    hook::{Hook, ModelStep, ToolOffer, TurnContext},
    json,
};

use self::reminder::Reminder;
use crate::{
    Read, Workspace,
    input::{self, Input, Parameter, correct, optional, required},
    util::{
        Result, sorted_entries,
        text::{head, one_line, title},
    },
    workspace::text_file,
};

const FOLDERS: [&str; 2] = [".agents/skills", ".claude/skills"];
const MAX_FILE_BYTES: u64 = 256 << 10;
/// How many levels of folders may group the skills.
const MAX_DEPTH: usize = 4;
/// The most folders that are looked into.
const MAX_FOLDERS: usize = 10_000;
const MAX_DESCRIPTION_CHARS: usize = 1024;
const MAX_SKILLS: usize = 1000;

const NAME: &str = "Skill";
const PARAMETERS: &[Parameter] = &[
    required("name", "The skill's name"),
    optional("file", "string", "Optional. Another file of the skill, if its text says so"),
    optional("offset", "integer", "Optional. First line of that file to show"),
];

/// A hook that offers a `Skill {name}` tool, whose description lists each skill's name and
/// purpose, and which gives the model a skill's full text. With no skill, it offers nothing.
///
/// A skill is a folder with a `SKILL.md`, and has the folder's name. A broken one is skipped, and
/// named in [`warnings`](Self::warnings).
#[derive(Clone, Debug)]
pub struct Skills(Arc<Catalog>);

#[derive(Debug)]
struct Catalog {
    workspace: Workspace,
    skills: BTreeMap<String, Skill>,
    warnings: Vec<String>,
    reminder: Reminder,
}

#[derive(Debug)]
struct Skill {
    description: String,
    /// Its `SKILL.md`, in a folder whose path has no links.
    file: PathBuf,
    is_hidden: bool,
    /// The `name` in its front matter, if that is not its folder's.
    alias: Option<String>,
}

impl Skills {
    /// Finds the skills in `.agents/skills` and `.claude/skills`, first in the workspace and then
    /// in the home folder. Of two with one name, the first is used.
    pub fn load(workspace: &Workspace) -> Self {
        Self::load_with_home(workspace, std::env::home_dir())
    }

    pub(crate) fn load_with_home(workspace: &Workspace, home: Option<PathBuf>) -> Self {
        let bases = [Some(workspace.root().to_owned()), home];
        let folders = bases.iter().flatten().flat_map(|base| FOLDERS.map(|name| base.join(name)));
        Self::load_from(workspace, folders.filter(|folder| folder.symlink_metadata().is_ok()))
    }

    /// Finds the skills in these folders alone. A relative path starts at the workspace's root.
    pub fn load_from(
        workspace: &Workspace,
        folders: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Self {
        let mut catalog = Catalog {
            workspace: workspace.clone(),
            skills: BTreeMap::new(),
            warnings: Vec::new(),
            reminder: Reminder::default(),
        };
        // One folder of skills is often a link to another.
        let mut seen = HashSet::new();
        for folder in folders.into_iter().map(|folder| workspace.root().join(folder)) {
            if seen.insert(folder.canonicalize().unwrap_or_else(|_| folder.clone())) {
                catalog.search(&folder, 0, &mut seen);
            }
        }
        Self(Arc::new(catalog))
    }

    /// What is wrong with the skills, each with its file. They are also logged with `tracing`.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }
}

fn is_dotfile(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

impl Catalog {
    fn warn(&mut self, path: &Path, what: impl Display) {
        let warning = format!("`{}` {what}", path.display());
        tracing::warn!("{warning}");
        self.warnings.push(warning);
    }

    /// Adds the skills in `group`, and in the folders below it that are no skills themselves.
    /// Returns whether it has any, broken ones included.
    fn search(&mut self, group: &Path, depth: usize, seen: &mut HashSet<PathBuf>) -> bool {
        let entries = sorted_entries(group).unwrap_or_else(|cause| {
            self.warn(group, format_args!("cannot be listed: {cause}"));
            Vec::new()
        });
        let mut has_skills = false;
        for folder in entries.iter().filter(|path| !is_dotfile(path) && !path.is_file()) {
            let real = folder.canonicalize().unwrap_or_else(|_| folder.clone());
            if seen.len() >= MAX_FOLDERS {
                self.warn(folder, format_args!("is skipped: there are over {MAX_FOLDERS} folders"));
                break;
            }
            if !seen.insert(real.clone()) {
                has_skills = true;
                continue;
            }
            let file = sorted_entries(&real).unwrap_or_default().into_iter().find(|path| {
                path.file_name().is_some_and(|name| name.eq_ignore_ascii_case("SKILL.md"))
            });
            let added = match file {
                Some(file) => self.add(folder, file),
                None if depth < MAX_DEPTH && self.search(folder, depth + 1, seen) => Ok(()),
                None if depth == 0 => Err("there is no such file".into()),
                None => continue,
            };
            has_skills = true;
            if let Err(cause) = added {
                self.warn(&folder.join("SKILL.md"), format_args!("is skipped: {cause}"));
            }
        }
        has_skills
    }

    fn add(&mut self, folder: &Path, file: PathBuf) -> Result<()> {
        let text = text_file::read_path(&file, MAX_FILE_BYTES)?;
        let (fields, _) = front_matter::split(&text)?;
        let description = fields.text("description")?.ok_or("it has no `description`")?;
        // Rules name a skill by its folder, so its own text must not be able to rename it.
        let name = one_line(&folder.file_name().unwrap_or_default().to_string_lossy());
        let alias = fields.text("name")?.filter(|alias| *alias != name);
        let is_hidden = (fields.text("disable-model-invocation")?)
            .is_some_and(|value| !["false", "no", "off", "0"].contains(&&*value.to_lowercase()));
        if self.skills.len() == MAX_SKILLS {
            return Err(format!("there are more than {MAX_SKILLS} skills").into());
        }
        if let Some(earlier) = self.skills.get(&name) {
            return Err(format!("`{}` has the same name", earlier.file.display()).into());
        }
        if alias.is_some() {
            self.warn(
                &file,
                format_args!("has another `name`, but goes by its folder's, `{name}`"),
            );
        }
        let description = one_line(&description);
        if description.chars().count() > MAX_DESCRIPTION_CHARS {
            let limit = MAX_DESCRIPTION_CHARS;
            self.warn(&file, format_args!("has its description cut to {limit} characters"));
        }
        let description = description.chars().take(MAX_DESCRIPTION_CHARS).collect();
        self.skills.insert(name, Skill { description, file, is_hidden, alias });
        Ok(())
    }

    fn listed(&self) -> impl Iterator<Item = (&String, &Skill)> {
        self.skills.iter().filter(|(_, skill)| !skill.is_hidden)
    }

    /// The real name of the skill that a model means by `given`.
    fn find(&self, given: &str) -> Option<(&String, &Skill)> {
        let by_alias = || self.listed().find(|(_, skill)| skill.alias.as_deref() == Some(given));
        self.listed().find(|(name, _)| *name == given).or_else(by_alias)
    }

    /// A line for each skill, within a quarter of a result's limit, since every request has it.
    fn listing(&self) -> String {
        let limit = self.workspace.budget() / 4;
        let line = |name: &str, description: &str| match description {
            "" => format!("\n- {name}"),
            _ => format!("\n- {name}: {description}"),
        };
        let whole: String = self.listed().map(|(name, s)| line(name, &s.description)).collect();
        if whole.len() <= limit {
            return whole;
        }
        let names: usize = self.listed().map(|(name, _)| line(name, "?").len()).sum();
        let share = limit.saturating_sub(names) / self.listed().count();
        let cut: String =
            self.listed().map(|(name, s)| line(name, head(&s.description, share))).collect();
        let lines = whole_lines(&cut, limit);
        format!("{lines}\nThis list is shortened. To search all of it, give words as the name.")
    }

    /// The error for an unknown name, with the skills that have most of its words.
    fn no_such_skill(&self, wanted: &str) -> String {
        let wanted = head(wanted, 200);
        let words = wanted.to_lowercase();
        let mut lines: Vec<_> =
            self.listed().map(|(name, s)| format!("\n- {name}: {}", s.description)).collect();
        lines.sort_by_cached_key(|line| {
            let line = line.to_lowercase();
            words.split([' ', '-', '_']).filter(|word| !line.contains(word)).count()
        });
        let lines = lines.concat();
        let limit = (self.workspace.budget() / 4).max(MAX_DESCRIPTION_CHARS + 300);
        let nearest = whole_lines(&lines, limit);
        format!("There is no skill `{wanted}`. The nearest are:{nearest}")
    }
}

/// The lines of `text` that end within `limit` bytes, or else the start of the first.
fn whole_lines(text: &str, limit: usize) -> &str {
    let start = head(text, limit);
    let lines = start.rsplit_once('\n').map(|(lines, _)| lines);
    lines.filter(|lines| !lines.is_empty() && start.len() < text.len()).unwrap_or(start)
}

#[async_trait]
impl Hook for Skills {
    async fn before_model(
        &self,
        step: &mut ModelStep,
        turn: &TurnContext,
    ) -> agentkit_core::Result<()> {
        let real_name = |given: &str| self.0.find(given).map(|(name, _)| name.clone());
        if let Some(text) = self.0.reminder.due(turn, real_name) {
            step.add_message(text);
        }
        Ok(())
    }

    async fn tools(&self, offer: &mut ToolOffer, _: &TurnContext) -> agentkit_core::Result<()> {
        if self.0.listed().next().is_some() {
            offer.add(Arc::clone(&self.0));
        }
        Ok(())
    }
}

#[async_trait]
impl Tool for Catalog {
    fn definition(&self) -> ToolDefinition {
        let purpose = "Load a skill's instructions. Do that first when a task fits one of these:";
        input::definition(NAME, format!("{purpose}{}", self.listing()), PARAMETERS)
            .read_only()
            .keep_results()
    }

    fn correct_input(&self, input: &mut Value) {
        correct::parameter_names(input, PARAMETERS);
        if let Some((name, _)) = input["name"].as_str().and_then(|given| self.find(given)) {
            input["name"] = name.as_str().into();
        }
    }

    async fn describe_call(&self, input: &Value, _: &ToolContext) -> Option<Preview> {
        Some(Preview::new(CallKind::Read, title(&format!("{NAME} {}", input["name"].as_str()?))))
    }

    async fn call(&self, input: Value, _: ToolContext) -> Result<ToolOutput> {
        let input = Input::new(input, PARAMETERS)?;
        let wanted = input.non_empty_text("name")?;
        let Some((_, skill)) = self.listed().find(|(name, _)| *name == wanted) else {
            return Err(self.no_such_skill(wanted).into());
        };
        let folder = skill.file.parent().unwrap_or(&skill.file);
        // Files in the workspace are left to Read, so that the rules for Read apply to them.
        let inside = folder.strip_prefix(self.workspace.root()).ok();
        match (input.optional_text("file")?, inside) {
            (Some(file), Some(inside)) if file != "SKILL.md" => {
                Err(format!("Use Read for {}.", inside.join(file).display()).into())
            }
            (Some(file), None) if file != "SKILL.md" => {
                let limit = self.workspace.max_output();
                let read = Read::new(&Workspace::open(folder)?.max_output_bytes(limit));
                let input = json!({"path": file, "offset": input.number("offset")?});
                read.call(input, ToolContext::default()).await
            }
            _ => {
                let file = skill.file.clone();
                let read = move |_: &_, _: &_| Ok(text_file::read_path(&file, MAX_FILE_BYTES)?);
                let (_, body) = front_matter::split(&self.workspace.run(read).await?)?;
                let body = body.replace("${CLAUDE_SKILL_DIR}", &folder.to_string_lossy());
                let how = if inside.is_some() { "Read" } else { "this tool's `file`" };
                let folder = inside.unwrap_or(folder).display();
                Ok(format!("{body}\n\n[The skill's files are in {folder}. Use {how} for them.]")
                    .into())
            }
        }
    }
}
