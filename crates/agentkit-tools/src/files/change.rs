//! What Write, Edit and ApplyPatch share: loading a file, and replacing it in one step.

use std::{
    fs::{File, Metadata, Permissions},
    io::{self, Read, Write},
    path::Path,
};

use agentkit_core::{Change, Preview, ToolContext, ToolOutput, Value};
use cap_std::fs::OpenOptions;
use encoding_rs::Encoding;

use crate::{
    Workspace,
    input::{Input, Parameter},
    util::Result,
    workspace::{CancelFlag, RelativePath, encoding::Format, lock::FileLock, protected},
};

/// The largest file that is held in memory to be changed.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// A file as it is now.
pub(crate) struct Original {
    pub(crate) bytes: Vec<u8>,
    /// `None` if it is binary.
    pub(crate) format: Option<Format>,
    /// Its content as UTF-8, but for the malformed bytes of a file that is taken for UTF-8.
    pub(crate) text: Vec<u8>,
    metadata: Metadata,
}

impl Original {
    pub(crate) fn load(
        workspace: &Workspace,
        place: &RelativePath,
        named: &'static Encoding,
    ) -> Result<Self> {
        let failed = |cause| workspace.explain(place, &cause);
        let file = workspace.open_file(place)?;
        let metadata = file.metadata().map_err(failed)?;
        // A rename would succeed, but the file's owner has said no.
        if metadata.permissions().readonly() {
            return Err(format!("{place} is read-only. Ask the user to make it writable.").into());
        }
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(failed)?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(format!("{place} is over 64 MiB. Change it with a shell command.").into());
        }
        let format = Format::of(&bytes, named);
        let text = format.map_or_else(|| bytes.clone(), |format| format.decode(&bytes).into());
        Ok(Self { bytes, format, text, metadata })
    }

    pub(crate) fn permissions(&self) -> Permissions {
        self.metadata.permissions()
    }

    pub(crate) fn is_secret(&self, place: &RelativePath) -> bool {
        protected::is_dot_env(&place.0) || protected::is_private_key(&place.0, &self.bytes)
    }

    /// Whether it is in an encoding that neither a mark nor the call names.
    pub(crate) fn has_unknown_encoding(&self) -> bool {
        self.format.is_some_and(Format::is_default) && str::from_utf8(&self.text).is_err()
    }
}

/// A change that is worked out and not yet made.
pub(crate) struct Plan {
    pub(crate) place: RelativePath,
    pub(crate) original: Option<Original>,
    /// The new content as UTF-8, and as it is saved.
    pub(crate) text: Vec<u8>,
    pub(crate) bytes: Vec<u8>,
    /// Whether the file is removed, and so has no new content.
    pub(crate) removes: bool,
    /// What the model is told once it is made.
    pub(crate) report: String,
}

impl Plan {
    pub(crate) fn into_change(self) -> Change {
        let string = |text: Vec<u8>| String::from_utf8_lossy(&text).into_owned();
        let before = self.original.map(|original| string(original.text));
        let mut change = Change::new(self.place.0, before, string(self.text));
        change.removes = self.removes;
        change
    }

    /// How many of the folders above the file do not exist yet.
    pub(crate) fn missing_folders(&self, workspace: &Workspace) -> usize {
        let is_missing = |folder: &&Path| !workspace.root().join(folder).exists();
        self.place.0.ancestors().skip(1).take_while(is_missing).count()
    }
}

/// Refuses to change a protected file, which counts both by its `given` path and by its real one.
pub(crate) fn check_protection(
    workspace: &Workspace,
    tool: &str,
    given: &str,
    place: &RelativePath,
    original: Option<&Original>,
    call: &ToolContext,
) -> Result<()> {
    let given = Path::new(given).strip_prefix(workspace.root()).unwrap_or(given.as_ref());
    let is_protected = protected::grants_power(given)
        || protected::grants_power(&place.0)
        || original.is_some_and(|old| old.is_secret(place) || protected::is_dot_env(given));
    if is_protected && !workspace.unlocks(tool, &place.0, call) {
        return Err(format!(
            "{place} is protected, since it holds secrets or can run code. Ask the user to change \
             it."
        )
        .into());
    }
    Ok(())
}

/// A tool that changes one file.
pub(crate) struct Planner {
    pub(crate) name: &'static str,
    /// Whether it would erase a change that the model has not seen.
    pub(crate) replaces_all: bool,
    pub(crate) parameters: &'static [Parameter],
    pub(crate) plan: fn(&Workspace, RelativePath, &Input) -> Result<Plan>,
}

impl Planner {
    pub(crate) async fn preview(self, workspace: &Workspace, input: Value) -> Result<Change> {
        let input = Input::new(input, self.parameters)?;
        let work = move |workspace: &Workspace, _: &CancelFlag| {
            let place = workspace.resolve(input.non_empty_text("path")?)?;
            Ok((self.plan)(workspace, place, &input)?.into_change())
        };
        workspace.run(work).await
    }

    pub(crate) async fn describe(
        self,
        workspace: &Workspace,
        input: &Value,
        call: &ToolContext,
    ) -> Option<Preview> {
        let (path, input) = (input["path"].as_str()?.to_owned(), input.clone());
        let paths = vec![(self.name, path.clone())];
        super::preview::of_change(workspace, self.name, paths, call, move |workspace| {
            let input = Input::new(input, self.parameters)?;
            Ok(vec![(self.plan)(workspace, workspace.resolve(path)?, &input)?])
        })
        .await
    }

    pub(crate) async fn apply(
        self,
        workspace: &Workspace,
        input: Value,
        context: ToolContext,
    ) -> Result<ToolOutput> {
        let input = Input::new(input, self.parameters)?;
        let work = move |workspace: &Workspace, stop: &CancelFlag| {
            let path = input.non_empty_text("path")?;
            let place = workspace.resolve_for(self.name, path, &context)?;
            let _lock = FileLock::wait_for(&workspace.root().join(&place.0));
            let has_unseen_change = workspace.has_unseen_change(&place, &context);
            if has_unseen_change && self.replaces_all {
                return Err(format!("{place} has changed since you saw it. Read it again.").into());
            }
            let plan = (self.plan)(workspace, place, &input)?;
            let original = plan.original.as_ref();
            check_protection(workspace, self.name, path, &plan.place, original, &context)?;
            let new_folders = plan.missing_folders(workspace);
            save(workspace, &plan, stop)
                .map_err(|cause| format!("{} was not written: {cause}.", plan.place))?;
            if !has_unseen_change {
                workspace.mark_seen(&plan.place, &context);
            }
            for observer in workspace.observers.current() {
                observer.saved(&plan, new_folders, &context);
            }
            Ok(plan.report.into())
        };
        workspace.run(work).await
    }
}

/// Writes a temporary file beside the target and renames it, so that no reader and no crash sees
/// half a file. The rename replaces a link that has appeared meanwhile, and does not follow it.
pub(crate) fn save(workspace: &Workspace, plan: &Plan, stop: &CancelFlag) -> io::Result<()> {
    stop.check()?;
    let name = plan.place.0.file_name().ok_or(io::ErrorKind::IsADirectory)?;
    let parent = plan.place.0.parent().filter(|parent| !parent.as_os_str().is_empty());
    if let Some(parent) = parent {
        workspace.dir().create_dir_all(parent)?;
    }
    let dir = workspace.dir().open_dir(parent.unwrap_or(Path::new(".")))?;

    let mut options = OpenOptions::new();
    options.write(true).create_new(true);
    #[cfg(unix)]
    if plan.original.is_some() {
        // Nobody else may open it before it has the original's permissions.
        cap_std::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    let temporary = format!(".agentkit-{:016x}.tmp", fastrand::u64(..));
    let file = dir.open_with(&temporary, &options)?.into_std();
    let saved = fill(file, plan)
        .and_then(|()| stop.check())
        .and_then(|()| dir.rename(&temporary, &dir, name));
    if saved.is_err() {
        let _ = dir.remove_file(&temporary);
    }
    saved
}

/// Gives a file, which may have been removed, its earlier content and permissions.
pub(crate) fn put_back(
    workspace: &Workspace,
    place: &RelativePath,
    bytes: Vec<u8>,
    permissions: Option<Permissions>,
) -> io::Result<()> {
    let original = Original::load(workspace, place, encoding_rs::UTF_8).ok();
    let (text, report) = Default::default();
    let plan = Plan { place: place.clone(), original, text, bytes, removes: false, report };
    save(workspace, &plan, &CancelFlag::default())?;
    if let Some(permissions) = permissions {
        workspace.open_unchecked(&place.0)?.set_permissions(permissions)?;
    }
    Ok(())
}

fn fill(mut file: File, plan: &Plan) -> io::Result<()> {
    file.write_all(&plan.bytes)?;
    if let Some(Original { metadata, .. }) = &plan.original {
        #[cfg(unix)]
        {
            use std::os::unix::fs::{MetadataExt, fchown};
            // Only root may give a file away; others can still keep its group.
            let _ = fchown(&file, Some(metadata.uid()), Some(metadata.gid()))
                .or_else(|_| fchown(&file, None, Some(metadata.gid())));
        }
        file.set_permissions(metadata.permissions())?;
    }
    file.sync_all()
}
