//! Idempotent calls in sub-agents that run side by side, and after a crash.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agentkit::{
    AgentBuilder, Decision, FunctionTool, Mail, SessionManager, SubAgent, Tool, Value, json,
};
use agentkit_mock::{Mock, Protocol, Reply};

use super::{Site, database, results};
use crate::rig::{PATIENCE, eventually, finish, no_input, open, says};

/// The idempotency key of each run of `refund`.
#[derive(Clone, Default)]
struct Bank(Arc<Mutex<Vec<String>>>);

impl Bank {
    /// With `hangs`, the payment is made and its answer never comes.
    fn refund(&self, hangs: bool) -> FunctionTool {
        let bank = self.clone();
        let refund = FunctionTool::raw("refund", "Refunds.", no_input(), move |_, context| {
            bank.0.lock().unwrap().push(context.idempotency_key());
            async move {
                if hangs {
                    std::future::pending::<()>().await;
                }
                Ok("refunded")
            }
        });
        refund.idempotent().parallel()
    }

    fn clerk(&self, site: &Site, hangs: bool) -> SubAgent {
        let clerk = site.rig.builder().name("clerk").tool(self.refund(hangs));
        SubAgent::new(clerk.build().unwrap(), "Refunds.").parallel()
    }

    /// How many calls came, and how many payments they made.
    fn calls_and_payments(&self) -> (usize, usize) {
        let keys = self.0.lock().unwrap();
        (keys.len(), HashSet::<&String>::from_iter(keys.iter()).len())
    }
}

fn task() -> Value {
    json!({"prompt": "refund"})
}

/// The model calls the tools that its prompt names, in one reply.
fn site() -> Site {
    let mock = Mock::answer(|request| match request.results().is_empty() {
        true => {
            request.prompt().split(' ').fold(Reply::new(), |reply, name| reply.call(name, task()))
        }
        false => says("Done."),
    });
    Site::on(Protocol::Claude, mock)
}

/// Has a worker take `prompt`, and ends its process as a kill would once the bank has had `calls`.
/// Returns the results of the turn that `survivor` finishes.
async fn crash(
    site: &Site,
    prompt: &str,
    (bank, calls): (&Bank, usize),
    [victim, survivor]: [AgentBuilder; 2],
) -> Vec<String> {
    let session = site.session().await;
    session.send(Mail::new("a", prompt)).await.unwrap();
    let sessions = SessionManager::new(database(site.folder.path()).await);
    let victim = victim.session_manager(sessions.lease(Duration::from_secs(2))).build().unwrap();
    let bank = bank.clone();
    let process = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            victim.worker().start().await.unwrap();
            eventually(|| bank.calls_and_payments().0 == calls).await;
        });
    };
    tokio::task::spawn_blocking(process).await.unwrap();
    survivor.build().unwrap().worker().start().await.unwrap();
    results(&session.answer("a", PATIENCE).await.unwrap().messages)
}

#[tokio::test]
async fn each_sub_agent_of_one_call_has_keys_of_its_own() {
    let (site, bank) = (site(), Bank::default());
    let clerk = bank.clerk(&site, false);
    let team = FunctionTool::raw("team", "Sends two clerks.", no_input(), move |_, context| {
        let clerk = clerk.clone();
        async move {
            let work = || clerk.call(task(), context.clone());
            tokio::try_join!(work(), work()).map(|_| "Both are done.")
        }
    });
    finish(open(site.replica().await.tool(team)).await.stream("team team")).await;
    assert_eq!(bank.calls_and_payments(), (4, 4));
}

/// A sub-agent's model might choose other calls the second time, which the old keys would cancel.
#[tokio::test]
async fn after_a_crash_only_the_turns_own_idempotent_call_is_made_again() {
    let (site, bank) = (site(), Bank::default());
    let agent =
        async |hangs| site.replica().await.tool(bank.clerk(&site, hangs)).tool(bank.refund(hangs));
    let agents = [agent(true).await, agent(false).await];
    let results = crash(&site, "clerk refund clerk", (&bank, 3), agents).await;
    let is_unknown = Vec::from_iter(results.iter().map(|text| text.contains("outcome is unknown")));
    assert_eq!((is_unknown, &*results[1]), (vec![true, false, true], "refunded"));
    assert_eq!(bank.calls_and_payments(), (4, 3));
}

#[tokio::test]
async fn a_denial_of_the_repeat_does_not_hide_that_the_call_may_have_run() {
    let (site, bank) = (site(), Bank::default());
    let agent = async |hangs| {
        let seen = bank.clone();
        site.replica().await.tool(bank.refund(hangs)).approver(move |_| {
            let is_first = seen.calls_and_payments().0 == 0;
            async move {
                if is_first { Decision::Allow } else { Decision::Deny("Over the limit.".into()) }
            }
        })
    };
    let results = crash(&site, "refund", (&bank, 1), [agent(true).await, agent(false).await]).await;
    assert!(results[0].contains("outcome is unknown"), "{results:?}");
    assert_eq!(bank.calls_and_payments(), (1, 1));
}
