//! The agent of a random session. Its tool and its hook do what a trouble's words ask of them.

use std::sync::{Arc, Mutex};

use agentkit::hook::{ModelStep, TurnContext, Verdict};
use agentkit::provider::Reply;
use agentkit::{
    Agent, AgentBuilder, ApprovalRequest, Compaction, Decision, FunctionTool, Hook, QueryOptions,
    Result, SubAgent, TokenTruncator, async_trait,
};

use super::troubles::{ADD_A_MESSAGE, SEND_IT_BACK, STOP_AT_STEP, result_of};
use crate::rig::{Backend, no_input};

pub const DEFAULTS: u8 = 3;

/// What the agents of one session have in common.
pub struct Design {
    /// 0 truncates, 1 compacts and clears early, 2 does both, and [`DEFAULTS`] sets nothing.
    pub policy: u8,
    pub has_hook: bool,
    /// The side effect of each run of `act`, and of each run of `pay` with a new key.
    pub effects: Arc<Mutex<Vec<u64>>>,
    /// The key and the effect of each run of `pay`.
    pub payments: Arc<Mutex<Vec<(String, u64)>>>,
}

impl Design {
    /// An agent with the tools `act` and `pay`, and a sub-agent `helper` that has them too.
    pub fn agent(&self, backend: &Backend) -> AgentBuilder {
        let helper = self.base(backend).name("helper").build().unwrap();
        let lead = self.base(backend).tool(SubAgent::new(helper, "Helps.").parallel());
        if self.has_hook { lead.hook(Obedient) } else { lead }
    }

    fn base(&self, backend: &Backend) -> AgentBuilder {
        let agent = Agent::builder()
            .provider(backend.provider())
            .tools([self.tool("act"), self.tool("pay").idempotent()]);
        let options = QueryOptions::new().max_tokens(500);
        let truncating = options.clone().context_truncator(TokenTruncator::new());
        match self.policy {
            0 => agent.options(truncating),
            1 => agent.options(options).compaction(Compaction::new().clear_from(500)),
            2 => agent.options(truncating).compaction(Compaction::new()),
            _ => agent.options(options),
        }
    }

    /// The service behind `pay` ignores a key that it knows.
    fn tool(&self, name: &'static str) -> FunctionTool {
        let (effects, payments) = (self.effects.clone(), self.payments.clone());
        FunctionTool::raw(name, "Has a side effect.", no_input(), move |input, context| {
            let (key, effect) = (context.idempotency_key(), input["effect"].as_u64().unwrap());
            let mut payments = payments.lock().unwrap();
            if payments.iter().all(|(known, _)| *known != key) {
                effects.lock().unwrap().push(effect);
            }
            payments.extend((name == "pay").then_some((key, effect)));
            async move {
                // The event lets a reader cancel the turn between the effect and its result.
                context.progress("Acted.");
                tokio::task::yield_now().await;
                if input["defer"] == true {
                    Err(context.defer(input))
                } else {
                    Ok(result_of(&input))
                }
            }
        })
    }
}

struct Obedient;

#[async_trait]
impl Hook for Obedient {
    async fn before_model(&self, step: &mut ModelStep, turn: &TurnContext) -> Result<()> {
        let prompt = turn.prompt().text();
        if prompt.contains(ADD_A_MESSAGE) {
            step.add_message("From the handbook.");
        }
        if prompt.contains(&format!("{STOP_AT_STEP} {}.", turn.step())) {
            step.stop();
        }
        Ok(())
    }

    async fn after_model(&self, reply: &Reply, _: &TurnContext) -> Result<Verdict> {
        let is_sent_back = reply.message.text().contains(SEND_IT_BACK);
        Ok(if is_sent_back { Verdict::Retry("Not so.".into()) } else { Verdict::Accept })
    }

    async fn before_tool(&self, call: &ApprovalRequest) -> Result<Decision> {
        Ok(if call.input["ask"] == true { Decision::Suspend } else { Decision::Allow })
    }
}
