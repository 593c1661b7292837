//! `cargo xtask api`: compares the public API with its listing in `api/`, so that each change shows
//! in a review, and checks its reference.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::process::{self, cargo};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Rewrite the listing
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

    let mut present = BTreeMap::new();
    for entry in fs::read_dir(root.join("crates"))? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let json = target.join("doc").join(name.replace('-', "_")).with_extension("json");
        let items = listing(&json).with_context(|| {
            format!("cannot read rustdoc's JSON; use Rust {}", env!("CARGO_PKG_RUST_VERSION"))
        })?;
        present.insert(format!("{name}.txt"), items);
    }
    check(&root.join("api"), &present, options.update)?;
    eprintln!("The public API matches its listing.");
    process::run(
        cargo("doc --workspace --all-features --no-deps").env("RUSTDOCFLAGS", "-D warnings"),
    )
}

/// Compares each crate's `present` listing, by its file name, with the files in `folder`.
fn check(folder: &Path, present: &BTreeMap<String, String>, update: bool) -> Result<()> {
    let mut differences = Vec::new();
    for (name, items) in present {
        let path = folder.join(name);
        if update {
            fs::write(&path, items)?;
        }
        let listed = fs::read_to_string(path).unwrap_or_default();
        differences.extend(missing(&listed, items).iter().map(|item| format!("- {item}")));
        differences.extend(missing(items, &listed).iter().map(|item| format!("+ {item}")));
    }
    ensure!(
        differences.is_empty(),
        "the API differs from api/; if that is meant, run `cargo xtask api --update`:\n{}",
        differences.join("\n")
    );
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

/// The items of `listing` that `other` lacks.
fn missing(listing: &str, other: &str) -> Vec<String> {
    let other: BTreeSet<_> = other.lines().collect();
    listing.lines().filter(|item| !other.contains(item)).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_keeps_its_own_path_only() {
        let item =
            "pub fn agentkit::store::open(&str) -> agentkit_core::error::Result<std::fs::File>";
        assert_eq!(shortened(item), "pub fn agentkit::store::open(&str) -> Result<File>");
        let item = "impl agentkit_core::tool::Tool for agentkit_tools::Read";
        assert_eq!(shortened(item), "impl Tool for agentkit_tools::Read");
    }

    #[test]
    fn a_change_fails_the_check_until_the_listing_is_updated() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("a.txt"), "fn kept()\nfn changed()\n").unwrap();
        let present = BTreeMap::from([("a.txt".into(), "fn kept()\nfn changed(u8)\n".into())]);
        let error = check(folder.path(), &present, false).unwrap_err().to_string();
        assert!(error.ends_with(":\n- fn changed()\n+ fn changed(u8)"), "{error}");
        check(folder.path(), &present, true).unwrap();
        check(folder.path(), &present, false).unwrap();
    }
}
