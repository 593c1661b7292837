//! A server's tools, two more for its resources, and one to sign in.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use agentkit_core::{Tool, ToolContext, ToolDefinition, ToolOutput, Value, async_trait, json};

use super::{arguments, client::Client, content, pool::Pool, schema};
use crate::{
    input::{self, Input, Parameter, correct, optional, required},
    util::{
        Result,
        mcp_name::{tool_name, underscored},
        text::{head, one_line},
    },
};

const MAX_DESCRIPTION_BYTES: usize = 16 << 10;
const LIST: &[Parameter] = &[optional("cursor", "string", "Optional. Where the last page ended")];
/// Stands for the cursor `""`, which as a parameter means that none is given.
const EMPTY_CURSOR: &str = "(empty)";
const READ: &[Parameter] = &[required("uri", "The resource's URI")];

pub(super) struct McpTool {
    /// The pool's clients hold their tools, so a strong reference would keep both for ever.
    pool: Weak<Pool>,
    definition: ToolDefinition,
    action: Action,
}

enum Action {
    Call { tool: String, is_nested: bool },
    ListResources,
    ReadResource,
    SignIn,
}

/// The tools for a server's list. They are sorted, since a new order would spoil the prompt cache.
pub(super) fn from_list(
    client: &Client,
    listed: Vec<Value>,
    has_resources: bool,
) -> Vec<Arc<McpTool>> {
    let server = &client.server;
    let mut tools = BTreeMap::new();
    let mut add = |own_name: &str, mut definition: ToolDefinition, action| {
        definition.name = tool_name(&server.name, own_name);
        definition.read_only = server.read_only.iter().any(|name| name == "*" || name == own_name);
        if server.offers(own_name) {
            let tool = McpTool { pool: client.pool.clone(), definition, action };
            tools.entry(tool.name().to_owned()).or_insert_with(|| Arc::new(tool));
        }
    };
    // If the server has a tool of the same name, ours takes one that is altered to something else.
    let free_name = |name: &str| match listed.iter().any(|tool| tool["name"] == name) {
        true => name.replace('_', "/"),
        false => name.to_owned(),
    };
    if has_resources {
        let list = input::definition("", "List the resources that this server has.", LIST);
        add(&free_name("list_resources"), list, Action::ListResources);
        let read = input::definition("", "Read one of this server's resources.", READ);
        add(&free_name("read_resource"), read, Action::ReadResource);
    }
    for tool in &listed {
        let Some(name) = tool["name"].as_str() else {
            tracing::warn!("the MCP server `{}` lists a tool without a name", server.name);
            continue;
        };
        let text = tool["description"].as_str().or(tool["title"].as_str()).unwrap_or_default();
        let mut description = head(text.trim(), MAX_DESCRIPTION_BYTES).to_owned();
        // The server's instructions and other tools call it by its own name.
        if !tool_name(&server.name, name).contains(name) || underscored(name) != name {
            description = format!("[{}] {description}", head(name, 256));
        }
        let (schema, is_nested) = schema::adapt(tool["inputSchema"].clone());
        let mut definition = ToolDefinition::new("", description, schema);
        definition.needs_approval = tool["_meta"]["anthropic/requiresUserInteraction"] == true;
        add(name, definition, Action::Call { tool: name.to_owned(), is_nested });
    }
    tools.into_values().collect()
}

/// What is offered in place of the tools of a server that lists none before a sign-in.
pub(super) fn sign_in(client: &Client) -> Arc<McpTool> {
    let server = &client.server.name;
    let description = format!(
        "The tools of the MCP server `{server}` are not available until the user signs in. Call \
         this if the task needs them. It shows the user a link, and waits for the sign-in."
    );
    // Only what the user then does in the browser has an effect.
    let definition =
        input::definition(&tool_name(server, "sign_in"), &description, &[]).read_only();
    Arc::new(McpTool { pool: client.pool.clone(), definition, action: Action::SignIn })
}

impl McpTool {
    pub(super) fn name(&self) -> &str {
        &self.definition.name
    }
}

#[async_trait]
impl Tool for McpTool {
    fn definition(&self) -> ToolDefinition {
        self.definition.clone()
    }

    fn correct_input(&self, input: &mut Value) {
        arguments::correct(input, &self.definition.input_schema);
    }

    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput> {
        let mut input = correct::if_called_directly(self, input, &context);
        let pool = self.pool.upgrade().ok_or("The MCP server of this tool was closed.")?;
        // The call's owner chooses the token, whoever's list this tool came from.
        let client = pool.client(context.owners());
        let result = match &self.action {
            Action::SignIn => {
                client.sign_in(&context).await?;
                return Ok("The user is signed in, and the server's tools are available.".into());
            }
            Action::Call { tool, is_nested } => {
                let has_one_key = input.as_object().is_some_and(|values| values.len() == 1);
                if *is_nested && has_one_key && input[schema::NESTED].is_object() {
                    input = input[schema::NESTED].take();
                }
                let params = json!({"name": tool, "arguments": input});
                client.call("tools/call", params, &context).await?
            }
            Action::ReadResource => {
                let params = json!({"uri": Input::new(input, READ)?.non_empty_text("uri")?});
                let result = client.call("resources/read", params, &context).await?;
                let contents = result["contents"].as_array().into_iter().flatten();
                let blocks = contents.map(|one| json!({"type": "resource", "resource": one}));
                json!({"content": blocks.collect::<Vec<_>>()})
            }
            Action::ListResources => {
                let input = Input::new(input, LIST)?;
                let text =
                    list_resources(&client, input.optional_text("cursor")?, &context).await?;
                json!({"content": [{"type": "text", "text": text}]})
            }
        };
        content::convert(&result, client.server.max_output)
    }
}

/// One page of resources, a line for each. The first page also has the templates.
async fn list_resources(
    client: &Arc<Client>,
    cursor: Option<&str>,
    context: &ToolContext,
) -> Result<String> {
    let params = match cursor {
        None => json!({}),
        Some(EMPTY_CURSOR) => json!({"cursor": ""}),
        Some(cursor) => json!({"cursor": cursor}),
    };
    let page = client.call("resources/list", params, context).await?;
    let templates = match cursor {
        // Many servers that have resources do not know this method.
        None => client.call("resources/templates/list", json!({}), context).await.ok(),
        Some(_) => None,
    };
    let templates = templates.unwrap_or_default();
    let mut lines = Vec::new();
    let next = page["nextCursor"].as_str();
    let next = next.map(|next| if next.is_empty() { EMPTY_CURSOR } else { next });
    if let Some(next) = next.filter(|next| Some(*next) != cursor) {
        lines.push(format!("[For more, call again with the cursor {}.]", Value::from(next)));
    }
    let lists = [&templates["resourceTemplates"], &page["resources"]];
    for resource in lists.into_iter().filter_map(Value::as_array).flatten() {
        let keys = ["uri", "uriTemplate", "name", "mimeType", "description"];
        let facts: Vec<_> = keys.iter().filter_map(|key| resource[key].as_str()).collect();
        lines.push(one_line(&facts.join(" | ")));
    }
    Ok(if lines.is_empty() { "There are no resources.".into() } else { lines.join("\n") })
}
