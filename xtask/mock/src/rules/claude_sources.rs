//! Claude's rules for search results, citable documents, and the citations that point at them.

use serde_json::Value;

use super::{Verdict, claude::no_extras, has};
use crate::request::{Request, list, string};

pub(super) fn check(request: &Request) -> Verdict {
    let (mut results, mut documents) = (Vec::new(), Vec::new());
    for block in request.messages().iter().flat_map(|message| list(&message["content"])) {
        let is_result = block["type"] == "tool_result";
        let parts = if is_result { list(&block["content"]) } else { std::slice::from_ref(block) };
        let found: Vec<_> = parts.iter().filter(|part| part["type"] == "search_result").collect();
        require!(
            45,
            [0, parts.len()].contains(&found.len()),
            "If any block of a tool result is a search_result, all must be."
        );
        results.extend(found);
        documents.extend(parts.iter().filter(|part| part["type"] == "document"));
        for citation in list(&block["citations"]) {
            let place = citation["search_result_index"].as_u64();
            require!(
                45,
                place.is_none_or(|at| {
                    results.get(at as usize).is_some_and(|r| r["source"] == citation["source"])
                }),
                "Invalid search result index in citation"
            );
        }
    }
    results.iter().try_for_each(|result| search_result(request, result))?;
    for sources in [results, documents] {
        let enabled = sources.iter().filter(|source| source["citations"]["enabled"] == true);
        require!(
            45,
            [0, sources.len()].contains(&enabled.count()),
            "Citations must be either enabled or disabled on all blocks of a kind."
        );
    }
    Ok(())
}

fn search_result(request: &Request, result: &Value) -> Verdict {
    no_extras(result, "type source title content citations cache_control", "search_result.")?;
    let texts = list(&result["content"]).iter().map(|part| &part["text"]);
    require!(
        45,
        texts.len() > 0
            && texts
                .chain([&result["source"], &result["title"]])
                .all(|t| !string(t).trim().is_empty()),
        "search_result: `source`, `title` and non-empty text `content` are required"
    );
    require!(
        17,
        result["citations"]["enabled"] != true || !has(&request.json["output_config"], "format"),
        "search_result: citations cannot go with output_config.format"
    );
    Ok(())
}
