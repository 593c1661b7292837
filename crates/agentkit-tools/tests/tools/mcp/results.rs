//! Names, schemas and results that vendors would refuse as they come.

use agentkit_core::{Agent, BlockKind, ToolContext, json};
use agentkit_mock::{Mock, Protocol, Reply, png};
use agentkit_tools::{Mcp, McpServer};
use base64::{Engine, engine::general_purpose::STANDARD};

use super::{call, started, tool, web_server::*};
use crate::{
    fixture::{self, assert_has},
    tool_search::provider,
};

const LONG: &str = "a_very_long_tool_name_that_goes_on_well_past_the_limit_of_sixty_four_";

async fn with_odd_names() -> (WebServer, Vec<String>) {
    let names = ["a.b", "a/b", "a_b", "2nd é", "list_resources"].map(String::from);
    let names = [&names[..], &[format!("{LONG}one"), format!("{LONG}two")]].concat();
    let server = WebServer::start(Era::Modern).await;
    server.data().tools = names.iter().map(|name| listed(name)).collect();
    (server, names)
}

/// The offered name of the tool that the server calls `own_name`, which a call answers with.
async fn offered_name(mcp: &Mcp, own_name: &str) -> String {
    for tool in mcp.tools() {
        if fixture::call(&tool, json!({})).await == Ok(format!("{own_name} {{}}")) {
            return tool.definition().name;
        }
    }
    panic!("no tool reaches {own_name}");
}

#[tokio::test]
async fn names_are_distinct_and_the_same_after_every_restart() {
    let (server, names) = with_odd_names().await;
    let mcp = started(Mcp::new([server.config()])).await;
    let mut offered = Vec::new();
    for name in &names {
        offered.push(offered_name(&mcp, name).await);
    }
    // Stored sessions hold these names.
    assert_eq!(
        offered,
        [
            "mcp__s__a_b_62c78c9303",
            "mcp__s__a_b_62c78ce09d",
            "mcp__s__a_b",
            "mcp__s__2nd___8eacd02514",
            "mcp__s__list_resources",
            "mcp__s__a_very_long_tool_name_that_goes_on_well_past__22772ba08c",
            "mcp__s__a_very_long_tool_name_that_goes_on_well_past__ecdc0f84eb"
        ]
    );
    assert_eq!(mcp.tools().len(), names.len() + 2);
    server.data().tools.reverse();
    assert_eq!(started(Mcp::new([server.config()])).await.status(), mcp.status());
}

#[cfg(feature = "permissions")]
#[tokio::test]
async fn rules_find_an_altered_name_in_the_spelling_that_users_write() {
    use crate::permissions::{Fate, fate, rules};
    let f = fixture::Fixture::new();
    let (server, names) = with_odd_names().await;
    for name in ["s", "labs.docs", "labs.a-very-long-name-of-a-documentation-server-v2", "文档"] {
        let mcp = started(Mcp::new([McpServer::http(name, &server.url)])).await;
        for own_name in [&names[0], &names[5]] {
            let (tool, other) =
                (offered_name(&mcp, own_name).await, offered_name(&mcp, &names[6]).await);
            let (of_server, of_tool) = (format!("mcp__{name}"), format!("mcp__{name}__{own_name}"));
            for rule in [format!("{of_server}__*"), of_server, of_tool.clone()] {
                for spelling in [rule.replace('.', "_"), rule.clone()] {
                    let denying = rules(&f, &[&format!("-{spelling}")]);
                    assert_eq!(fate(&denying, &tool, json!({})).await, Fate::Denied, "{spelling}");
                    let allowing = rules(&f, &[&format!("+{spelling}")]);
                    assert_eq!(fate(&allowing, &tool, json!({})).await, Fate::Ran, "{spelling}");
                    let is_allowed = fate(&allowing, &other, json!({})).await == Fate::Ran;
                    assert_eq!(is_allowed, rule != of_tool, "{spelling}");
                }
            }
        }
    }
}

#[cfg(feature = "permissions")]
#[tokio::test]
async fn a_tool_that_requires_the_user_is_asked_about_whatever_the_rules_allow() {
    use crate::turns::{builder, obedient, run, session};
    let (f, server) = (fixture::Fixture::new(), WebServer::start(Era::Modern).await);
    let meta = json!({"anthropic/requiresUserInteraction": true});
    server.data().tools = vec![listed("look"), json!({"name": "grant", "_meta": meta})];
    let rules = crate::permissions::rules(&f, &["+mcp__s"]).allow_unmatched(true);
    let rules = rules.on_ask(|_| async { agentkit_core::Decision::Deny("was asked".into()) });
    let agent = builder(&obedient()).hook(Mcp::new([server.config()])).hook(rules);
    let turn = ["mcp__s__look", "mcp__s__grant"].map(|name| (name, json!({})));
    let results = run(&session(agent).await, &turn).await;
    assert_eq!(results[0], "look {}");
    assert_has(&results[1], "was asked");
}

#[tokio::test]
async fn odd_tools_and_every_kind_of_content_pass_on_all_protocols() {
    let (server, _) = with_odd_names().await;
    let choice = json!({
        "$defs": {"id": {"type": "string"}},
        "properties": {"a": {"$ref": "#/$defs/id"}, "b": {"$ref": "#/properties/a"}},
        "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
    });
    let more =
        [listed("echo"), json!({"name": "bare"}), json!({"name": "choice", "inputSchema": choice})];
    server.data().tools.extend(more);
    let mcp = started(Mcp::new([McpServer::http("a.b", &server.url), server.config()])).await;
    let schema = tool(&mcp, "mcp__s__choice").definition().input_schema;
    let nested = &schema["properties"]["input"];
    assert_eq!((&nested["anyOf"], &schema["$defs"]), (&choice["anyOf"], &choice["$defs"]));
    let references =
        json!({"a": {"$ref": "#/$defs/id"}, "b": {"$ref": "#/properties/input/properties/a"}});
    assert_eq!(nested["properties"], references);
    let sent = call(&mcp, "choice", json!({"input": {"a": "x"}})).await;
    assert_eq!(sent.unwrap(), r#"choice {"a":"x"}"#);

    let pdf = json!({"uri": "a.pdf", "blob": STANDARD.encode("%PDF-1.4")});
    let mixed = json!({"content": [
        {"type": "text", "text": " "},
        {"type": "image", "mimeType": "image/jpeg", "data": STANDARD.encode(png(1, 1))},
        {"type": "resource", "resource": pdf},
        {"type": "image", "mimeType": "image/svg+xml", "data": STANDARD.encode("<svg/>")},
        {"type": "audio", "mimeType": "audio/wav", "data": "!"},
        {"type": "resource_link", "uri": "memo://a", "name": "Memo"},
        {"type": "hologram"},
    ]});
    let output = tool(&mcp, "mcp__s__echo").call(mixed.clone(), ToolContext::default()).await;
    let content = output.unwrap().content;
    assert_eq!(content[0], agentkit_core::Block::image_data("image/png", png(1, 1)));
    assert!(matches!(content[2].kind, BlockKind::Document { .. }));
    let notes: String = content.iter().filter_map(|block| block.as_text()).collect();
    for part in ["image/svg+xml of 6 bytes", "audio/wav", "memo://a Memo", "hologram"] {
        assert_has(&notes, part);
    }
    for protocol in Protocol::ALL {
        let mock = Mock::script([
            Reply::new().call("mcp__s__echo", mixed.clone()),
            Reply::new().text("Ok."),
        ]);
        let agent = Agent::builder().provider(provider(protocol, &mock)).hook(mcp.clone());
        agent.build().unwrap().stream("Go").finish().await.unwrap();
        mock.assert_valid();
    }
}

#[tokio::test]
async fn structured_results_errors_and_long_text_arrive() {
    let server = WebServer::start(Era::Legacy).await;
    let mcp = started(Mcp::new([server.config().max_output_bytes(2000)])).await;
    let both =
        |said: &str, data| json!({"content": text(said)["content"], "structuredContent": data});
    let cases = [
        (json!({"content": [], "structuredContent": {"n": 42}}), Ok(r#"{"n":42}"#)),
        (both(r#"{"a": "\u00e9"}"#, json!({"a": "é"})), Ok(r#"{"a": "\u00e9"}"#)),
        (both("plain", json!({"result": "plain"})), Ok("plain")),
        (both("Found one.", json!({"id": 7})), Ok("Found one.\n{\"id\":7}")),
        (json!({"content": []}), Ok("[The tool gave no output.]")),
        (json!({"content": text("full")["content"], "isError": true}), Err("full")),
    ];
    for (result, expected) in cases {
        let output = call(&mcp, "echo", result).await;
        assert_eq!(output.as_deref().map_err(String::as_str), expected);
    }
    let long = call(&mcp, "echo", text("é".repeat(5000))).await.unwrap();
    assert!(long.len() <= 2000 && long.ends_with("[Cut: 8600 more bytes. Ask for less.]"));
}
