//! Ids, bad lines, encodings, and bad schemas and options.

use std::fs;

use serde_json::{Value, json};

use crate::{
    job::{Job, SCHEMA, all, documents, echo, outcomes, parse},
    process::{assert_has, run, saved_forms},
};

fn with_ids(ids: &[&str]) -> String {
    ids.iter().map(|id| format!("{{\"text\": \"x\", \"more\": [1], \"id\": {id} }}\n")).collect()
}

#[test]
fn ids_of_every_type_are_kept_exactly_and_known_again() {
    let deep = "[".repeat(5000) + &"]".repeat(5000);
    let mut ids = vec!["1", "1.0", r#""1""#, "1e999", "-0", "true", r#""""#, r#""caf\u00e9""#];
    ids.extend(["123456789012345678901234567890", "123456789012345678901234567891"]);
    ids.extend([r#"["a", 0.10]"#, r#"{"z": 1, "a": null}"#, r#""\ud800""#, &deep]);
    let job = Job::new(echo);
    for _ in 0..2 {
        job.run("--output out --concurrency 1", with_ids(&ids)).with_status(0);
        assert_eq!(job.output().lines().count(), ids.len());
        for (line, id) in job.output().lines().zip(&ids) {
            assert!(line.starts_with(&format!(r#"{{"id":{id},"value":"#)), "{line}");
        }
        assert_eq!(job.sent().len(), ids.len());
    }
}

#[test]
fn spacing_escapes_and_key_order_make_no_new_id() {
    let job = Job::new(echo);
    let ids = [r#""é""#, r#""\u00e9""#, r#"{"a":[1,2],"b":3}"#, r#"{"b": 3, "a": [1, 2]}"#];
    let lines = parse(&job.run("--concurrency 1", with_ids(&ids)).with_status(1).stdout);
    assert_has(&lines[1].to_string(), "line 2: its id repeats that of line 1");
    assert_has(&lines[3].to_string(), "line 4: its id repeats that of line 3");
    assert_eq!(job.sent().len(), 2);
}

#[test]
fn a_bad_line_gets_an_error_with_its_number_and_the_rest_go_on() {
    let long = format!(r#"{{"id":"long","text":"{}"}}"#, "a".repeat(16 << 20));
    let bad: [(&[u8], Value, &str); 16] = [
        (b"plain words", Value::Null, "not a JSON object"),
        (br#"[1,"text"]"#, Value::Null, "not a JSON object"),
        (br#"{"id":"cut","text":"ab"#, json!("cut"), "not a JSON object"),
        (br#"{"id":"two","text":"a"}{"id":9,"text":"b"}"#, json!("two"), "trailing characters"),
        (br#"{"id":"twice","text":"a","text":"b"}"#, json!("twice"), "a second `text`"),
        (br#"{"text":"a"}"#, Value::Null, "`id` is missing"),
        (br#"{"id":null,"text":"a"}"#, Value::Null, "`id` is missing or null"),
        (br#"{"id":"none"}"#, json!("none"), "`text` is missing"),
        (br#"{"id":"number","text":5}"#, json!("number"), "not a string"),
        (br#"{"id":"empty","text":""}"#, json!("empty"), "`text` is empty"),
        (br#"{"id":"blank","text":" \n"}"#, json!("blank"), "`text` is empty"),
        (br#"{"id":"half","text":"\ud83d"}"#, json!("half"), "surrogate"),
        (br#"{"id":0,"text":"again"}"#, json!(0), "repeats that of line 1"),
        (b"{\"id\":\"latin\",\"text\":\"caf\xe9\"}", json!("latin"), "byte 26 is not UTF-8"),
        (long.as_bytes(), json!("long"), "longer than 16 MiB"),
        // A bad line does not use up its id.
        (br#"{"id":1}"#, json!(1), "`text` is missing"),
    ];
    let mut input = (documents(0..1) + "\r\n").into_bytes();
    for (line, ..) in &bad {
        input.extend([line, &b"\r\n"[..]].concat());
    }
    input.extend(documents(1..2).bytes());

    let job = Job::new(echo);
    let lines = parse(&job.run("--concurrency 1", input).with_status(1).stdout);
    assert_eq!(lines.len(), bad.len() + 2);
    for (index, (_, id, fault)) in bad.iter().enumerate() {
        let line = &lines[index + 1];
        let message = line["error"]["message"].as_str().unwrap();
        assert!(message.starts_with(&format!("line {}: ", index + 3)), "{message}");
        assert_has(message, fault);
        let kind = if id == "long" { "limit_exceeded" } else { "invalid_request" };
        assert_eq!(*line, json!({"id": id, "error": {"kind": kind, "message": message}}));
    }
    assert_eq!(job.sent(), ["text 0", "text 1"]);
}

#[test]
fn schema_and_input_read_the_same_however_they_were_saved() {
    let input = "{\"id\":\"é\",\"text\":\"Grüße 🌍\\nzwei\"}\n\nbad\n{\"id\":2,\"text\":\"b\"}\n";
    let job = Job::new(echo);
    let clean = job.run("--concurrency 1", input).with_status(1).stdout;
    assert_eq!(parse(&clean)[0]["value"]["said"], "Grüße 🌍\nzwei");
    assert_has(&clean, "line 3: ");
    let format = job.mock.last().json["response_format"].clone();
    assert_has(&format.to_string(), "Café");
    for (schema, input) in saved_forms(SCHEMA).into_iter().zip(saved_forms(input)) {
        fs::write(job.path("schema.json"), schema).unwrap();
        assert_eq!(job.run("--concurrency 1", input).stdout, clean);
        assert_eq!(job.mock.last().json["response_format"], format);
    }
}

#[test]
fn files_with_marks_can_be_joined() {
    let input = format!("\u{feff}{}\u{feff}{}", documents(0..2), documents(2..4));
    assert_eq!(outcomes(&Job::new(echo).run("", input).stdout), all(0..4, "value"));
}

#[test]
fn a_bad_schema_or_option_is_named_before_anything_is_sent_or_written() {
    let job = Job::new(echo);
    let refused = |arguments: &str, fault: &str| {
        let ended = job.run(&format!("--output out {arguments}"), documents(0..1)).with_status(2);
        assert_has(&ended.stderr, fault);
    };
    refused("--concurrency 0", "--concurrency");
    refused("--cap-money 5", "--input-price");
    refused("--cap-money NaN --input-price 1 --output-price 1", "must be finite");
    for (schema, fault) in [
        ("", "schema.json: it is not JSON"),
        ("{\n\"type\": }", "line 2"),
        ("[]", "describes no value"),
        (r#"{"vendor":"string"}"#, "describes no value"),
        (r#"{"type":"thing"}"#, "not valid"),
    ] {
        fs::write(job.path("schema.json"), schema).unwrap();
        refused("", fault);
    }
    fs::remove_file(job.path("schema.json")).unwrap();
    refused("", "cannot use the schema schema.json");
    assert!(job.mock.connections() == 0 && !job.path("out").exists());
}

#[test]
fn dot_env_is_read() {
    let job = Job::new(echo);
    fs::write(job.path(".env"), "AGENTKIT_MODEL=from-file\n").unwrap();
    run(job.command("").env_remove("AGENTKIT_MODEL"), documents(0..1)).with_status(0);
    assert_eq!(job.mock.last().model(), "from-file");
}
