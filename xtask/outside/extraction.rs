//! Turns the invoices in the given files into JSON lines, at the batch price. A second run
//! collects the same batches and pays for nothing twice, until you delete batches.db.
//!
//! Needs the features `batch` and `sqlite`, `anyhow`, `futures`, `schemars` and `serde`.

use std::{env, fs, time::Duration};

use agentkit::{Agent, Batch, Claude, Cost, Price, Prices, hook::Verdict, json, store};

#[derive(serde::Deserialize, serde::Serialize, schemars::JsonSchema)]
struct Invoice {
    vendor: String,
    /// The amount of each line, taxes and discounts included.
    line_cents: Vec<i32>,
    total_cents: i64,
}

fn check(invoice: &Invoice) -> Verdict {
    match invoice.line_cents.iter().copied().map(i64::from).sum::<i64>() {
        sum if sum == invoice.total_cents => Verdict::Accept,
        sum => Verdict::Retry(format!("The lines add up to {sum}, which is not the total.")),
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let record = store::open("sqlite:batches.db").await?;
    let batch = Batch::new(Claude::from_env()?, record, "invoices")?;
    let batch = batch.poll_interval(Duration::from_secs(2));
    let agent = Agent::builder().provider(batch).instructions("Read the invoice.").build()?;

    // Turns that run at once share a batch. A value that is sent back goes into the next one.
    let paths: Vec<String> = env::args().skip(1).collect();
    let mut turns = Vec::new();
    for path in &paths {
        let turn = agent.stream(fs::read_to_string(path)?).output_stream::<Invoice>();
        turns.push(turn.validator(|invoice, _| async move { Ok(check(&invoice)) }).finish());
    }

    let prices = Prices::default().with("claude-sonnet-5-6", Price::per_million(3.0, 15.0));
    let (mut cost, mut failed) = (Cost::default(), 0);
    for (path, outcome) in paths.iter().zip(futures::future::join_all(turns).await) {
        match outcome {
            Ok(output) => {
                cost += prices.cost(&output.turn.ledger);
                println!("{}", json!({"path": path, "invoice": output.value}));
            }
            Err(error) => {
                cost += prices.cost(error.ledger());
                failed += 1;
                println!("{}", json!({"path": path, "error": error.to_string()}));
            }
        }
    }
    eprintln!("{} invoices cost {cost}", paths.len());
    anyhow::ensure!(failed == 0, "{failed} could not be read");
    Ok(())
}
