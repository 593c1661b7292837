//! Images and PDFs that a server would refuse never make a session unusable.

use agentkit::openai_chat::Server;
use agentkit::provider::Request;
use agentkit::{
    Block, Compaction, ErrorKind, FunctionTool, Message, OpenAiChat, Provider, Query, QueryOptions,
    Value, json,
};
use agentkit_mock::{Dialect, Mock, Options, Protocol, Reply, png};
use futures::TryStreamExt;

use crate::rig::{KEY, PDF, Rig, finish, no_input, open, says};

fn image(width: u32, height: u32) -> Block {
    Block::image_data("image/png", png(width, height))
}

/// Sends a history straight to a provider.
async fn send(provider: &dyn Provider, model: &str, messages: &[Message]) -> agentkit::Result<()> {
    let events = provider.generate(Request::new(model, messages.to_vec()));
    events.try_for_each(async |_| Ok(())).await
}

/// A prompt with `block`, an answer, and a plain prompt.
fn earlier(block: Block) -> [Message; 3] {
    [Message::user("See.").with(block), Message::assistant("Seen."), Message::user("Thanks.")]
}

fn agreeable(protocol: Protocol) -> Rig {
    Rig::on(protocol, Mock::answer(|_| says("Fine.")))
}

#[tokio::test]
async fn a_tools_image_that_is_too_tall_for_claude_becomes_a_note() {
    let look = Reply::new().thinking("Hm.").call("screenshot", json!({}));
    let rig = Rig::new(Protocol::Claude, [look, says("Too tall."), says("Hello.")]);
    let screenshot = FunctionTool::raw("screenshot", "Takes one.", no_input(), |_, _| async {
        Ok(image(1280, 9000))
    });
    let session = open(rig.builder().tool(screenshot)).await;
    finish(session.stream("Look")).await;
    assert!(rig.mock.last().results()[0].contains("1280x9000 pixels"));
    assert_eq!(finish(session.stream("Hello")).await.text, "Hello.");
    let history = session.history().await.unwrap();
    let stored = history.get(2).unwrap().tool_results().next().unwrap();
    assert_eq!(stored.content, [image(1280, 9000)]);
}

#[tokio::test]
async fn an_image_beyond_the_limits_is_an_error_in_a_new_prompt_and_a_note_in_an_earlier_one() {
    let mut heavy = png(100, 100);
    heavy.resize(8 << 20, 0);
    let gif = Block::image_data("image/gif", *b"GIF89a\x41\x1f\x01\0\0\0\0");
    let bitmap = Block::image_data("image/bmp", [1].as_slice());
    for (protocol, block, words) in [
        (Protocol::Claude, image(8001, 1), "8001x1 pixels"),
        (Protocol::Claude, gif, "8001x1 pixels"),
        (Protocol::Claude, Block::image_data("image/png", heavy), "8388608 bytes"),
        (Protocol::Claude, bitmap.clone(), "image/bmp"),
        (Protocol::Responses, bitmap.clone(), "image/bmp"),
        (Protocol::Chat, bitmap, "image/bmp"),
    ] {
        let (rig, history) = (agreeable(protocol), earlier(block));
        let provider = rig.backend.provider();
        let error = send(&provider, "test-model", &history[..1]).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.message().contains(words),
            "{error}"
        );
        send(&provider, "test-model", &history).await.unwrap();
        let body = &rig.mock.last().body;
        assert!(body.contains("was left out") && body.contains(words), "{body}");
    }
}

#[tokio::test]
async fn claude_is_told_the_type_that_an_images_bytes_show() {
    let rig = agreeable(Protocol::Claude);
    let mislabelled = Block::image_data("image/jpeg", png(8000, 8000));
    send(&rig.backend.provider(), "test-model", &earlier(mislabelled)).await.unwrap();
    assert_eq!(rig.mock.last().messages()[0]["content"][1]["source"]["media_type"], "image/png");
}

/// Takes one screenshot of each width in a turn. For each request after the first, it gives the
/// number of images, whether the newest is among them, and whether it extends the request before.
async fn screenshots(model: &'static str, widths: Vec<u32>) -> Vec<(usize, bool, bool)> {
    let shoot = |width| Reply::new().thinking("Hm.").call("screenshot", json!({"width": width}));
    let replies = widths.iter().map(shoot).chain([says("Done.")]);
    let rig = Rig::new(Protocol::Claude, replies).model(model);
    let schema = json!({"type": "object", "properties": {"width": {"type": "integer"}}});
    let screenshot = FunctionTool::raw("screenshot", "Takes one.", schema, |input, _| async move {
        Ok(image(input["width"].as_u64().unwrap().try_into().unwrap(), 900))
    });
    let query = Query::new("Go").options(QueryOptions::new().max_turns(200));
    finish(
        rig.builder().compaction(Compaction::off()).tool(screenshot).build().unwrap().stream(query),
    )
    .await;
    let is_image = r#""type":"image""#;
    let requests = rig.mock.requests();
    let steps = requests.windows(2).map(|pair| {
        let newest = pair[1].messages().last().unwrap().to_string().contains(is_image);
        (pair[1].body.matches(is_image).count(), newest, pair[1].extends(&pair[0]))
    });
    steps.collect()
}

#[tokio::test]
async fn among_many_large_images_the_newest_are_sent_and_the_cache_is_seldom_lost() {
    let steps = screenshots("claude-sonnet-5-6", vec![2880; 35]).await;
    let counts: Vec<_> = steps.iter().map(|(count, ..)| *count).collect();
    assert_eq!(counts, (1..=20).chain(10..=20).chain(10..=13).collect::<Vec<_>>());
    assert!(steps.iter().all(|(_, newest, _)| *newest));
    assert_eq!(steps.iter().filter(|(.., extends)| !extends).count(), 2);
}

#[tokio::test]
async fn among_many_small_images_only_a_large_one_is_left_out() {
    let widths = [vec![2001], vec![2000; 21], vec![2001, 2000]].concat();
    let steps = screenshots("claude-sonnet-5-6", widths).await;
    let expected = [
        (20, true, true),
        (20, true, false),
        (21, true, true),
        (21, false, true),
        (22, true, true),
    ];
    assert_eq!(steps[19..], expected);
}

#[tokio::test]
async fn a_request_never_has_more_images_than_the_model_takes() {
    let steps = screenshots("claude-haiku-4-5", vec![100; 102]).await;
    assert_eq!(steps[99..], [(100, true, true), (50, true, false), (51, true, true)]);

    let rig = agreeable(Protocol::Claude);
    for (width, count, sent) in [(2001, 25, 20), (100, 601, 600)] {
        let prompt = (0..count).fold(Message::user("See."), |all, _| all.with(image(width, 1)));
        send(&rig.backend.provider(), "test-model", &[prompt]).await.unwrap();
        assert_eq!(rig.mock.last().body.matches("was left out").count(), count - sent);
    }
}

/// The part that follows the text of an earlier prompt with `block`.
async fn chat_part(server: Server, dialect: Dialect, block: Block) -> Value {
    let mock = Options::default().dialect(dialect).script([says("Fine.")]);
    let chat = OpenAiChat::builder().base_url(mock.url()).api_key(KEY).server(server);
    send(&chat.build().unwrap(), "test-model", &earlier(block)).await.unwrap();
    mock.last().messages()[0]["content"][1].clone()
}

#[tokio::test]
async fn a_pdf_takes_each_servers_form() {
    let (url, data) = ("https://example.com/a.pdf", "data:application/pdf;base64,JVBERi0xLjcK");
    for (block, url) in [(Block::pdf_data(PDF), data), (Block::pdf_url(url), url)] {
        let part = chat_part(Server::mistral(), Dialect::Mistral, block).await;
        assert_eq!(part, json!({"type": "document_url", "document_url": url}));
    }
    let part = chat_part(Server::gemini(), Dialect::Gemini, Block::pdf_data(PDF)).await;
    assert_eq!(part, json!({"type": "image_url", "image_url": {"url": data}}));
    let part = chat_part(Server::groq(), Dialect::Groq, Block::pdf_data(PDF)).await;
    assert!(part["text"].as_str().unwrap().contains("takes no pdfs"), "{part}");
}

#[tokio::test]
async fn ollama_gets_a_note_for_a_gif_or_an_image_url() {
    for (block, words) in [
        (Block::image_data("image/gif", *b"GIF89a"), "takes no gifs"),
        (Block::image_url("https://example.com/a.png"), "takes no image_urls"),
        (image(10, 10), "data:image/png"),
    ] {
        let part = chat_part(Server::ollama(), Dialect::OpenAi, block).await;
        assert!(part.to_string().contains(words), "{part}");
    }
}
