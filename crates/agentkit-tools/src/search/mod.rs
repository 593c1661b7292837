//! Grep and Glob, and the parallel walk that they share.

pub(crate) mod filter;
mod glob;
mod grep;
mod results;
mod walk;

pub use self::{glob::Glob, grep::Grep};
use crate::input::{Parameter, optional};

const DIRECTORY: Parameter =
    optional("path", "string", "Where to look, relative to the workspace. Default: all of it");
