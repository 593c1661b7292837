//! A program written against release 0.1.0 still sends the same requests, byte for byte.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

mod session;

use std::fs;

use agentkit::Value;
use agentkit_mock::{Mock, Reply};

#[tokio::test]
async fn a_session_sends_the_bytes_that_the_release_sent() {
    for backend in session::BACKENDS {
        let lines = |part| -> Vec<String> {
            let text = fs::read_to_string(session::fixture(backend, part)).unwrap();
            text.lines().map(Into::into).collect()
        };
        let reply = |line: String| Reply::raw(200, serde_json::from_str::<String>(&line).unwrap());
        let mock = Mock::script(lines("replies").into_iter().map(reply));
        let (sent, released) = (session::run(backend, &mock).await, lines("requests"));
        assert_eq!(sent.len(), released.len(), "{backend}");

        // The cache key is a hash whose function is no promise. It only has to stay the same.
        let (key, released_key) = (cache_key(&sent[0]), cache_key(&released[0]));
        for (index, (sent, released)) in sent.iter().zip(&released).enumerate() {
            assert_eq!(cache_key(sent), key, "{backend}, request {index}");
            let expected = match released_key.as_ref().zip(key.as_ref()) {
                Some((released_key, key)) => released.replace(released_key, key),
                None => released.clone(),
            };
            assert_eq!(*sent, expected, "{backend}, request {index}");
        }
    }
}

fn cache_key(body: &str) -> Option<String> {
    let body: Value = serde_json::from_str(body).unwrap();
    body["prompt_cache_key"].as_str().filter(|key| !key.is_empty()).map(Into::into)
}
