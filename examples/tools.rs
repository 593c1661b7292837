//! A typed tool and a raw one: `cargo run --example tools`.

use agentkit::{Agent, FunctionTool, json};
use agentkit_examples::{environment, print_turn};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
struct Factors {
    /// The first factor.
    a: i64,
    /// The second factor.
    b: i64,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let multiply = FunctionTool::typed(
        "multiply",
        "Multiplies two whole numbers.",
        |factors: Factors, _| async move {
            let product = factors.a.checked_mul(factors.b).ok_or("The product is too large.")?;
            Ok(product.to_string())
        },
    );

    let schema =
        json!({"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]});
    let count_words = FunctionTool::raw(
        "count_words",
        "Counts the words of a text.",
        schema,
        |input, _| async move {
            let text = input["text"].as_str().ok_or("Give the text as a string in `text`.")?;
            Ok(text.split_whitespace().count().to_string())
        },
    );

    let agent = Agent::builder()
        .environment(environment()?)
        .tool(multiply.read_only())
        .tool(count_words.read_only())
        .build()?;

    let prompt = std::env::args().nth(1).unwrap_or_else(|| "Multiply 1234 by 5678.".into());
    print_turn(agent.stream(prompt)).await?;
    Ok(())
}
