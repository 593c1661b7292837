//! Sources go in, and citations come out in one form.

use agentkit::{
    Agent, AgentBuilder, Block, Event, FunctionTool, Message, QueryOptions, Role, ToolResult,
    ToolUse, TurnSummary, provider::OutputFormat, provider::Request as Call,
};
use agentkit_core::{Citation, Source};
use agentkit_mock::{Mock, Protocol, Reply, Request};
use serde_json::{Value, json};

use crate::rig::{self, strings};

const CLAUDE: &str = "claude-sonnet-5-6";
const PDF: &[u8] = b"%PDF-1.7\n";

/// Two parts of one page, which only their ids tell apart.
fn part(id: &str) -> Source {
    Source::new("Returns").url("https://shop.example/returns").id(id)
}

fn memo() -> Source {
    Source::new("The \"memo\"")
}

/// An agent whose tool `search` gives a heading, two sources and a PDF.
fn agent(protocol: Protocol, mock: &Mock, model: &str) -> AgentBuilder {
    let search =
        FunctionTool::raw("search", "Searches.", json!({"type": "object"}), |_, _| async {
            Ok(vec![
                Block::text("Two hits."),
                Block::text("Keep the box.").with_source(part("kb-1")),
                Block::text("Preamble.\n\n\n\nYou have 30 days.").with_source(part("kb-2")),
                Block::pdf_data(PDF),
            ])
        });
    let agent = Agent::builder().provider(rig::provider(protocol, mock)).tool(search);
    agent.options(QueryOptions::new().model(model))
}

fn prompt() -> Message {
    Message::user("How long?").with(Block::text("Be kind.").with_source(memo()))
}

/// Runs a turn in a session, and checks that its events, also as JSON, and a reload all have the
/// citations of its summary.
async fn cited_turn(agent: &Agent, prompt: Message) -> TurnSummary {
    let session = agent.open_session("one", QueryOptions::new()).await.unwrap();
    let (mut stream, mut cited, mut last) = (session.stream(prompt), Vec::new(), None);
    while let Some(event) = stream.next().await {
        match serde_json::from_value(json!(event.unwrap())).unwrap() {
            Event::Citation { citation, .. } => cited.push(citation),
            Event::MessageStop { message, .. } => last = Some(message),
            _ => {}
        }
    }
    let turn = stream.finish().await.unwrap();
    let (export, id) = (session.export().await.unwrap(), format!("copy-{}", turn.turn_id));
    let copy = agent.import_session(&export, Some(&id)).await.unwrap();
    let stored = copy.history().await.unwrap().last().unwrap().citations();
    for citations in [cited, last.unwrap().citations(), stored] {
        assert_eq!(citations, turn.citations());
    }
    turn
}

fn places(turn: &TurnSummary) -> Vec<(Source, &str)> {
    turn.citations().into_iter().map(|each| (each.source, &turn.text[each.span])).collect()
}

/// The labels that a request asks the model to write, in order.
fn labels(request: &Request) -> Vec<&str> {
    request.body.split("by writing [").skip(1).map(|rest| &rest[..6]).collect()
}

#[tokio::test]
async fn a_protocol_with_no_form_for_sources_has_the_model_write_labels() {
    for protocol in Protocol::ALL {
        let mock = Mock::answer(|request| match labels(request)[..] {
            [memo, one, two] => Reply::new()
                .text(format!("Café: 30 days [{two}]. Box [{one}, {memo}]. [#zzzzz] {one}x a[1]")),
            _ => Reply::new().call("search", json!({})),
        });
        let turn = cited_turn(&agent(protocol, &mock, rig::MODEL).build().unwrap(), prompt()).await;
        let request = mock.last();
        let [own, one, two] = labels(&request)[..] else { panic!("{}", request.body) };
        let marks = [format!("[{two}]"), format!("[{one}"), format!("{own}]")];
        let expected = [part("kb-2"), part("kb-1"), memo()].into_iter().zip(marks.iter());
        assert_eq!(places(&turn), Vec::from_iter(expected.map(|(source, mark)| (source, &**mark))));
        let tagged = "<source title=\"Returns\" url=\"https://shop.example/returns\">\nKeep the box.\n</source>";
        assert!(request.results()[0].contains(tagged) && !request.body.contains("kb-1"));
        assert!(request.extends(&mock.requests()[0]));
        mock.assert_valid();
    }
}

/// A reply of Claude's whose second block has these citations.
fn citing(citations: Vec<Value>) -> Reply {
    Reply::new().text("Café: ").text("30 days.").edit(move |events| {
        let stop = events.iter().rposition(|event| event.contains("content_block_stop")).unwrap();
        let deltas = citations.iter().map(|citation| {
            let delta = json!({"type": "citations_delta", "citation": citation});
            let event = json!({"type": "content_block_delta", "index": 1, "delta": delta});
            format!("event: content_block_delta\ndata: {event}\n\n")
        });
        events.splice(stop..stop, deltas);
    })
}

/// Cites the last paragraph of the first and of the last search result.
fn cite_search_results(request: &Request) -> Reply {
    let blocks = request.messages().iter().flat_map(|message| message["content"].as_array());
    let parts = blocks.flatten().flat_map(|block| match block["type"] == "tool_result" {
        true => block["content"].as_array().unwrap().iter().collect(),
        false => vec![block],
    });
    let results: Vec<_> = parts.filter(|part| part["type"] == "search_result").collect();
    let cite = |index: usize| {
        let quote = &results[index]["content"].as_array().unwrap().last().unwrap()["text"];
        json!({"type": "search_result_location", "search_result_index": index, "cited_text": quote,
            "source": results[index]["source"], "title": results[index]["title"]})
    };
    citing(vec![cite(0), cite(results.len() - 1)])
}

#[tokio::test]
async fn claude_cites_search_results_which_go_back_only_while_they_are_in_place() {
    let mock = Mock::answer(|request| match request.index {
        0 => Reply::new().call("search", json!({})),
        1 => cite_search_results(request),
        _ => Reply::new().text("Fine."),
    });
    let agent = agent(Protocol::Claude, &mock, CLAUDE).build().unwrap();
    let turn = cited_turn(&agent, prompt()).await;
    assert_eq!(places(&turn), [(memo(), "30 days."), (part("kb-2"), "30 days.")]);
    assert_eq!(turn.citations()[1].quote.as_deref(), Some("You have 30 days."));
    assert!(mock.last().body.contains("Two hits.") && mock.last().body.contains("application/pdf"));

    let session = agent.resume_session("one").await.unwrap();
    session.stream("Thanks").finish().await.unwrap();
    assert!(mock.last().extends(&mock.requests()[1]) && mock.last().body.contains("cited_text"));
    let reply = turn.messages.last().unwrap().clone();
    let cut = QueryOptions::new().history(Vec::from([Message::user("Hm"), Message::clone(&reply)]));
    agent.stream(agentkit::Query::new("Thanks").options(cut)).finish().await.unwrap();
    assert!(mock.last().body.contains("30 days.") && !mock.last().body.contains("cited_text"));
    mock.assert_valid();
}

#[tokio::test]
async fn claude_cites_a_pdf_by_its_page_beside_one_that_is_no_source() {
    let citation = json!({"type": "page_location", "document_index": 1, "document_title": "Returns",
        "cited_text": "30 days", "start_page_number": 3, "end_page_number": 4});
    let mock = Mock::answer(move |_| citing(vec![citation.clone()]));
    let agent = agent(Protocol::Claude, &mock, CLAUDE).build().unwrap();
    let pdf = |id| Block::pdf_data(PDF).with_source(part(id));
    let prompt = Message::user("How long?").with(Block::pdf_data(PDF)).with(pdf("kb-1"));
    let turn = cited_turn(&agent, prompt).await;
    assert_eq!(
        (places(&turn), turn.citations()[0].page),
        (vec![(part("kb-1"), "30 days.")], Some(3))
    );
    assert_eq!(mock.last().body.matches(r#""citations":{"enabled":true}"#).count(), 2);

    // The title alone cannot tell which of two it is, so neither is claimed.
    let turn = cited_turn(&agent, Message::user("And now?").with(pdf("kb-2"))).await;
    assert_eq!(places(&turn), [(Source::new("Returns"), "30 days.")]);
    mock.assert_valid();
}

#[tokio::test]
async fn typed_output_reads_sources_and_asks_for_no_citation() {
    for protocol in Protocol::ALL {
        let mock = rig::agreeable();
        let model = if protocol == Protocol::Claude { CLAUDE } else { rig::MODEL };
        let mut request =
            Call::new(model, [prompt().with(Block::pdf_data(PDF).with_source(memo()))]);
        let schema = json!({"type": "object", "properties": {"days": {"type": "integer"}}});
        request.output = Some(OutputFormat::new("days", schema).into());
        let body = rig::sent(&*rig::provider(protocol, &mock), &mock, request).await.unwrap();
        let tagged = "<source title=\"The \\\"memo\\\"\">\nBe kind.\n</source>";
        assert!(strings(&body).iter().any(|(_, text)| *text == tagged), "{body}");
        let body = body.to_string();
        assert!(
            body.contains("application/pdf") && !body.contains("citations") && !body.contains("[#")
        );
    }
}

#[test]
fn a_redaction_reaches_a_sources_names() {
    let block = Block::text("Key 4711").with_source(Source::new("4711").url("db:4711").id("4711"));
    let mut result = ToolResult::new(&ToolUse::new("a", "search", "{}"), [block]);
    result.edit_text(|text| *text = text.replace("4711", "***"));
    assert!(!json!(result).to_string().contains("4711"));
}

#[test]
fn a_message_that_an_earlier_release_stored_has_its_citations() {
    let stored = |format: &str, native: Value| -> Message {
        let native = json!({"format": format, "json": native.to_string()});
        let content = [
            json!({"type": "text", "text": "Ü "}),
            json!({"type": "text", "text": "Café 🙂 [a]", "native": native}),
        ];
        serde_json::from_value(json!({"role": Role::Assistant, "content": content})).unwrap()
    };
    let (url, title) = ("https://a.example", "A");
    let link = |start: u64, end: u64| json!({"type": "url_citation", "url": url, "title": title, "start_index": start, "end_index": end});
    let searched = json!({"type": "web_search_result_location", "url": url, "title": title});
    let nested = json!({"type": "url_citation", "url_citation": link(7, 10)});
    for (format, native, marked) in [
        ("claude.block", json!({"citations": [searched, 7, null]}), "Café 🙂 [a]"),
        (
            "openai.item",
            json!({"id": "msg_1", "annotations": [link(7, 10), {"type": "file_path"}]}),
            "[a]",
        ),
        ("openai.item", json!({"annotations": [link(7, u64::MAX)]}), "[a]"),
        ("openai.item", json!({"annotations": [link(9, 2)]}), ""),
        ("openai-chat.block", json!({"annotations": [{"type": "file"}, nested]}), "[a]"),
    ] {
        let message = stored(format, native);
        let [Citation { source, span, .. }] = &message.citations()[..] else {
            panic!("{message:?}")
        };
        assert_eq!((source, &message.text()[span.clone()]), (&Source::new(title).url(url), marked));
    }
}

#[tokio::test]
async fn pages_that_a_server_lists_are_cited_by_their_numbers() {
    let urls = ["https://a.example", "https://b.example"];
    let chunk = json!({"citations": urls, "search_results": [{"url": urls[0], "title": "A"}],
        "choices": [{"delta": {"content": "Yes[2][1], not [0] [3] [2x] ["}, "finish_reason": "stop"}]});
    let mock = Mock::script([Reply::raw(200, format!("data: {chunk}\n\ndata: [DONE]\n\n"))]);
    let agent = agent(Protocol::Chat, &mock, rig::MODEL).build().unwrap();
    let turn = cited_turn(&agent, "Is it?".into()).await;
    let expected =
        [(Source::default().url(urls[1]), "[2]"), (Source::new("A").url(urls[0]), "[1]")];
    assert_eq!(places(&turn), expected);
}

/// The address or name of each source that a stream cites, by its events alone.
fn recorded_sources(stream: &str) -> Vec<String> {
    let events = stream.lines().filter_map(|line| line.strip_prefix("data:"));
    let mut sources = Vec::new();
    for event in events.filter_map(|data| serde_json::from_str::<Value>(data).ok()) {
        let annotations = event["choices"][0]["delta"]["annotations"].as_array();
        let nested = annotations.into_iter().flatten().map(|each| &each["url_citation"]);
        for cited in [&event["delta"]["citation"], &event["annotation"]].into_iter().chain(nested) {
            let name = ["url", "filename", "document_title"].iter().find_map(|n| cited[n].as_str());
            sources.extend(name.map(str::to_owned));
        }
    }
    sources
}

#[tokio::test]
#[ignore = "needs recordings"]
async fn every_recorded_citation_comes_out() {
    for protocol in Protocol::ALL {
        let (mut streams, mut citations) = (0, 0);
        for case in rig::recorded(protocol.backend()) {
            let stream = std::fs::read_to_string(case.join("response.sse")).unwrap();
            let (expected, lists_pages) =
                (recorded_sources(&stream), stream.contains(r#""citations":["http"#));
            if expected.is_empty() && !lists_pages {
                continue;
            }
            let mock = Mock::script([Reply::raw(200, stream.clone())]);
            let agent = agent(protocol, &mock, rig::MODEL).build().unwrap();
            let turn = cited_turn(&agent, "Go".into()).await;
            let mut names = Vec::new();
            for (Source { url, title, .. }, marked) in places(&turn) {
                // OpenAI's spans cover its own link to the page.
                if let Some(url) = url.as_ref().filter(|_| marked.starts_with("([")) {
                    assert!(marked.ends_with(&format!("]({url}))")), "{case:?}: {marked}");
                }
                names.push(url.or(title).unwrap());
            }
            if lists_pages {
                assert!(
                    !names.is_empty() && names.iter().all(|url| stream.contains(url)),
                    "{case:?}"
                );
            } else {
                assert_eq!(names, expected, "{case:?}");
            }
            (streams, citations) = (streams + 1, citations + names.len());
        }
        println!("{protocol:?}: {citations} citations in {streams} streams");
        assert!(streams >= 5);
    }
}
