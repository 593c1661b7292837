//! Tool search with a fallback, a resume and a rewind.

use agentkit::tools::ToolSearch;
use agentkit::{Decision, Fallback, Resume, json};
use agentkit_mock::{Fault, Protocol, Reply};

use super::Site;
use crate::rig::{Rig, echoes, finish, open, says};

on_each_protocol!(a_found_tool_stays_loaded_across_a_fallback_and_until_a_rewind);

async fn a_found_tool_stays_loaded_across_a_fallback_and_until_a_rewind(protocol: Protocol) {
    for other in Protocol::ALL.into_iter().filter(|other| *other != protocol) {
        let search = Reply::new().thinking("Look.").call("ToolSearch", json!({"query": "repeats"}));
        let first = [search, Reply::error(Fault::Overloaded), says("Done."), says("Hello.")];
        let mut site = Site::new(protocol, first);
        site.rig.backend.http = site.rig.backend.http.clone().max_retries(0);
        let spare = Rig::new(other, [echoes("Hi.")]);
        let replica = async || {
            let chain = Fallback::new(site.rig.backend.provider())
                .or(spare.backend.provider(), spare.backend.model);
            let agent = site.replica().await.provider(chain).hook(ToolSearch::new().threshold(0));
            open(agent.approver(|call| async move {
                if call.read_only { Decision::Allow } else { Decision::Suspend }
            }))
            .await
        };
        let asked = finish(replica().await.stream("Go.")).await.approval.unwrap();
        let session = replica().await;
        finish(session.resume_turn(Resume::new().decide(asked.id, Decision::Allow))).await;
        assert_eq!(site.rig.runs(), [json!({"text": "Hi."})]);
        for request in [spare.mock.last(), site.rig.mock.last()] {
            let mut tools = request.tools();
            tools.sort_unstable();
            assert_eq!(tools, ["ToolSearch", "echo"]);
        }

        session.rewind(0).await.unwrap();
        finish(session.stream("Hello?")).await;
        assert_eq!(site.rig.mock.last().tools(), ["ToolSearch"]);
    }
}
