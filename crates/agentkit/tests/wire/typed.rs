//! Typed output and strict tools, in each protocol's subset of JSON Schema.

use std::collections::BTreeMap;

use agentkit::{ErrorKind, FunctionTool, Value, json};
use agentkit_mock::{Dialect, Options, Protocol, Reply, Request, Stop};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::rig::{Rig, echoes, finish, says};

on_each_protocol!(
    output_follows_tools_and_keeps_its_field_order,
    output_that_does_not_fit_is_asked_for_again,
    a_cut_or_refused_output_is_an_error,
    a_strict_tool_has_a_schema_that_the_vendor_takes,
    types_beyond_strict_mode_are_never_narrowed,
    a_tagged_enum_and_a_nullable_choice_are_strict,
);

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
struct Verdict {
    reasoning: String,
    answer: u8,
    /// Where it happened.
    place: Place,
    note: Option<String>,
    shape: Shape,
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
struct Place {
    #[schemars(length(min = 1))]
    city: String,
    #[serde(default)]
    floor: u32,
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
enum Shape {
    /// No size.
    Point,
    Circle {
        radius: f64,
    },
    Path(Vec<Place>),
}

fn verdict() -> (Value, Verdict) {
    let json = json!({"reasoning": "So.", "answer": 7, "place": {"city": "Oslo", "floor": 2},
        "note": null, "shape": {"Circle": {"radius": 1.5}}});
    (json.clone(), serde_json::from_value(json).unwrap())
}

/// The output schema, and whether the server is told to enforce it.
fn output_schema(request: &Request) -> (&Value, bool) {
    let format = match request.protocol {
        Protocol::Claude => &request.json["output_config"]["format"],
        Protocol::Responses => &request.json["text"]["format"],
        Protocol::Chat => &request.json["response_format"]["json_schema"],
    };
    let always = request.protocol == Protocol::Claude && !format.is_null();
    (&format["schema"], always || format["strict"] == true)
}

fn rig(protocol: Protocol, replies: impl IntoIterator<Item = Reply>) -> Rig {
    let rig = Rig::new(protocol, replies);
    if protocol == Protocol::Chat { rig.model("gpt-5.2") } else { rig }
}

async fn output_follows_tools_and_keeps_its_field_order(protocol: Protocol) {
    let (json, expected) = verdict();
    let rig = rig(protocol, [echoes("a"), Reply::new().thinking("Hm.").text(json.to_string())]);
    assert_eq!(rig.agent().stream("Go").output::<Verdict>().await.unwrap().value, expected);
    for request in rig.mock.requests() {
        let (schema, strict) = output_schema(&request);
        let names: Vec<_> = schema["properties"].as_object().unwrap().keys().collect();
        assert_eq!(names, ["reasoning", "answer", "place", "note", "shape"]);
        assert!(strict && request.body.contains("Where it happened."));
        assert!(schema["properties"]["note"].to_string().contains("null"));
    }
}

async fn output_that_does_not_fit_is_asked_for_again(protocol: Protocol) {
    let (json, expected) = verdict();
    let too_large = json.to_string().replace(":7", ":700");
    let thought = |text: &str| Reply::new().thinking("Hm.").text(text);
    let replies = [thought("Seven."), thought(&too_large), thought(&json.to_string()), says("Ok.")];
    let rig = rig(protocol, replies);
    assert_eq!(rig.session().await.stream("Go").output::<Verdict>().await.unwrap().value, expected);
    assert!(rig.mock.last().prompt().contains("answer"), "the model is told which field");
    finish(rig.session().await.stream("Thanks")).await;
    assert!(output_schema(&rig.mock.last()).0.is_null());
}

async fn a_cut_or_refused_output_is_an_error(protocol: Protocol) {
    for (stop, kind) in
        [(Stop::MaxTokens, ErrorKind::InvalidOutput), (Stop::Refusal, ErrorKind::Refused)]
    {
        let rig = rig(protocol, [says("{\"reasoning\":").stop(stop)]);
        let error = rig.session().await.stream("Go").output::<Verdict>().await.unwrap_err();
        assert_eq!((error.kind(), error.raw_output()), (kind, Some("{\"reasoning\":")));
        assert!(rig.session().await.history().await.unwrap().is_empty());
    }
}

async fn a_strict_tool_has_a_schema_that_the_vendor_takes(protocol: Protocol) {
    let (mut input, _) = verdict();
    if protocol != Protocol::Claude {
        // Strict mode makes the model write a null where it would leave a field out.
        input["place"]["floor"] = Value::Null;
    }
    let rig = rig(protocol, [Reply::new().call("judge", input), says("Done.")]);
    let judge = FunctionTool::typed("judge", "Judges.", |verdict: Verdict, _| async move {
        Ok(verdict.place.city)
    });
    finish(rig.builder().tool(judge.strict()).build().unwrap().stream("Go")).await;
    let request = rig.mock.last();
    assert_eq!(request.results(), ["Oslo"]);
    let strict = |index: usize| {
        let tool = &request.json["tools"][index];
        tool.get("function").unwrap_or(tool)["strict"].as_bool()
    };
    assert_eq!(strict(2), Some(true));
    // Responses takes a missing `strict` as true.
    assert!(!strict(0).unwrap_or(protocol == Protocol::Responses));
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
struct Tree {
    children: Vec<Tree>,
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
struct Open<T> {
    inner: T,
}

/// Either `answer` comes through as `T`, or the turn is refused before any request.
async fn comes_through<T>(protocol: Protocol, answer: Value, may_be_strict: bool)
where
    T: serde::de::DeserializeOwned + JsonSchema + PartialEq + std::fmt::Debug + 'static,
{
    let answer = json!({"inner": answer});
    let rig = rig(protocol, [says(&answer.to_string())]);
    match rig.agent().stream("Go").output::<Open<T>>().await {
        Ok(output) => {
            assert_eq!(output.value, serde_json::from_value(answer).unwrap());
            let request = rig.mock.last();
            assert!(may_be_strict || !output_schema(&request).1, "narrowed: {}", request.body);
            assert!(request.body.contains("inner"), "the model is shown the schema");
        }
        Err(error) => assert_eq!(rig.request_count(), 0, "{error}"),
    }
}

async fn types_beyond_strict_mode_are_never_narrowed(protocol: Protocol) {
    comes_through::<BTreeMap<String, u8>>(protocol, json!({"a": 1}), false).await;
    comes_through::<Value>(protocol, json!({"any": ["thing"]}), false).await;
    comes_through::<(u8, String)>(protocol, json!([1, "a"]), true).await;
    comes_through::<std::collections::BTreeSet<char>>(protocol, json!(["a"]), true).await;
    comes_through::<Tree>(protocol, json!({"children": [{"children": []}]}), true).await;
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(tag = "kind")]
enum Document {
    Invoice(Invoice),
    Other,
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
struct Invoice {
    state: Option<State>,
    #[serde(default)]
    reminders: u8,
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[schemars(inline)]
enum State {
    Paid,
    Due,
}

async fn a_tagged_enum_and_a_nullable_choice_are_strict(protocol: Protocol) {
    let mut answer = json!({"inner": {"kind": "Invoice", "state": "Due"}});
    if protocol != Protocol::Claude {
        answer["inner"]["reminders"] = Value::Null;
    }
    let rig = rig(protocol, [says(&answer.to_string())]);
    let output = rig.agent().stream("Go").output::<Open<Document>>().await.unwrap();
    let invoice = Invoice { state: Some(State::Due), reminders: 0 };
    assert_eq!(output.value.inner, Document::Invoice(invoice));
    let request = rig.mock.last();
    let (schema, strict) = output_schema(&request);
    let fields = schema["$defs"]["Document"]["anyOf"][0]["properties"].as_object().unwrap();
    assert_eq!(fields.keys().collect::<Vec<_>>(), ["kind", "state", "reminders"]);
    assert!(strict);
}

#[tokio::test]
async fn a_server_without_schemas_is_shown_the_schema() {
    let (json, expected) = verdict();
    let mock = Options::default().dialect(Dialect::DeepSeek).script([says(&json.to_string())]);
    let mut rig = Rig::on(Protocol::Chat, mock);
    rig.backend.dialect = Dialect::DeepSeek;
    assert_eq!(rig.agent().stream("Go").output::<Verdict>().await.unwrap().value, expected);
    assert!(rig.mock.last().body.contains("Where it happened."));
}
