//! Retrieval, redaction, a guardrail and a cheaper model, as hooks. See `docs/hooks.md`.
//!
//! `cargo run --example hooks -- "Can I return my order?" [CHEAPER_MODEL]`

use agentkit::{Agent, FunctionTool, hook, hook::Verdict, json};
use agentkit_examples::{environment, printable};

const HANDBOOK: [(&str, &str); 2] = [
    ("return", "Goods can be returned within 30 days of delivery."),
    ("ship", "Orders ship within two working days."),
];

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let prompt = std::env::args().nth(1).unwrap_or_else(|| "Can I return my order?".into());
    let cheaper_model = std::env::args().nth(2);

    let retrieval = hook::before_model(|mut step, turn| async move {
        let question = turn.prompt().text().to_lowercase();
        for (topic, passage) in HANDBOOK {
            if turn.step() == 0 && question.contains(topic) {
                step.add_message(format!("From the handbook: {passage}"));
            }
        }
        Ok(step)
    });
    let redaction = hook::after_tool(|_, mut result| async move {
        result.edit_text(|text| {
            let words =
                text.split(' ').map(|word| if word.contains('@') { "[email]" } else { word });
            *text = words.collect::<Vec<_>>().join(" ");
        });
        Ok(result)
    });
    let guardrail = hook::after_model(|reply, _| async move {
        Ok(match reply.message.text().to_lowercase().contains("guarantee") {
            true => Verdict::Retry("Answer again, and guarantee nothing.".into()),
            false => Verdict::Accept,
        })
    });
    // Putting a tool's result into words is the easy step.
    let thrift = hook::before_model(move |mut step, turn| {
        let last = turn.messages().last();
        if last.is_some_and(|message| message.tool_results().next().is_some())
            && let Some(model) = &cheaper_model
        {
            step.options_mut().model = Some(model.clone());
        }
        async { Ok(step) }
    });

    let schema = json!({"type": "object", "properties": {}});
    let order = FunctionTool::raw("order", "Gets the customer's order.", schema, |_, _| async {
        Ok("A kettle, delivered 12 days ago to customer@example.com")
    });
    let agent = Agent::builder().environment(environment()?).tool(order.read_only());
    let agent = agent.hook(retrieval).hook(redaction).hook(guardrail).hook(thrift).build()?;

    // The reply is not streamed, because its deltas come before the guardrail has judged it.
    let turn = agent.stream(prompt).finish().await?;
    println!("{}", printable(&turn.text));
    let models: Vec<_> = turn.ledger.iter().map(|call| printable(&call.model)).collect();
    eprintln!("models: {}", models.join(", "));
    Ok(())
}
