//! On every model, an option is either sent in a form that the vendor takes, or refused by name
//! before any request.

use agentkit::{Effort, Query, QueryOptions, ToolChoice, Value, json};
use agentkit_mock::{Mock, Protocol, Request};

use crate::rig::{Rig, finish, says};

on_each_protocol!(
    nothing_is_sent_that_was_not_asked_for,
    no_option_is_dropped_or_sent_in_vain,
    vendor_options_reach_their_own_provider_only,
);

fn models(protocol: Protocol) -> Vec<&'static str> {
    let names = match protocol {
        Protocol::Claude => {
            "claude-opus-5-6 claude-sonnet-5-6 claude-fable-5-2 claude-opus-5-5 claude-sonnet-5-5 \
             claude-haiku-5-5 claude-fable-5 claude-opus-5 claude-sonnet-5 claude-opus-4-8 \
             claude-opus-4-7 claude-sonnet-4-6 claude-opus-4-5 claude-haiku-4-5-20251001"
        }
        Protocol::Responses => {
            "gpt-6.3-astra gpt-6.2-sol gpt-6.1-terra gpt-6-luna gpt-5.6-sol gpt-5.5 gpt-5.4 gpt-5.2 \
             gpt-5-mini o3 gpt-4.1 gpt-4o"
        }
        Protocol::Chat => {
            "gpt-6.1-terra gpt-6-luna gpt-5.6-sol gpt-5.4 gpt-5.2 gpt-5-mini o3 gpt-4o"
        }
    };
    names.split(' ').collect()
}

async fn nothing_is_sent_that_was_not_asked_for(protocol: Protocol) {
    let rig = Rig::new(protocol, [says("Hi")]).model("model-of-next-year");
    rig.succeeds().await;
    let request = rig.mock.last();
    let asked =
        "temperature top_p thinking output_config reasoning reasoning_effort tool_choice stop";
    for field in asked.split(' ') {
        assert_eq!(request.json.get(field), None, "{field}");
    }
    assert!(request.json.as_object().unwrap().values().all(|value| !value.is_null()));
}

/// An option: its name, how to set it, and whether a request holds it.
struct Case {
    name: &'static str,
    set: Box<dyn Fn(QueryOptions) -> QueryOptions>,
    is_in: Box<dyn Fn(&Request) -> bool>,
}

/// `expected` must stand at one of the space-separated `pointers`.
fn case(
    name: &'static str,
    set: impl Fn(QueryOptions) -> QueryOptions + 'static,
    pointers: &'static str,
    expected: Value,
) -> Case {
    let is_in = move |request: &Request| {
        pointers.split(' ').any(|pointer| request.json.pointer(pointer) == Some(&expected))
    };
    Case { name, set: Box::new(set), is_in: Box::new(is_in) }
}

fn cases() -> Vec<Case> {
    let limit = "/max_tokens /max_output_tokens /max_completion_tokens";
    let mut cases = vec![
        case("temperature", |all| all.temperature(0.3), "/temperature", json!(0.3)),
        case("temperature", |all| all.temperature(1.5), "/temperature", json!(1.5)),
        case("temperature", |all| all.temperature(2.5), "/temperature", json!(2.5)),
        case("max_tokens", |all| all.max_tokens(5), limit, json!(5)),
        case("max_tokens", |all| all.max_tokens(2000), limit, json!(2000)),
        case("max_tokens", |all| all.max_tokens(100_000), limit, json!(100_000)),
        case("budget_tokens", |all| all.budget_tokens(500), "/thinking/budget_tokens", json!(500)),
        case(
            "budget_tokens",
            |all| all.budget_tokens(40_000),
            "/thinking/budget_tokens",
            json!(40_000),
        ),
        case(
            "stop_sequences",
            |all| all.stop_sequences(["END"]),
            "/stop/0 /stop_sequences/0",
            json!("END"),
        ),
        case(
            "tool_choice",
            |all| all.tool_choice(ToolChoice::None),
            "/tool_choice /tool_choice/type",
            json!("none"),
        ),
        Case {
            name: "tool_choice",
            set: Box::new(|all| all.tool_choice(ToolChoice::Required)),
            is_in: Box::new(Request::forces_tool),
        },
        // A model that does not reason unless asked needs no word to stop it.
        Case {
            name: "effort",
            set: Box::new(|all| all.effort(Effort::None)),
            is_in: Box::new(|request| !request.body.contains("adaptive")),
        },
    ];
    for effort in [Effort::Minimal, Effort::Low, Effort::XHigh, Effort::Max] {
        let pointers = "/output_config/effort /reasoning/effort /reasoning_effort";
        cases.push(case("effort", move |all| all.effort(effort), pointers, effort.as_str().into()));
    }
    cases
}

async fn no_option_is_dropped_or_sent_in_vain(protocol: Protocol) {
    let rig = Rig::on(protocol, Mock::answer(|_| says("Hi"))).model(models(protocol)[0]);
    let (agent, cases) = (rig.agent(), cases());
    let pairs = cases
        .iter()
        .flat_map(|a| cases.iter().filter(|b| a.name < b.name).map(move |b| vec![a, b]));
    let sets: Vec<_> = cases.iter().map(|case| vec![case]).chain(pairs).collect();
    for model in models(protocol) {
        let plain = QueryOptions::new().model(model);
        finish(agent.stream(Query::new("Go").options(plain.clone()))).await;
        for set in &sets {
            let options = set.iter().fold(plain.clone(), |options, case| (case.set)(options));
            let sent = rig.request_count();
            match agent.stream(Query::new("Go").options(options.clone())).finish().await {
                Ok(_) => {
                    let request = rig.mock.last();
                    assert!(
                        set.iter().all(|case| (case.is_in)(&request)),
                        "{options:?}: {}",
                        request.body
                    );
                }
                Err(error) => {
                    assert_eq!(rig.request_count(), sent, "{options:?}: {error}");
                    assert!(
                        set.iter().any(|case| error.message().contains(case.name)),
                        "{options:?}: {error}"
                    );
                }
            }
        }
    }
}

#[tokio::test]
async fn options_work_where_the_model_takes_them() {
    let all = QueryOptions::new;
    for (protocol, model, options) in [
        (Protocol::Claude, "claude-sonnet-5-6", all().effort(Effort::Max)),
        (Protocol::Claude, "claude-sonnet-5", all().effort(Effort::None)),
        (Protocol::Claude, "claude-sonnet-4-6", all().temperature(0.3).stop_sequences(["END"])),
        (Protocol::Claude, "claude-haiku-4-5", all().budget_tokens(40_000)),
        (Protocol::Responses, "gpt-6.2-sol", all().effort(Effort::Max)),
        (Protocol::Responses, "gpt-5.2", all().temperature(1.5).max_tokens(16)),
        (Protocol::Chat, "gpt-5-mini", all().effort(Effort::Minimal).max_tokens(5)),
        (Protocol::Chat, "gpt-4o", all().temperature(1.5).stop_sequences(["END"])),
    ] {
        let rig = Rig::new(protocol, [says("Hi")]).model(model);
        finish(rig.agent().stream(Query::new("Go").options(options))).await;
    }
}

async fn vendor_options_reach_their_own_provider_only(protocol: Protocol) {
    let options = Protocol::ALL.iter().fold(QueryOptions::new(), |options, each| {
        options.vendor(each.backend(), json!({"metadata": {"user_id": each.backend()}}))
    });
    let rig = Rig::new(protocol, [says("Hi")]);
    finish(rig.agent().stream(Query::new("Go").options(options))).await;
    assert_eq!(rig.mock.last().json["metadata"], json!({"user_id": protocol.backend()}));
}
