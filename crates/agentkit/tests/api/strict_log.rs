//! What the log says of a schema that goes without strict mode.

use std::sync::{Arc, Mutex};

use agentkit::{Message, json, provider::Request};
use agentkit_openai::kit::strict_schema;
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

struct Log(Arc<Mutex<String>>);

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            self.0.lock().unwrap().push_str(&format!("{field}={value:?} "));
        });
    }
}

#[test]
fn a_fallback_is_logged_with_its_reason_once_for_each_prompt() {
    let log = Arc::<Mutex<String>>::default();
    let _guard =
        tracing::subscriber::set_default(tracing_subscriber::registry().with(Log(log.clone())));
    let map = json!({"type": "object", "additionalProperties": {"type": "string"}});
    let mut request = Request::new("model", vec![Message::user("Go")]);
    assert!(
        strict_schema(&request, "closed", &json!({"type": "object", "properties": {}})).is_some()
    );
    assert_eq!(strict_schema(&request, "labels", &map), None);
    request.messages.push(Message::assistant("Paused."));
    assert_eq!(strict_schema(&request, "labels", &map), None);
    let log = log.lock().unwrap();
    assert_eq!(log.matches("without strict mode").count(), 1, "{log}");
    assert!(log.contains(r#"schema="labels" reason="it has a map"#), "{log}");
}
