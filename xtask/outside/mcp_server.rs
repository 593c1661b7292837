//! An MCP server on stdio for the check of `coding.rs`. Its one tool reads a ticket.

use serde_json::{Value, json};

fn main() -> anyhow::Result<()> {
    for line in std::io::stdin().lines() {
        let request: Value = serde_json::from_str(&line?)?;
        let Some(id) = request.get("id") else { continue };
        let mut response = json!({"jsonrpc": "2.0", "id": id});
        match answer(&request) {
            Some(result) => response["result"] = result,
            None => response["error"] = json!({"code": -32601, "message": "Method not found"}),
        }
        println!("{response}");
    }
    Ok(())
}

fn answer(request: &Value) -> Option<Value> {
    Some(match request["method"].as_str()? {
        "initialize" => json!({
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "tickets", "version": "1"},
        }),
        "tools/list" => {
            let schema = json!({"type": "object", "properties": {"number": {"type": "integer"}}});
            json!({"tools": [{"name": "read", "description": "Reads a ticket.", "inputSchema": schema}]})
        }
        "tools/call" => {
            let number = &request["params"]["arguments"]["number"];
            let text = format!("Ticket {number}: the retry limit is too low.");
            json!({"content": [{"type": "text", "text": text}]})
        }
        _ => return None,
    })
}
