//! The file tools. Those that write share `change`; Grep and Glob share `walk`, `filter` and `results`.

pub(crate) mod apply_patch;
pub(crate) mod change;
pub(crate) mod edit;
pub(crate) mod filter;
pub(crate) mod glob;
pub(crate) mod grep;
mod notebook;
mod pdf;
mod preview;
pub(crate) mod read;
mod results;
mod walk;
pub(crate) mod write;

use crate::input::{Parameter, optional};

const DIRECTORY: Parameter =
    optional("path", "string", "Where to look, relative to the workspace. Default: all of it");
