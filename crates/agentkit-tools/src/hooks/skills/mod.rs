//! Skills: folders of instructions that the model loads when it needs them.

mod front_matter;

use std::{
    collections::{BTreeMap, HashSet},
    fmt::Display,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use agentkit_core::{
    Tool, ToolContext, ToolDefinition, ToolOutput, Value, async_trait,
    hook::{Hook, ToolOffer, TurnContext},
    json,
};

use crate::{
    Read, Workspace,
    input::{self, Input, Parameter, correct, optional, required},
    util::{
        Result,
        text::{head, one_line},
    },
    workspace::text_file,
};

const FOLDERS: [&str; 2] = [".agents/skills", ".claude/skills"];
const MAX_FILE_BYTES: u64 = 256 << 10;
const MAX_NAME_BYTES: usize = 256;
const MAX_DESCRIPTION_CHARS: usize = 1024;
const MAX_SKILLS: usize = 1000;

const PARAMETERS: &[Parameter] = &[
    required("name", "The skill's name"),
    optional("file", "string", "Optional. Another file of the skill, if its text says so"),
    optional("offset", "integer", "Optional. First line of that file to show"),
];

/// A hook that offers a `Skill {name}` tool, whose description lists each skill's name and
/// purpose, and which gives the model a skill's full text. With no skill, it offers nothing.
///
/// A skill is a folder with a `SKILL.md`. A broken one is skipped, and named in
/// [`warnings`](Self::warnings).
#[derive(Clone, Debug)]
pub struct Skills(Arc<Catalog>);

#[derive(Debug)]
struct Catalog {
    workspace: Workspace,
    skills: BTreeMap<String, Skill>,
    warnings: Vec<String>,
}

#[derive(Debug)]
struct Skill {
    description: String,
    /// Its `SKILL.md`, in a folder whose path has no links.
    file: PathBuf,
    is_hidden: bool,
}

impl Skills {
    /// Finds the skills in `.agents/skills` and `.claude/skills`, first in the workspace and then
    /// in the home folder. Of two with one name, the first is used.
    pub fn load(workspace: &Workspace) -> Self {
        let bases = [Some(workspace.root().to_owned()), std::env::home_dir()];
        let folders = bases.iter().flatten().flat_map(|base| FOLDERS.map(|name| base.join(name)));
        Self::load_from(workspace, folders.filter(|folder| folder.symlink_metadata().is_ok()))
    }

    /// Finds the skills in these folders alone. A relative path starts at the workspace's root.
    pub fn load_from(
        workspace: &Workspace,
        folders: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Self {
        let mut catalog =
            Catalog { workspace: workspace.clone(), skills: BTreeMap::new(), warnings: Vec::new() };
        // One folder of skills is often a link to another.
        let mut seen = HashSet::new();
        for folder in folders.into_iter().map(|folder| workspace.root().join(folder)) {
            let entries = sorted_entries(&folder).unwrap_or_else(|cause| {
                catalog.warn(&folder, format_args!("cannot be listed: {cause}"));
                Vec::new()
            });
            for path in entries.into_iter().filter(|path| !is_dotfile(path) && !path.is_file()) {
                let is_new = seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone()));
                if is_new && let Err(cause) = catalog.add(&path) {
                    catalog.warn(&path.join("SKILL.md"), format_args!("is skipped: {cause}"));
                }
            }
        }
        Self(Arc::new(catalog))
    }

    /// What is wrong with the skills, each with its file. They are also logged with `tracing`.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }
}

fn sorted_entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = folder.read_dir()?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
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

    fn add(&mut self, folder: &Path) -> Result<()> {
        let file = (sorted_entries(&folder.canonicalize()?)?.into_iter())
            .find(|path| path.file_name().is_some_and(|name| name.eq_ignore_ascii_case("SKILL.md")))
            .ok_or("there is no such file")?;
        let text = text_file::read_path(&file, MAX_FILE_BYTES)?;
        let (fields, _) = front_matter::split(&text)?;
        let description = fields.text("description")?.ok_or("it has no `description`")?;
        let folder_name = folder.file_name().unwrap_or_default().to_string_lossy();
        let name = fields.text("name")?.unwrap_or_else(|| folder_name.to_string());
        let name = head(&one_line(&name), MAX_NAME_BYTES).to_owned();
        let is_hidden = (fields.text("disable-model-invocation")?)
            .is_some_and(|value| ["true", "yes", "on"].contains(&&*value.to_ascii_lowercase()));
        if self.skills.len() == MAX_SKILLS {
            return Err(format!("there are more than {MAX_SKILLS} skills").into());
        }
        if let Some(earlier) = self.skills.get(&name) {
            return Err(format!("`{}` has the same name", earlier.file.display()).into());
        }
        if name != folder_name || !is_well_formed(&name) {
            let cure = "a name should be its folder's, in lower-case letters, digits and hyphens";
            self.warn(&file, format_args!("is used under the name `{name}`, but {cure}"));
        }
        let description = one_line(&description);
        if description.chars().count() > MAX_DESCRIPTION_CHARS {
            let limit = MAX_DESCRIPTION_CHARS;
            self.warn(&file, format_args!("has its description cut to {limit} characters"));
        }
        let description = description.chars().take(MAX_DESCRIPTION_CHARS).collect();
        self.skills.insert(name, Skill { description, file, is_hidden });
        Ok(())
    }

    fn listed(&self) -> impl Iterator<Item = (&String, &Skill)> {
        self.skills.iter().filter(|(_, skill)| !skill.is_hidden)
    }
}

fn is_well_formed(name: &str) -> bool {
    let is_word = |word: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() && !c.is_uppercase())
    };
    name.chars().count() <= 64 && name.split('-').all(is_word)
}

#[async_trait]
impl Hook for Skills {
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
        let mut description =
            "Load a skill's instructions. Do that first when a task fits one of these:".to_owned();
        for (name, skill) in self.listed() {
            description += &format!("\n- {name}: {}", skill.description);
        }
        input::definition("Skill", description, PARAMETERS).read_only()
    }

    fn correct_input(&self, input: &mut Value) {
        correct::parameter_names(input, PARAMETERS);
    }

    async fn call(&self, input: Value, _: ToolContext) -> Result<ToolOutput> {
        let input = Input::new(input, PARAMETERS)?;
        let wanted = input.filled_text("name")?;
        let Some((_, skill)) = self.listed().find(|(name, _)| *name == wanted) else {
            let names: Vec<_> = self.listed().map(|(name, _)| name.as_str()).collect();
            let (wanted, names) = (head(wanted, 64), names.join(", "));
            let names = head(&names, self.workspace.budget());
            return Err(format!("There is no skill `{wanted}`. The skills are: {names}.").into());
        };
        let folder = skill.file.parent().unwrap_or(&skill.file);
        // Files in the workspace are left to Read, so that the rules for Read apply to them.
        let inside = folder.strip_prefix(self.workspace.root()).ok();
        match (input.optional_text("file")?, inside) {
            (Some(file), Some(inside)) if file != "SKILL.md" => {
                Err(format!("Use Read for {}.", inside.join(file).display()).into())
            }
            (Some(file), None) if file != "SKILL.md" => {
                let read = Read::new(&Workspace::open(folder)?);
                let input = json!({"path": file, "offset": input.number("offset")?});
                read.call(input, ToolContext::default()).await
            }
            _ => {
                let file = skill.file.clone();
                let read = move |_: &_, _: &_| Ok(text_file::read_path(&file, MAX_FILE_BYTES)?);
                let (_, body) = front_matter::split(&self.workspace.run(read).await?)?;
                let how = if inside.is_some() { "Read" } else { "this tool's `file`" };
                let folder = inside.unwrap_or(folder).display();
                Ok(format!("{body}\n\n[The skill's files are in {folder}. Use {how} for them.]")
                    .into())
            }
        }
    }
}
