//! The agent's two tools: one that only reads, and one that needs approval.

use std::{
    io::{ErrorKind, SeekFrom},
    path::{Path, PathBuf},
};

use agentkit::{FunctionTool, ToolError};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt},
};

/// The model reads this much of the file's end.
const MAX_READ_BYTES: u64 = 100_000;

#[derive(Deserialize, JsonSchema)]
struct Nothing {}

#[derive(Deserialize, JsonSchema)]
struct Note {
    /// The note, in a sentence or two.
    text: String,
}

pub(crate) fn tools(file: &Path) -> [FunctionTool; 2] {
    let (to_read, to_write) = (file.to_owned(), file.to_owned());
    let read = move |_: Nothing, _| read(to_read.clone());
    let save = move |note, _| save(to_write.clone(), note);
    [
        FunctionTool::typed("read_notes", "Reads the user's saved notes.", read).read_only(),
        FunctionTool::typed("save_note", "Saves a note for the user.", save),
    ]
}

async fn read(path: PathBuf) -> Result<String, ToolError> {
    let mut file = match File::open(path).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok("No notes yet.".into()),
        file => file?,
    };
    let skipped = file.metadata().await?.len().saturating_sub(MAX_READ_BYTES);
    file.seek(SeekFrom::Start(skipped)).await?;
    let mut notes =
        if skipped > 0 { b"[Older notes are left out.]\n".to_vec() } else { Vec::new() };
    file.take(MAX_READ_BYTES).read_to_end(&mut notes).await?;
    Ok(String::from_utf8_lossy(&notes).into_owned())
}

async fn save(path: PathBuf, note: Note) -> Result<&'static str, ToolError> {
    let mut file = File::options().create(true).append(true).open(path).await?;
    file.write_all(format!("{}\n", note.text).as_bytes()).await?;
    file.flush().await?;
    file.sync_data().await?;
    Ok("Saved.")
}
