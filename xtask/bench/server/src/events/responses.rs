//! OpenAI Responses, which repeats the whole text in four closing events.

use common::Backend;
use serde_json::{Value, json};

use super::{Call, Reply, named, openai_input};
use crate::cache::Tokens;

pub fn events(reply: &Reply) -> Vec<String> {
    let mut response = Response::start(reply.round);
    if !reply.deltas.is_empty() {
        add_text(&mut response, &reply.deltas);
    }
    reply.calls.iter().for_each(|call| add_call(&mut response, call));
    response.finish(reply.tokens)
}

fn add_text(response: &mut Response, deltas: &[&str]) {
    let (id, whole) = (format!("msg_{:048}", response.round), deltas.concat());
    let part = |text: &str| json!({"type": "output_text", "text": text, "annotations": []});
    let item = |status: &str, content: Value| {
        json!({
            "id": id, "type": "message", "status": status, "role": "assistant", "content": content,
        })
    };
    let about_part = |field: &str, value: Value| {
        let mut data = json!({"item_id": id, "output_index": 0, "content_index": 0, field: value});
        if field != "part" {
            data["logprobs"] = json!([]);
        }
        data
    };

    response.open_item(item("in_progress", json!([])));
    response.push("response.content_part.added", about_part("part", part("")));
    for delta in deltas {
        response.push("response.output_text.delta", about_part("delta", json!(delta)));
    }
    response.push("response.output_text.done", about_part("text", json!(whole)));
    response.push("response.content_part.done", about_part("part", part(&whole)));
    response.close_item(item("completed", json!([part(&whole)])));
}

fn add_call(response: &mut Response, call: &Call) {
    let index = response.output.len();
    let (id, whole) = (format!("fc_{}", call.serial), call.argument_pieces.concat());
    let item = |status: &str, arguments: &str| {
        json!({
            "id": id, "type": "function_call", "status": status, "call_id": call.id(),
            "name": call.name, "arguments": arguments,
        })
    };
    response.open_item(item("in_progress", ""));
    for piece in &call.argument_pieces {
        let data = json!({"item_id": id, "output_index": index, "delta": piece});
        response.push("response.function_call_arguments.delta", data);
    }
    let data = json!({"item_id": id, "output_index": index, "name": call.name, "arguments": whole});
    response.push("response.function_call_arguments.done", data);
    response.close_item(item("completed", &whole));
}

struct Response {
    round: usize,
    events: Vec<String>,
    output: Vec<Value>,
}

impl Response {
    fn start(round: usize) -> Self {
        let mut response = Self { round, events: Vec::new(), output: Vec::new() };
        response.push("response.created", response.snapshot("in_progress", &[], Value::Null));
        response
    }

    fn open_item(&mut self, item: Value) {
        let data = json!({"output_index": self.output.len(), "item": item});
        self.push("response.output_item.added", data);
    }

    fn close_item(&mut self, item: Value) {
        let data = json!({"output_index": self.output.len(), "item": item});
        self.push("response.output_item.done", data);
        self.output.push(item);
    }

    fn push(&mut self, name: &str, mut data: Value) {
        data["sequence_number"] = self.events.len().into();
        self.events.push(named(name, data));
    }

    fn finish(mut self, tokens: Tokens) -> Vec<String> {
        let (input, details) = openai_input(tokens);
        let usage = json!({
            "input_tokens": input, "input_tokens_details": details,
            "output_tokens": 5, "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": input + 5,
        });
        self.push("response.completed", self.snapshot("completed", &self.output, usage));
        self.events
    }

    fn snapshot(&self, status: &str, output: &[Value], usage: Value) -> Value {
        json!({"response": {
            "id": format!("resp_{}", self.round), "object": "response", "created_at": 1_700_000_000,
            "status": status, "model": Backend::Openai.model(), "output": output, "error": null,
            "tools": [], "incomplete_details": null, "usage": usage,
        }})
    }
}
