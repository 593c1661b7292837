//! Tells the model where and when it works, and what the user wants in every project.

use std::{fs::File, path::Path, sync::Arc};

use agentkit_core::{
    Error, ErrorKind, Result, async_trait,
    hook::{Hook, ModelStep, TurnContext},
    kit::InstructionFiles,
};

use crate::{Permissions, Workspace};

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub(super) struct Surroundings(Arc<str>);

impl Surroundings {
    pub(super) fn new(
        workspace: &Workspace,
        home: Option<&Path>,
        rules: &Permissions,
    ) -> Result<Self> {
        let (root, mut text) = (workspace.root(), String::new());
        // The user's own file is trusted, and is often a link into another folder.
        let top = Path::new("/");
        let open = |file: &Path| File::open(top.join(file));
        let hides = |file: &Path| rules.hides_file("Read", root, file);
        let files =
            InstructionFiles { root: top, max_bytes: MAX_FILE_BYTES, open: &open, hides: &hides };
        let folder = home.and_then(|home| home.join(".claude").canonicalize().ok());
        for (file, own) in folder.iter().flat_map(|folder| files.read(folder)) {
            let own = own.map_err(|cause| {
                let file = top.join(file);
                let message =
                    format!("the instructions in `{}` cannot be read: {cause}", file.display());
                Error::new(ErrorKind::Config, message)
            })?;
            text += &format!("The user's instructions for every project:\n\n{own}\n\n");
        }
        let (system, processor) = (std::env::consts::OS, std::env::consts::ARCH);
        text += &format!("The workspace is {}, on {system} ({processor}).", root.display());
        Ok(Self(text.into()))
    }
}

#[async_trait]
impl Hook for Surroundings {
    async fn before_model(&self, step: &mut ModelStep, _: &TurnContext) -> Result<()> {
        let today = time::OffsetDateTime::now_utc().date();
        step.add_instructions(format!("{} Today is {today} (UTC).", self.0));
        Ok(())
    }
}
