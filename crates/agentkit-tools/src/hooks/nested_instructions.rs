//! The instruction files of the folders below the root.

use std::{
    collections::{BTreeSet, HashSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use agentkit_core::{
    Message, Role, Value, async_trait,
    hook::{Hook, ModelStep, TurnContext},
    kit::InstructionFiles,
};

use crate::{
    Workspace,
    hooks::bookmarks::{Bookmarks, messages_from},
    input::{FILE_PATH, correct, patch},
};

const FILE_TOOLS: [&str; 6] = ["Read", "Grep", "Glob", "Write", "Edit", patch::TOOL_NAME];
const MAX_FILE_BYTES: u64 = 128 << 10;

/// What stands before and after a folder's name in the first line of its message. Sessions store
/// that line, and it is how a later step knows that the folder's text was sent.
const HEADING: (&str, &str) = (
    "The project has instructions for work in the folder `",
    "`. They outrank those of the folders above it, but not the user's.",
);

/// A hook that gives the model a folder's `AGENTS.md` and `CLAUDE.md` when a file tool first
/// touches that folder, or one below it.
///
/// The text is added as a message after the call's result, so the cached prefix stays. Once a
/// summary or a truncator has dropped it, it comes again if the model still works there. The root's
/// own files are left to the agent builder's `workspace`.
#[derive(Clone, Debug)]
pub struct NestedInstructions {
    workspace: Workspace,
    sent: Arc<Bookmarks<Sent>>,
}

/// The folders whose text is in the messages that follow the first `hidden`.
#[derive(Default)]
struct Sent {
    hidden: usize,
    folders: HashSet<String>,
}

impl NestedInstructions {
    /// Looks for instructions in the folders of `workspace`.
    pub fn new(workspace: &Workspace) -> Self {
        Self { workspace: workspace.clone(), sent: Arc::default() }
    }
}

#[async_trait]
impl Hook for NestedInstructions {
    async fn before_model(
        &self,
        step: &mut ModelStep,
        turn: &TurnContext,
    ) -> agentkit_core::Result<()> {
        let (history, hidden) = (turn.messages(), turn.hidden_messages());
        let (mut read, mut sent) = self.sent.take(history);
        // A turn's first step does not know of a truncator's cut, so a lower count means nothing.
        if read == 0 || hidden > sent.hidden {
            (read, sent) = (hidden, Sent { hidden, folders: HashSet::new() });
        }
        // The last calls are always read again, in case what was added for them was never stored.
        let after_reply = history.iter().rev().take_while(|m| m.role != Role::Assistant).count();
        let last_reply = history.len().saturating_sub(after_reply + 1);
        let messages = messages_from(history, read.min(last_reply).max(sent.hidden));
        sent.folders.extend(messages.iter().flat_map(|message| folders_sent_in(message)));
        let paths: BTreeSet<_> = (messages.iter().zip(messages.iter().skip(1)))
            .flat_map(|(reply, results)| {
                correct::succeeded_calls(reply, results, &FILE_TOOLS, &[FILE_PATH])
            })
            .flat_map(touched_paths)
            .collect();

        if !paths.is_empty() {
            let (known, turn) = (sent.folders.clone(), turn.clone());
            let find =
                move |workspace: &Workspace, _: &_| Ok(new_texts(workspace, &turn, &paths, &known));
            for text in self.workspace.run(find).await.map_err(crate::util::hook_error)? {
                step.add_message(Message::user(text));
            }
        }
        self.sent.put(history, sent);
        Ok(())
    }
}

fn folders_sent_in(message: &Message) -> impl Iterator<Item = String> {
    let blocks = message.content.iter().filter(|_| message.role == Role::User);
    blocks.filter_map(|block| {
        let (folder, _) = block.as_text()?.strip_prefix(HEADING.0)?.split_once(HEADING.1)?;
        Some(folder.to_owned())
    })
}

/// The paths that a file tool's call names.
fn touched_paths(input: Value) -> Vec<String> {
    if let Some(path) = input["path"].as_str() {
        return vec![path.to_owned()];
    }
    // A patch is its call's only text, under whichever name the model gave it.
    let values = input.as_object().into_iter().flatten();
    let texts = values.filter_map(|(_, value)| value.as_str());
    texts.flat_map(patch::paths).map(|(_, path)| path.to_owned()).collect()
}

/// A message for each folder above `paths` that has instructions and is not `known`, outermost
/// first.
fn new_texts(
    workspace: &Workspace,
    turn: &TurnContext,
    paths: &BTreeSet<String>,
    known: &HashSet<String>,
) -> Vec<String> {
    let mut folders = BTreeSet::<PathBuf>::new();
    for place in paths.iter().filter_map(|path| workspace.resolve(path).ok()) {
        let below_root = place.0.ancestors().filter(|folder| folder.file_name().is_some());
        folders.extend(below_root.map(Path::to_owned));
    }
    folders.retain(|folder| {
        !known.contains(&*folder.to_string_lossy()) && workspace.dir().is_dir(folder)
    });
    folders.iter().filter_map(|folder| folder_text(workspace, turn, folder)).collect()
}

fn folder_text(workspace: &Workspace, turn: &TurnContext, folder: &Path) -> Option<String> {
    let (root, observers) = (workspace.root(), workspace.observers.current());
    let hides =
        |file: &Path| turn.hides_file("Read", root, file) || observers.hide("Read", root, file);
    let open = |file: &Path| workspace.open_unchecked(file);
    let files = InstructionFiles { root, max_bytes: MAX_FILE_BYTES, open: &open, hides: &hides };
    let texts = files.read(folder).into_iter().map(|(path, text)| {
        text.unwrap_or_else(|cause| {
            format!("[{} cannot be read. Tell the user why: {cause}]", path.display())
        })
    });
    let texts: Vec<_> = texts.collect();
    let (before, after) = HEADING;
    let heading = format!("{before}{}{after}", folder.display());
    (!texts.is_empty()).then(|| format!("{heading}\n\n{}", texts.join("\n\n")))
}
