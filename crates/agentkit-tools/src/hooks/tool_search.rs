//! Tool search: the model sees one tool that finds the others.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use agentkit_core::{
    History, Tool, ToolContext, ToolDefinition, ToolOutput, Value, async_trait,
    hook::{Hook, ToolOffer, TurnContext},
};
use rust_stemmers::{Algorithm, Stemmer};

use crate::{
    hooks::bookmarks::{Bookmarks, messages_from},
    input::{self, Input, Parameter, correct, required},
    util::{
        Result,
        text::{count, head, one_line},
    },
};

const NAME: &str = "ToolSearch";
const PARAMETERS: &[Parameter] =
    &[required("query", "Words for what the tool does, or the exact names of tools")];
const NEVER_HIDDEN: [&str; 9] =
    ["Read", "Grep", "Glob", "Write", "Edit", "apply_patch", "Bash", "Skill", "Task"];

const DEFAULT_THRESHOLD: usize = 30;
const MAX_MATCHES: usize = 5;
/// Beyond this, the tools that were found longest ago are hidden again.
const MAX_LOADED: usize = 64;
const MAX_QUERY_BYTES: usize = 1000;
const MAX_SUMMARY_BYTES: usize = 200;
const MAX_LISTED_SERVERS: usize = 40;

/// A hook that hides a large set of tools behind a `ToolSearch {query}` tool. What a search finds
/// is offered from the next step on.
///
/// Add it after the hooks that add or remove tools. It learns what is loaded from the searches in
/// the history, so it works with every provider and after a resume.
#[derive(Clone, Debug)]
pub struct ToolSearch {
    kept: HashSet<String>,
    threshold: usize,
    loaded: Arc<Bookmarks<Vec<String>>>,
}

impl ToolSearch {
    /// Hides tools once there are more than 30, apart from this crate's own and `Task`.
    pub fn new() -> Self {
        let kept = NEVER_HIDDEN.map(str::to_owned).into();
        Self { kept, threshold: DEFAULT_THRESHOLD, loaded: Arc::default() }
    }

    /// Never hides these tools.
    #[must_use]
    pub fn keep(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.kept.extend(names.into_iter().map(Into::into));
        self
    }

    /// Hides nothing while there are at most this many tools that could be hidden.
    #[must_use]
    pub fn threshold(self, tools: usize) -> Self {
        Self { threshold: tools, ..self }
    }

    /// The tools that the searches in `history` found, oldest first.
    fn loaded(&self, history: &History) -> Vec<String> {
        let (read, mut loaded) = self.loaded.take(history);
        let results = messages_from(history, read).into_iter().flat_map(|m| m.tool_results());
        for result in
            results.filter(|result| correct::names_tool(&result.name, NAME) && !result.is_error)
        {
            for name in result.text().lines().filter_map(name_in_line) {
                loaded.retain(|earlier| earlier != name);
                loaded.push(name.to_owned());
            }
            loaded.drain(..loaded.len().saturating_sub(MAX_LOADED));
        }
        self.loaded.put(history, loaded.clone());
        loaded
    }
}

impl Default for ToolSearch {
    fn default() -> Self {
        Self::new()
    }
}

#[async_trait]
impl Hook for ToolSearch {
    async fn tools(&self, offer: &mut ToolOffer, turn: &TurnContext) -> agentkit_core::Result<()> {
        let catalog: Vec<_> = (offer.definitions())
            .filter(|tool| !self.kept.contains(&tool.name))
            .map(|tool| Entry { name: tool.name.clone(), description: tool.description.clone() })
            .collect();
        if catalog.len() > self.threshold {
            let loaded = self.loaded(turn.messages());
            offer.retain(|tool| self.kept.contains(&tool.name) || loaded.contains(&tool.name));
            offer.add(Search { catalog });
        }
        Ok(())
    }
}

struct Entry {
    name: String,
    description: String,
}

impl Entry {
    /// Its line in a search's result. Sessions store these, and [`name_in_line`] reads them.
    fn line(&self) -> String {
        format!("- {}: {}", self.name, head(&one_line(&self.description), MAX_SUMMARY_BYTES))
    }
}

fn name_in_line(line: &str) -> Option<&str> {
    Some(line.strip_prefix("- ")?.split_once(':')?.0)
}

struct Search {
    catalog: Vec<Entry>,
}

impl Search {
    /// The tools that `query` names exactly, or else those that fit its words best.
    fn find(&self, query: &str) -> Vec<&Entry> {
        let names: Vec<_> = query.split([' ', ',', ':', '\n', '`', '"']).collect();
        // A tool may be named by a common word, which in a sentence is no request for it alone.
        let is_named =
            |entry: &&Entry| names.contains(&entry.name.as_str()) && words(&entry.name).len() > 1;
        let named: Vec<_> = self.catalog.iter().filter(is_named).collect();
        if !named.is_empty() {
            return named;
        }
        let texts: Vec<_> = (self.catalog.iter())
            .map(|entry| (words(&entry.name), words(&entry.description)))
            .collect();
        let query = words(query);
        let mut scores = vec![0.0; texts.len()];
        for word in &query {
            let fits: Vec<f64> =
                texts.iter().map(|(name, text)| 2.0 * fit(name, word) + fit(text, word)).collect();
            // A word that few tools have says more than one that many have.
            let holders = fits.iter().filter(|fit| **fit > 0.0).count().max(1);
            let rarity = (1.0 + texts.len() as f64 / holders as f64).ln();
            scores.iter_mut().zip(fits).for_each(|(score, fit)| *score += fit * rarity);
        }
        // A name that says only what the query says outranks a longer one with the same words.
        for (score, entry) in scores.iter_mut().zip(&self.catalog) {
            let name = words(entry.name.rsplit("__").next().unwrap_or_default());
            let asked_for = name.iter().filter(|word| query.contains(word)).count();
            *score *= 1.0 + asked_for as f64 / name.len().max(1) as f64;
        }
        let mut ranked: Vec<_> =
            self.catalog.iter().zip(scores).filter(|(_, score)| *score > 0.0).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.name.len().cmp(&b.0.name.len())));
        ranked.into_iter().take(MAX_MATCHES).map(|(entry, _)| entry).collect()
    }

    /// What there is to find, so that the model knows when a search is worth it.
    fn overview(&self) -> String {
        let mut servers = BTreeMap::<_, usize>::new();
        for entry in &self.catalog {
            let parts = entry.name.strip_prefix("mcp__").and_then(|rest| rest.split_once("__"));
            if let Some((server, _)) = parts {
                *servers.entry(server).or_default() += 1;
            }
        }
        let servers: Vec<_> = (servers.iter().take(MAX_LISTED_SERVERS))
            .map(|(server, tools)| format!("{server} ({tools})"))
            .collect();
        let all = count(self.catalog.len(), "tool");
        if servers.is_empty() { all } else { format!("{all}, from {}", servers.join(", ")) }
    }
}

/// The stems of the words in a text or a name such as `listOpen_issues`, in lower case. In a script
/// without spaces, each pair of characters counts as a word.
fn words(text: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut previous = ' ';
    for character in text.chars() {
        if previous.is_lowercase() && character.is_uppercase()
            || is_unspaced(previous) != is_unspaced(character)
        {
            spaced.push(' ');
        }
        spaced.extend(character.to_lowercase());
        previous = character;
    }
    let (stemmer, mut words) = (Stemmer::create(Algorithm::English), Vec::new());
    let is_separator = |c: char| !c.is_alphanumeric() && !is_unspaced(c);
    for word in spaced.split(is_separator).filter(|word| !word.is_empty()) {
        if word.starts_with(is_unspaced) {
            let characters: Vec<_> = word.chars().collect();
            words.extend(characters.windows(characters.len().min(2)).map(String::from_iter));
        } else {
            words.push(stemmer.stem(word).into_owned());
        }
    }
    words
}

/// Thai, Lao, Burmese, Khmer, kana, Chinese, and Korean, which joins its particles to words.
fn is_unspaced(character: char) -> bool {
    matches!(
        u32::from(character),
        0x0E00..=0x0EFF | 0x1000..=0x109F | 0x1780..=0x17FF | 0x3040..=0x9FFF | 0xAC00..=0xD7AF
    )
}

/// 1 if `words` has `wanted`, and a half if one holds the other, as a compound does.
fn fit(words: &[String], wanted: &str) -> f64 {
    let is_related = |word: &String| {
        wanted.len() > 2 && word.contains(wanted) || word.len() > 3 && wanted.starts_with(&**word)
    };
    match words.iter().any(|word| word == wanted) {
        true => 1.0,
        false if words.iter().any(is_related) => 0.5,
        false => 0.0,
    }
}

#[async_trait]
impl Tool for Search {
    fn definition(&self) -> ToolDefinition {
        let description = format!(
            "Find more tools and load them, so that you can call them. There are {}.",
            self.overview()
        );
        input::definition(NAME, description, PARAMETERS).read_only().keep_results()
    }

    fn correct_input(&self, input: &mut Value) {
        correct::parameter_names(input, PARAMETERS);
    }

    async fn call(&self, input: Value, _: ToolContext) -> Result<ToolOutput> {
        let input = Input::new(input, PARAMETERS)?;
        let found = self.find(head(input.non_empty_text("query")?, MAX_QUERY_BYTES));
        if found.is_empty() {
            let overview = self.overview();
            return Ok(format!("No tool matches. Try other words. There are {overview}.").into());
        }
        let lines: Vec<_> = found.into_iter().take(MAX_LOADED).map(Entry::line).collect();
        Ok(format!("You can now call these tools:\n{}", lines.join("\n")).into())
    }
}
