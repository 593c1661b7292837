//! A server's questions to the user.

use std::{sync::Arc, time::Duration};

use agentkit_core::{ToolContext, Value, json};
use futures::future::{BoxFuture, OptionFuture};
use rmcp::{
    ClientHandler, ErrorData, RoleClient,
    model::{ClientConfig, ElicitRequestParams, ElicitResult, Implementation, ProtocolVersion},
    service::RequestContext,
};

use super::{McpServer, inbox::Inbox};

const MAX_TIME_TO_ANSWER: Duration = Duration::from_secs(3600);

pub(super) type Handler =
    Arc<dyn Fn(Elicitation) -> BoxFuture<'static, ElicitationAnswer> + Send + Sync>;

/// A form that a server wants the user to fill in.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Elicitation {
    /// The server's name.
    pub server: String,
    /// What the server says to the user.
    pub message: String,
    /// A JSON Schema of an object, with a property for each field.
    pub schema: Value,
    /// The call that the form belongs to. Servers from before 2026-07-28 do not say which that
    /// is, so for them it is known only while exactly one call runs.
    pub context: Option<ToolContext>,
}

/// What the user did with a form.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ElicitationAnswer {
    /// Filled it in with this object. A field that is left out gets its default.
    Accept(Value),
    /// Refused.
    Decline,
    /// Closed it without choosing.
    Cancel,
}

/// Our side of the protocol: it introduces this client, and answers the server's requests.
#[derive(Clone)]
pub(super) struct Responder {
    server: String,
    handler: Option<Handler>,
    inbox: Arc<Inbox>,
}

impl Responder {
    pub(super) fn new(server: &McpServer, inbox: &Arc<Inbox>) -> Self {
        let handler = server.on_elicitation.clone();
        Self { server: server.name.clone(), handler, inbox: Arc::clone(inbox) }
    }

    /// The result for the parameters of an `elicitation/create` request.
    pub(super) async fn elicit(&self, params: &Value, context: Option<ToolContext>) -> Value {
        let (Some(handler), Some(schema)) = (&self.handler, params.get("requestedSchema")) else {
            return json!({"action": "decline"});
        };
        let _open = OpenForm::count(&self.inbox);
        let message = params["message"].as_str().unwrap_or_default().to_owned();
        let form = Elicitation {
            server: self.server.clone(),
            message,
            schema: schema.clone(),
            context: context.clone(),
        };
        let call_cancelled = OptionFuture::from(context.as_ref().map(ToolContext::cancelled));
        let answer = tokio::select! {
            answer = handler(form) => answer,
            Some(()) = call_cancelled => ElicitationAnswer::Cancel,
            () = tokio::time::sleep(MAX_TIME_TO_ANSWER) => ElicitationAnswer::Cancel,
        };
        match answer {
            ElicitationAnswer::Accept(values) => {
                json!({"action": "accept", "content": with_defaults(values, schema)})
            }
            ElicitationAnswer::Decline => json!({"action": "decline"}),
            ElicitationAnswer::Cancel => json!({"action": "cancel"}),
        }
    }
}

fn with_defaults(mut values: Value, schema: &Value) -> Value {
    if let (Some(values), Some(fields)) = (values.as_object_mut(), schema["properties"].as_object())
    {
        for (name, field) in fields {
            if let Some(default) = field.get("default") {
                values.entry(name).or_insert_with(|| default.clone());
            }
        }
    }
    values
}

struct OpenForm<'a>(&'a Inbox);

impl<'a> OpenForm<'a> {
    fn count(inbox: &'a Inbox) -> Self {
        inbox.open_forms.send_modify(|open| *open += 1);
        Self(inbox)
    }
}

impl Drop for OpenForm<'_> {
    fn drop(&mut self) {
        self.0.open_forms.send_modify(|open| *open -= 1);
    }
}

impl ClientHandler for Responder {
    fn get_info(&self) -> ClientConfig {
        let mut info = ClientConfig::default();
        info.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
        info.client_info = Implementation::new("agentkit", env!("CARGO_PKG_VERSION"));
        if self.handler.is_some() {
            info.capabilities.elicitation = serde_json::from_value(json!({"form": {}})).ok();
        }
        info
    }

    async fn create_elicitation(
        &self,
        params: ElicitRequestParams,
        request: RequestContext<RoleClient>,
    ) -> Result<ElicitResult, ErrorData> {
        let invalid = |cause: serde_json::Error| ErrorData::internal_error(cause.to_string(), None);
        let params = serde_json::to_value(params).map_err(invalid)?;
        let only_call = <[_; 1]>::try_from(self.inbox.running_calls()).ok().map(|[call]| call);
        let result = request.ct.run_until_cancelled(self.elicit(&params, only_call)).await;
        serde_json::from_value(result.unwrap_or_else(|| json!({"action": "cancel"})))
            .map_err(invalid)
    }
}
