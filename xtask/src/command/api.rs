//! `cargo xtask api`: compares the public API with its listings, and checks its reference.
//!
//! `api/released/` lists what was released, and no command writes there. `api/` lists the present
//! API, so that each addition shows in a review.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::process::{self, cargo};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Rewrite the listing of the present API. No option removes or changes a released item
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
    eprintln!("The public API keeps every released item and matches its listing.");
    process::run(
        cargo("doc --workspace --all-features --no-deps").env("RUSTDOCFLAGS", "-D warnings"),
    )
}

/// Compares each crate's `present` listing, by its file name, with the files in `folder`.
fn check(folder: &Path, present: &BTreeMap<String, String>, update: bool) -> Result<()> {
    let mut broken = Vec::new();
    for file in fs::read_dir(folder.join("released")).context("cannot read api/released")? {
        let file = file?;
        let items = present.get(&*file.file_name().to_string_lossy()).map_or("", String::as_str);
        broken.extend(missing(&fs::read_to_string(file.path())?, items));
    }
    ensure!(
        broken.is_empty(),
        "these released items are gone or changed; restore them:\n{}",
        broken.join("\n")
    );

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
        "the unreleased API differs from api/; if that is meant, run `cargo xtask api --update`:\n{}",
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
    // A listing begins with its crate's root module.
    let name = listing.lines().next().unwrap_or_default().trim_start_matches("pub mod ");
    let other: BTreeSet<_> =
        other.lines().map(|item| without_foreign_modules(item, name)).collect();
    let is_missing = |item: &&str| !other.contains(&without_foreign_modules(item, name));
    listing.lines().filter(is_missing).map(Into::into).collect()
}

/// An impl on a type of another agentkit crate names the private module that defines the type, as
/// in `agentkit_core::agent::Agent`. That module is free to move, so it is left out.
fn without_foreign_modules(item: &str, own_crate: &str) -> String {
    let words = item.split_inclusive(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
    let shorten = |word: &str| {
        let segments: Vec<_> = word.split("::").collect();
        let type_at = segments.iter().position(|segment| segment.starts_with(char::is_uppercase));
        match type_at {
            Some(type_at) if segments[0].starts_with("agentkit") && segments[0] != own_crate => {
                [&segments[..1], &segments[type_at..]].concat().join("::")
            }
            _ => word.to_owned(),
        }
    };
    words.map(shorten).collect()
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
    fn only_another_crates_modules_may_move() {
        let released = "pub mod agentkit\npub fn agentkit_core::agent::Agent::from(Agent) -> Self\n\
                        pub struct agentkit::store::Row\n";
        assert_eq!(missing(released, &released.replace("::agent::", "::a::b::")), [""; 0]);
        assert_eq!(missing(released, &released.replace("::from", "::into")).len(), 1);
        assert_eq!(missing(released, &released.replace("::store::", "::storage::")).len(), 1);
    }

    #[test]
    fn an_update_reshapes_unreleased_items_and_never_released_ones() {
        let folder = tempfile::tempdir().unwrap();
        let (listed, released) =
            (folder.path().join("a.txt"), folder.path().join("released/a.txt"));
        fs::create_dir(folder.path().join("released")).unwrap();
        fs::write(&released, "fn old(u8)\n").unwrap();
        fs::write(&listed, "fn old(u8)\nfn new()\n").unwrap();
        let run = |items: &str, update| {
            let present = BTreeMap::from([("a.txt".to_owned(), items.to_owned())]);
            check(folder.path(), &present, update).map_err(|error| error.to_string())
        };

        let reshaped = "fn old(u8)\nfn new(u8)\n";
        assert!(run(reshaped, false).unwrap_err().ends_with("- fn new()\n+ fn new(u8)"));
        run(reshaped, true).unwrap();
        run(reshaped, false).unwrap();

        assert!(run("fn old(u16)\n", true).unwrap_err().ends_with("restore them:\nfn old(u8)"));
        assert!(check(folder.path(), &BTreeMap::new(), true).is_err(), "a crate is gone");
        assert_eq!(fs::read_to_string(listed).unwrap(), reshaped);
        assert_eq!(fs::read_to_string(released).unwrap(), "fn old(u8)\n");
    }
}
