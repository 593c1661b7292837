//! What the log and the spans say of a provider's work.

use std::sync::{Arc, LazyLock, Mutex};

use agentkit::{Message, json, provider::Request};
use agentkit_mock::Mock;
use agentkit_openai::kit::strict_schema;
use tracing::{Event, Subscriber, field::Field, span};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

use crate::support::{agent_in, pointing_at, request_of, say};

/// Global, because `tracing` caches across threads whether anyone listens.
static LOG: LazyLock<Arc<Mutex<String>>> = LazyLock::new(|| {
    let log = Arc::<Mutex<String>>::default();
    tracing_subscriber::registry().with(Log(log.clone())).init();
    log
});

struct Log(Arc<Mutex<String>>);

impl Log {
    fn add(&self, field: &Field, value: &dyn std::fmt::Debug) {
        self.0.lock().unwrap().push_str(&format!("{field}={value:?} "));
    }
}

impl<S: Subscriber> Layer<S> for Log {
    fn on_record(&self, _: &span::Id, values: &span::Record<'_>, _: Context<'_, S>) {
        values.record(&mut |field: &Field, value: &dyn std::fmt::Debug| self.add(field, value));
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| self.add(field, value));
    }
}

#[test]
fn a_fallback_is_logged_with_its_reason_once_for_each_prompt() {
    let log = LOG.clone();
    let map = json!({"type": "object", "additionalProperties": {"type": "string"}});
    let mut request = Request::new("model", vec![Message::user("Go")]);
    assert!(
        strict_schema(&request, "closed", &json!({"type": "object", "properties": {}})).is_some()
    );
    assert_eq!(strict_schema(&request, "labels", &map), None);
    request.messages.push(Message::assistant("Paused."));
    assert_eq!(strict_schema(&request, "labels", &map), None);
    let log = log.lock().unwrap();
    assert_eq!(log.matches(r#"without strict mode schema="labels""#).count(), 1, "{log}");
    assert!(log.contains(r#"schema="labels" reason="it has a map"#), "{log}");
}

#[tokio::test]
async fn a_span_has_the_model_and_the_id_of_the_reply() {
    let log = LOG.clone();
    let renamed = |events: &mut Vec<String>| {
        events[0] = events[0].replace("asked", "snapshot").replace("msg_", "traced_");
    };
    let mock = Mock::script([say("Hello.").edit(renamed)]);
    let environment = pointing_at(&mock, "claude").with("AGENTKIT_API_KEY", "dummy");
    request_of(&agent_in(environment.with("AGENTKIT_MODEL", "asked")), &mock).await;
    let log = log.lock().unwrap();
    assert!(log.contains(r#"gen_ai.response.model="snapshot""#));
    assert!(log.contains(r#"gen_ai.response.id="traced_"#));
}
