//! A shared budget around a detached turn and its sub-agent, and around a batch.

use agentkit::{
    Budget, Decision, ErrorKind, Query, QueryOptions, Resume, Session, SharedBudget, SubAgent, json,
};
use agentkit_mock::{Protocol, Reply, Usage};

use super::{Site, database, follow, rest};
use crate::rig::{echoes, open, says};

const CAP: u64 = 100_000;

async fn replica(site: &Site) -> (Session, SharedBudget) {
    let store = database(site.folder.path()).await;
    let budget = Budget::tokens(CAP).shared(store, "support").per_tag("tenant");
    let provider = budget.wrap(site.rig.backend.provider());
    let options = QueryOptions::new().max_tokens(500);
    let helper = site.rig.builder().name("helper").provider(provider.clone());
    let helper = helper.options(options.clone()).approver(|_| async { Decision::Suspend });
    let lead = site.replica().await.provider(provider).options(options);
    (open(lead.tool(SubAgent::new(helper.build().unwrap(), "Helps."))).await, budget)
}

/// Runs a turn whose sub-agent is suspended on one replica and resumed on another. Its first reply
/// costs this many tokens, and each other one 100. Returns the turn's error and the tenant's spend.
async fn run_on_two_replicas(tokens: u64) -> (Option<ErrorKind>, f64) {
    let costing = |reply: Reply, input| reply.usage(Usage { input, ..Usage::default() });
    let hands_over = Reply::new().call("helper", json!({"prompt": "Help."}));
    let replies =
        [(hands_over, 100), (echoes("Hi."), tokens), (says("A."), 100), (says("B."), 100)];
    let site = Site::new(Protocol::Claude, replies.map(|(reply, input)| costing(reply, input)));
    let ((here, first_budget), (there, budget)) = (replica(&site).await, replica(&site).await);
    let query = Query::new("Go.").options(QueryOptions::new().tag("tenant", "acme"));
    here.stream(query).detach().await.unwrap();
    rest(follow(&here).await).await;
    first_budget.release().await.unwrap();

    let asked = there.pending().await.unwrap().unwrap().approval.unwrap();
    there.resume_turn(Resume::new().decide(asked.id, Decision::Allow)).detach().await.unwrap();
    let (_, error) = rest(follow(&here).await).await;
    budget.release().await.unwrap();
    assert_eq!(site.rig.runs().len(), 1);
    (error.map(|error| error.kind()), first_budget.account("acme").spent().await.unwrap())
}

#[tokio::test]
async fn a_resumed_sub_agent_is_charged_to_its_callers_tenant_and_stopped_at_the_cap() {
    assert_eq!(run_on_two_replicas(100).await, (None, 400.0));
    let exceeded = Some(ErrorKind::BudgetExceeded);
    assert_eq!(run_on_two_replicas(CAP - 200).await, (exceeded, (CAP - 100) as f64));
}

#[cfg(feature = "batch")]
#[tokio::test]
async fn owners_in_one_batch_each_pay_half_price_and_one_at_the_cap_is_left_out() {
    use std::time::Duration;

    use agentkit::{Batch, Price};
    use agentkit_mock::Mock;

    use crate::rig::soon;

    let mock = Mock::answer(|request| {
        let input = request.prompt().parse().unwrap();
        says("Hi.").usage(Usage { input, ..Usage::default() })
    });
    let site = Site::on(Protocol::Claude, mock);
    // Each call of this is a new replica. A prompt is the number of tokens that its reply costs.
    let run = async |prompts: [&str; 2]| {
        let store = || database(site.folder.path());
        let prices = [(site.rig.backend.model, Price::per_million(2.0, 10.0))];
        let budget =
            Budget::money(1.0, prices).unwrap().shared(store().await, "jobs").per_tag("owner");
        let batch = Batch::new(site.rig.backend.provider(), store().await, "job").unwrap();
        let batch = batch.poll_interval(Duration::from_millis(5)).max_requests(2);
        let agent = site.replica().await.provider(budget.wrap(batch));
        let agent = agent.options(QueryOptions::new().max_tokens(100)).build().unwrap();
        let turn = async |owner, prompt: &str| {
            let ended = soon(agent.for_owner(owner).stream(prompt).finish()).await;
            budget.release().await.unwrap();
            (ended.err().map(|error| error.kind()), budget.account(owner).spent().await.unwrap())
        };
        tokio::join!(turn("large", prompts[0]), turn("small", prompts[1]))
    };
    assert_eq!(run(["1000000", "250000"]).await, ((None, 1.0), (None, 0.25)));
    assert_eq!(run(["1", "500000"]).await, ((Some(ErrorKind::BudgetExceeded), 1.0), (None, 0.75)));
    let sizes = site.rig.mock.batch_sizes();
    assert_eq!((sizes.iter().sum::<usize>(), sizes.last()), (3, Some(&1)));
}
