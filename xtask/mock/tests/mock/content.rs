//! What the server makes of a request's images and flagged text.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use agentkit_mock::{Dialect, FLAGGED, Mock, Protocol, Reply, Request, check, damaged_png, png};
use serde_json::{Value, json};

/// Base64 of `png(8000, 2000)`, `png(2000, 2000)`, `png(1280, 8001)` and `damaged_png()`.
const WIDE: &str = "iVBORw0KGgoAAAANSUhEUgAAH0AAAAfQCAIAAAA=";
const SMALL: &str = "iVBORw0KGgoAAAANSUhEUgAAB9AAAAfQCAIAAAA=";
const TALL: &str = "iVBORw0KGgoAAAANSUhEUgAABQAAAB9BCAIAAAA=";
const DAMAGED: &str = "iVBORw0KGgoAAAANSUhEUgAAAGQAAABkAAAAAAA=";

fn asking(protocol: Protocol, model: &str, content: Value) -> Value {
    let messages = json!([{"role": "user", "content": content}]);
    match protocol {
        Protocol::Responses => json!({"model": model, "stream": true, "input": messages}),
        _ => json!({"model": model, "stream": true, "max_tokens": 9, "messages": messages}),
    }
}

fn complaint(protocol: Protocol, model: &str, content: Value) -> Option<String> {
    let request = Request::new(protocol, asking(protocol, model, content));
    check(&request, Dialect::OpenAi).err().map(|violation| violation.message)
}

#[test]
fn test_images_have_the_header_of_a_png() {
    assert_eq!(png(1280, 8001)[12..25], *b"IHDR\0\0\x05\0\0\0\x1f\x41\x08");
    assert_eq!(damaged_png()[16..25], *b"\0\0\0\x64\0\0\0\x64\0");
}

#[test]
fn claude_limits_the_size_and_number_of_images() {
    let image = |media: &str, data: &str| {
        let source = json!({"type": "base64", "media_type": media, "data": data});
        json!({"type": "image", "source": source})
    };
    let after_small = |count, data| -> Value {
        let images = vec![image("image/png", SMALL); count].into_iter();
        images.chain([image("image/png", data)]).collect()
    };
    let heavy = "A".repeat((10 << 20) + 4);
    for (model, content, words) in [
        ("test-model", after_small(19, WIDE), None),
        ("test-model", after_small(20, WIDE), Some("many-image requests: 2000 pixels")),
        ("test-model", after_small(0, TALL), Some("max allowed size: 8000 pixels")),
        ("test-model", after_small(0, DAMAGED), Some("Could not process image")),
        ("test-model", after_small(0, &heavy), Some("10 MB maximum")),
        ("test-model", json!([image("image/jpeg", SMALL)]), Some("appears to be a image/png")),
        ("test-model", after_small(599, SMALL), None),
        ("test-model", after_small(600, SMALL), Some("601 images > 600")),
        ("claude-haiku-4-5", after_small(100, SMALL), Some("101 images > 100")),
    ] {
        match (complaint(Protocol::Claude, model, content), words) {
            (Some(said), Some(words)) => assert!(said.contains(words), "{said}"),
            (said, words) => assert_eq!(said.as_deref(), words),
        }
    }
}

#[test]
fn openai_refuses_an_image_that_it_cannot_decode() {
    for (data, refused) in [(TALL, false), (DAMAGED, true)] {
        let url = format!("data:image/png;base64,{data}");
        for (protocol, part) in [
            (Protocol::Responses, json!({"type": "input_image", "image_url": url})),
            (Protocol::Chat, json!({"type": "image_url", "image_url": {"url": url}})),
        ] {
            assert_eq!(complaint(protocol, "test-model", json!([part])).is_some(), refused);
        }
    }
}

/// The whole HTTP response to a prompt.
fn answer(mock: &Mock, protocol: Protocol, prompt: &str) -> String {
    let body = asking(protocol, "test-model", prompt.into()).to_string();
    let mut socket = TcpStream::connect(mock.address()).unwrap();
    let headers = format!("anthropic-version: 2023-06-01\r\ncontent-length: {}", body.len());
    let head = format!("POST {} HTTP/1.1\r\nhost: mock\r\nconnection: close", protocol.path());
    write!(socket, "{head}\r\n{headers}\r\n\r\n{body}").unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn a_request_is_refused_as_long_as_it_holds_flagged_text() {
    let mock = Mock::answer(|_| Reply::new().text("Gladly."));
    for protocol in Protocol::ALL {
        let refused = answer(&mock, protocol, &format!("Earlier: {FLAGGED}. Hello"));
        assert!(refused.contains("refusal") && !refused.contains("Gladly."), "{refused}");
        assert!(answer(&mock, protocol, "Hello").contains("Gladly."));
    }
    mock.assert_valid();
}

#[test]
fn claude_answers_a_request_of_over_32_megabytes_with_a_413() {
    let mock = Mock::answer(|_| Reply::new().text("Gladly."));
    let response = answer(&mock, Protocol::Claude, &"x".repeat(32_000_000));
    assert!(response.starts_with("HTTP/1.1 413") && response.contains("request_too_large"));
    assert!(answer(&mock, Protocol::Claude, &"x".repeat(31_999_000)).contains("Gladly."));
    mock.assert_valid();
}
