use std::sync::LazyLock;

use opentelemetry::trace::{SpanKind, Status, TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use tracing::Instrument;
use tracing_subscriber::{layer::SubscriberExt, util::SubscriberInitExt};

use crate::support::*;

// Global, because `tracing` caches across threads whether anyone listens to a span.
static EXPORTER: LazyLock<InMemorySpanExporter> = LazyLock::new(|| {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    tracing_subscriber::registry()
        .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("test")))
        .init();
    exporter
});

/// The spans of a turn with a sub-agent whose tool fails, under a root span of this name.
async fn trace(root_name: &str, content: bool) -> Vec<SpanData> {
    LazyLock::force(&EXPORTER);
    let fails = tool("look", |_, _| async { Err(ToolError::new("secret failure")) });
    let helper =
        builder(&stepper(&["look"])).name("helper").model("small").tool(fails).build().unwrap();
    let provider = script([
        Say::tool_call("helper", json!({"prompt": "secret task"})),
        Say::text("secret answer").usage(Usage::new(7, 3)),
    ]);
    let lead = builder(&provider)
        .name("lead")
        .model("big")
        .instructions("secret rules")
        .trace_content(content);
    let session = lead.tool(agent_tool(helper, "")).build().unwrap().default_session();
    let query = Query::new("secret prompt")
        .options(QueryOptions::new().tag("tenant", "acme").max_tokens(50));
    session
        .stream(query)
        .finish()
        .instrument(tracing::info_span!("root", otel.name = root_name))
        .await
        .unwrap();

    let all = EXPORTER.get_finished_spans().unwrap();
    let id = all.iter().find(|span| span.name == root_name).unwrap().span_context.trace_id();
    all.into_iter().filter(|span| span.span_context.trace_id() == id).collect()
}

fn attribute(span: &SpanData, name: &str) -> Option<opentelemetry::Value> {
    span.attributes.iter().rfind(|pair| pair.key.as_str() == name).map(|pair| pair.value.clone())
}

fn path(spans: &[SpanData], span: &SpanData) -> String {
    let parent = spans.iter().find(|parent| parent.span_context.span_id() == span.parent_span_id);
    parent.map_or(String::new(), |parent| format!("{}/{}", path(spans, parent), span.name))
}

#[tokio::test]
async fn spans_nest_through_sub_agents_with_the_genai_names_and_no_content() {
    let spans = trace("plain", false).await;
    let sub = "/invoke_agent lead/execute_tool helper/invoke_agent helper";
    let expected = [
        "/invoke_agent lead/chat big".to_owned(),
        format!("{sub}/chat small"),
        format!("{sub}/execute_tool look"),
        format!("{sub}/chat small"),
        sub.to_owned(),
        "/invoke_agent lead/execute_tool helper".to_owned(),
        "/invoke_agent lead/chat big".to_owned(),
        "/invoke_agent lead".to_owned(),
        String::new(),
    ];
    assert_eq!(spans.iter().map(|span| path(&spans, span)).collect::<Vec<_>>(), expected);
    for (at, name, value) in [
        (6, "gen_ai.operation.name", "chat".into()),
        (6, "gen_ai.provider.name", "scripted".into()),
        (6, "gen_ai.request.model", "big".into()),
        (6, "gen_ai.request.max_tokens", 50.into()),
        (6, "gen_ai.usage.input_tokens", 7.into()),
        (6, "gen_ai.response.finish_reasons", "[\"end_turn\"]".into()),
        (7, "gen_ai.agent.name", "lead".into()),
        (7, "gen_ai.conversation.id", "default".into()),
        (7, "gen_ai.usage.output_tokens", 7.into()),
        (2, "gen_ai.tool.name", "look".into()),
        (2, "error.type", "tool".into()),
    ] {
        assert_eq!(attribute(&spans[at], name), Some(value), "{name}");
    }
    assert_eq!(attribute(&spans[0], "gen_ai.usage.input_tokens"), None);
    assert!(
        spans[6].span_kind == SpanKind::Client && matches!(spans[2].status, Status::Error { .. })
    );
    assert!(
        spans[..8]
            .iter()
            .all(|span| attribute(span, "agentkit.tags") == Some(r#"{"tenant":"acme"}"#.into()))
    );
    assert!(!format!("{spans:?}").contains("secret"));
}

#[tokio::test]
async fn content_is_recorded_on_request() {
    let spans = trace("with content", true).await;
    for (at, name, words) in [
        (6, "gen_ai.system_instructions", "secret rules"),
        (6, "gen_ai.input.messages", "secret prompt"),
        (6, "gen_ai.output.messages", "secret answer"),
        (5, "gen_ai.tool.call.arguments", "secret task"),
        (5, "gen_ai.tool.call.result", "all done"),
    ] {
        assert!(attribute(&spans[at], name).unwrap().as_str().contains(words), "{name}");
    }
}
