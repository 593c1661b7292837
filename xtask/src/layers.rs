//! Checks that core's modules import only from lower layers, and by each item's real path.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::process;

/// Core's top-level modules. Each may import only from the rows below its own.
const LAYERS: &[&[&str]] = &[
    &["agent"],
    &["turn", "wrap", "batch", "testing"],
    &["persist"],
    &["state", "telemetry"],
    &["tool", "context", "output"],
    &["provider", "event", "storage", "schema"],
    &["data"],
    &["util"],
];

/// The modules whose files must not import each other in a cycle either.
const WITHOUT_INNER_CYCLES: [&[&str]; 2] = [&["provider", "http"], &["turn"]];

/// A path from the crate's root, such as `["data", "error", "Error"]`.
type ItemPath = Vec<String>;

/// The paths into the crate that one source file mentions.
#[derive(Default)]
struct Mentions {
    imports: Vec<ItemPath>,
    reexports: Vec<ItemPath>,
}

pub(crate) fn check() -> Result<()> {
    let mut sources = BTreeMap::new();
    read_sources(&process::root().join("crates/agentkit-core/src"), &[], &mut sources)?;
    let faults = faults(&sources)?;
    ensure!(
        faults.is_empty(),
        "core breaks its layers (see ARCHITECTURE.md):\n{}",
        faults.join("\n")
    );
    Ok(())
}

fn read_sources(
    folder: &Path,
    module: &[String],
    sources: &mut BTreeMap<ItemPath, String>,
) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let own = if name == "mod" { module.to_vec() } else { [module, &[name]].concat() };
        if path.is_dir() {
            read_sources(&path, &own, sources)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") && own != ["lib"] {
            sources.insert(own, fs::read_to_string(&path)?);
        }
    }
    Ok(())
}

fn faults(sources: &BTreeMap<ItemPath, String>) -> Result<Vec<String>> {
    let mut files = BTreeMap::new();
    for (module, source) in sources {
        let tokens = source.parse().map_err(|fault| anyhow!("{}: {fault}", module.join("::")))?;
        scan(tokens, module, files.entry(module).or_default());
    }
    let row = |path: &ItemPath| LAYERS.iter().position(|row| row.contains(&path[0].as_str()));
    let (mut faults, mut edges) = (Vec::new(), BTreeSet::new());
    for (&module, mentions) in &files {
        if row(module).is_none() {
            faults.push(format!("{} is in no layer; add it to the table", module.join("::")));
        }
        for path in mentions.imports.iter().chain(&mentions.reexports) {
            let home = files.iter().rfind(|(file, _)| path.starts_with(file));
            let fault = match home {
                None => "through lib.rs; use the item's real path",
                Some((home, theirs))
                    if theirs.reexports.iter().any(|item| item.last() == path.get(home.len())) =>
                {
                    "through a re-export; use the item's real path"
                }
                Some(_) if path[0] != module[0] && row(path) <= row(module) => {
                    "from a layer that is not below its own"
                }
                Some((&home, _)) => {
                    edges.extend(
                        (home != module && mentions.imports.contains(path))
                            .then_some((module, home)),
                    );
                    continue;
                }
            };
            faults.push(format!("{} imports {} {fault}", module.join("::"), path.join("::")));
        }
    }
    let within = |path: &ItemPath, module: &[&str]| path.iter().take(module.len()).eq(module);
    edges.retain(|(from, to)| {
        WITHOUT_INNER_CYCLES.iter().any(|module| within(from, module) && within(to, module))
    });
    let cycle = cycles(edges).into_iter();
    faults.extend(
        cycle.map(|(from, to)| format!("{} imports {} in a cycle", from.join("::"), to.join("::"))),
    );
    Ok(faults)
}

/// Removes edges that nothing leads into or out of, until only those of cycles are left.
fn cycles<T: Ord + Copy>(mut edges: BTreeSet<(T, T)>) -> BTreeSet<(T, T)> {
    loop {
        let (sources, targets): (BTreeSet<T>, BTreeSet<T>) = edges.iter().copied().unzip();
        let before = edges.len();
        edges.retain(|(from, to)| targets.contains(from) && sources.contains(to));
        if edges.len() == before {
            return edges;
        }
    }
}

/// Works on tokens, so that it also sees paths in expressions and in the bodies of macros.
fn scan(tokens: TokenStream, module: &[String], mentions: &mut Mentions) {
    let tokens: Vec<TokenTree> = tokens.into_iter().collect();
    let mut at = 0;
    while let Some(token) = tokens.get(at) {
        let before = |back: usize| at.checked_sub(back).map(|index| &tokens[index]);
        let is = |token: Option<&TokenTree>, word: &str| matches!(token, Some(TokenTree::Ident(found)) if found == word);
        match token {
            TokenTree::Ident(word)
                if ["crate", "super", "self"].iter().any(|root| word == root)
                    && is_colon(tokens.get(at + 1))
                    && is_colon(tokens.get(at + 2)) =>
            {
                let is_reexport =
                    is(before(1), "use") && (is(before(2), "pub") || is(before(3), "pub"));
                let found =
                    if is_reexport { &mut mentions.reexports } else { &mut mentions.imports };
                at += read_paths(&tokens[at..], module.to_vec(), found) - 1;
            }
            TokenTree::Group(body) => {
                let inline = before(1).filter(|_| is(before(2), "mod")).map(ToString::to_string);
                scan(body.stream(), &[module, inline.as_slice()].concat(), mentions);
            }
            _ => {}
        }
        at += 1;
    }
}

/// Reads one path or `use` tree that continues `path`, and returns how many tokens it took.
fn read_paths(tokens: &[TokenTree], mut path: ItemPath, found: &mut Vec<ItemPath>) -> usize {
    let mut at = 0;
    loop {
        match tokens.get(at) {
            Some(TokenTree::Ident(word)) if word == "crate" => path.clear(),
            Some(TokenTree::Ident(word)) if word == "super" => _ = path.pop(),
            Some(TokenTree::Ident(word)) if word == "self" => {}
            Some(TokenTree::Ident(word)) => path.push(word.to_string()),
            Some(TokenTree::Group(list)) if list.delimiter() == Delimiter::Brace => {
                let list: Vec<TokenTree> = list.stream().into_iter().collect();
                let items = list.split(
                    |token| matches!(token, TokenTree::Punct(mark) if mark.as_char() == ','),
                );
                for item in items.filter(|item| !item.is_empty()) {
                    read_paths(item, path.clone(), found);
                }
                return at + 1;
            }
            _ => break,
        }
        at += 1;
        if !(is_colon(tokens.get(at)) && is_colon(tokens.get(at + 1))) {
            break;
        }
        at += 2;
    }
    found.push(path);
    at
}

fn is_colon(token: Option<&TokenTree>) -> bool {
    matches!(token, Some(TokenTree::Punct(mark)) if mark.as_char() == ':')
}

#[cfg(test)]
mod tests {
    /// The faults of a small crate in which `module` has this source.
    fn faults_of(module: &str, source: &str) -> Vec<String> {
        let files = [
            ("data::error", "pub struct Error;"),
            ("event", "use crate::data::error::Error; pub enum Event {}"),
            ("provider::http", "mod key; pub use self::key::ApiKey;"),
            ("provider::http::key", "pub struct ApiKey;"),
            ("provider::http::url", "use super::key::ApiKey;"),
            ("turn::model", "use super::watch::Watch;"),
            ("turn::watch", "pub struct Watch;"),
            (module, source),
        ];
        let files = files.map(|(module, source)| {
            (module.split("::").map(String::from).collect(), source.to_owned())
        });
        super::faults(&files.into()).unwrap()
    }

    #[test]
    fn core_keeps_its_layers() {
        super::check().unwrap();
    }

    #[test]
    fn imports_from_below_by_the_real_path_pass() {
        let source =
            "//! See [`crate::Agent`].\nuse crate::{data::error::{self, Error}, provider::http::key::ApiKey};
            mod tests { use super::*; }";
        assert_eq!(faults_of("turn::view", source), [""; 0]);
    }

    #[test]
    fn each_kind_of_bad_import_fails() {
        for (module, source, fault) in [
            (
                "data::usage",
                "use crate::{data::error::Error, event::Event};",
                "event::Event from a layer",
            ),
            ("provider", "use crate::event::Event;", "event::Event from a layer"),
            ("data::usage", "fn f() { dbg!(super::super::event::Event::new()); }", "from a layer"),
            ("turn::view", "use crate::Error;", "Error through lib.rs"),
            ("turn::view", "use crate::*;", "through lib.rs"),
            (
                "turn::view",
                "use crate::provider::http::ApiKey;",
                "http::ApiKey through a re-export",
            ),
            ("turn::watch", "use super::model::call;", "in a cycle"),
            ("provider::http::key", "use super::url::Url;", "in a cycle"),
            ("extras", "", "is in no layer"),
        ] {
            let faults = faults_of(module, source);
            assert!(faults.iter().any(|found| found.contains(fault)), "{source}: {faults:?}");
        }
    }
}
