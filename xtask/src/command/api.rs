//! `cargo xtask api`: compares the public API with its listing in `api/`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::process::{self, cargo};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Add new items to the listing. No option removes or changes one
    #[arg(long)]
    update: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let root = process::root();
    let target = process::metadata(&root)?["target_directory"].clone();
    let target = Path::new(target.as_str().context("cargo names no target folder")?).join("api");
    // Rustdoc's JSON is unstable, so this needs the toolchain that `rust-version` names.
    let mut rustdoc = cargo("doc --quiet --lib --no-deps --all-features --workspace");
    rustdoc.args([
        "--exclude",
        "xtask",
        "--exclude",
        "agentkit-mock",
        "--exclude",
        "agentkit-examples",
    ]);
    rustdoc
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTDOCFLAGS", "-Z unstable-options --output-format json");
    process::run(rustdoc.env("CARGO_TARGET_DIR", &target))?;

    let mut faults = Vec::new();
    for entry in fs::read_dir(root.join("crates"))? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let json = target.join("doc").join(name.replace('-', "_")).with_extension("json");
        let present = listing(&json).with_context(|| {
            format!("cannot read rustdoc's JSON; use Rust {}", env!("CARGO_PKG_RUST_VERSION"))
        })?;
        let path = root.join("api").join(&name).with_extension("txt");
        let promised = fs::read_to_string(&path).unwrap_or_default();
        let (broken, added) = compare(&promised, &present);
        faults.extend(broken.iter().map(|item| format!("BROKEN    {item}")));
        if !options.update {
            faults.extend(added.iter().map(|item| format!("not listed {item}")));
        } else if broken.is_empty() {
            fs::create_dir_all(root.join("api"))?;
            fs::write(path, present)?;
        }
    }
    ensure!(
        faults.is_empty(),
        "the public API differs from api/:\n{}\nRestore what is broken. For additions, run \
         `cargo xtask api --update`",
        faults.join("\n")
    );
    eprintln!("The public API matches its listing.");
    Ok(())
}

/// An item a line. Of the auto traits, only those that programs lean on are promised.
fn listing(json: &Path) -> Result<String> {
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let incidental = ["Freeze for", "UnsafeUnpin for", "UnwindSafe for", "StructuralPartialEq for"];
    let mut seen = BTreeSet::new();
    let items = api.items().map(|item| shortened(&item.to_string()) + "\n");
    let promised = items.filter(|item| !incidental.iter().any(|words| item.contains(words)));
    Ok(promised.filter(|item| seen.insert(item.clone())).collect())
}

/// Only the item itself keeps its path. Those of the types that it mentions name private modules,
/// which are free to move.
fn shortened(item: &str) -> String {
    let own_from = if item.starts_with("impl") { item.rfind(" for ").unwrap_or(0) } else { 0 };
    let (mut line, mut read, mut own_seen) = (String::new(), 0, false);
    for word in item.split_inclusive(|c: char| !c.is_alphanumeric() && !"_:".contains(c)) {
        let is_own = !own_seen && read >= own_from && word.starts_with("agentkit");
        let mut rest = word;
        while let Some((module, later)) = rest.split_once("::")
            && !is_own
            && module.starts_with(char::is_lowercase)
            && later.starts_with(char::is_alphabetic)
        {
            rest = later;
        }
        line += rest;
        (read, own_seen) = (read + word.len(), own_seen || is_own);
    }
    line
}

/// The promised items that are gone or changed, and the items that are new.
fn compare<'a>(promised: &'a str, present: &'a str) -> (Vec<&'a str>, Vec<&'a str>) {
    let (promised, present) =
        (BTreeSet::from_iter(promised.lines()), BTreeSet::from_iter(present.lines()));
    (
        promised.difference(&present).copied().collect(),
        present.difference(&promised).copied().collect(),
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_item_keeps_its_own_path_only() {
        let item =
            "pub fn agentkit::store::open(&str) -> agentkit_core::error::Result<std::fs::File>";
        assert_eq!(super::shortened(item), "pub fn agentkit::store::open(&str) -> Result<File>");
        let item = "impl agentkit_core::tool::Tool for agentkit_tools::Read";
        assert_eq!(super::shortened(item), "impl Tool for agentkit_tools::Read");
    }

    #[test]
    fn a_changed_signature_is_a_break_and_a_new_item_is_not() {
        let (broken, added) = super::compare("fn a()\nfn b(u8)\n", "fn a()\nfn b(u16)\nfn c()\n");
        assert_eq!((broken, added), (vec!["fn b(u8)"], vec!["fn b(u16)", "fn c()"]));
    }
}
