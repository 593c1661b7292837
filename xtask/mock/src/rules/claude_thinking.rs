//! Claude's verification of thinking signatures and of the prefix that they are bound to.

use super::Verdict;
use super::claude::Model;
use crate::request::{Request, list, string};
use crate::seal::{Binding, Prefix, blocks, hash, is_thinking, open};

pub(super) fn verify(request: &Request) -> Verdict {
    let drops =
        request.json["thinking"]["block_binding"]["prefix_mismatch_behavior"] == "drop_block";
    let binds = !drops && Model::of(request).is_some_and(|model| model.version >= 55);
    let messages = request.messages();
    let latest = messages.iter().rposition(|message| message["role"] == "assistant");
    let mut prefix = Prefix::before_messages(request);
    // After a pause, a reply may begin at any block of the assistant's turn.
    let mut starts = vec![prefix.content];
    for (index, message) in messages.iter().enumerate() {
        let role = string(&message["role"]);
        let mut follows_thinking = false;
        for (position, block) in blocks(&message["content"]).iter().enumerate() {
            let path = || format!("messages.{index}.content.{position}");
            if is_thinking(block) {
                let invalid = || format!("{}: Invalid `signature` in `thinking` block.", path());
                let binding =
                    Binding::of(block).ok_or_else(|| super::Violation::new(11, invalid()))?;
                require!(
                    11,
                    !(binding.apart && follows_thinking && Some(index) == latest),
                    "{}: `thinking` or `redacted_thinking` blocks in the latest assistant message \
                     cannot be modified.",
                    path()
                );
                let then = binding.prefix;
                let same_thoughts = prefix.thoughts == 0
                    || (prefix.thoughts <= then.thoughts
                        && prefix.last_thought == then.last_thought);
                // Another model's thinking is dropped, not refused.
                let checked = binds && binding.model == hash(request.model());
                require!(
                    11,
                    !checked || (starts.contains(&then.content) && same_thoughts),
                    "{} The block is bound to a different conversation.",
                    invalid()
                );
            }
            if block["type"] == "web_search_tool_result" {
                for page in list(&block["content"]) {
                    let sealed =
                        open(string(&page["encrypted_content"]), string(&block["tool_use_id"]));
                    require!(11, sealed.is_some(), "{}: Invalid `encrypted_content`", path());
                }
            }
            follows_thinking = is_thinking(block);
            prefix.add(role, block);
            if role != "assistant" {
                starts.clear();
            }
            starts.push(prefix.content);
        }
    }
    Ok(())
}
