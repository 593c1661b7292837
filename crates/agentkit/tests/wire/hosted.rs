//! The state of the tools that a vendor runs itself goes back in a form that the vendor takes.

use agentkit::{Query, QueryOptions, json};
use agentkit_mock::{Mock, Protocol, Reply};

use crate::rig::{Rig, echoes, finish, says};

const FUTURE: &str = "2999-01-01T00:00:00.107823Z";
const PAST: &str = "2025-12-20T05:33:35.789626Z";

fn containers(rig: &Rig) -> Vec<String> {
    let requests = rig.mock.requests();
    requests.iter().map(|r| r.json["container"].as_str().unwrap_or_default().to_owned()).collect()
}

#[tokio::test]
async fn claudes_container_goes_back_within_a_turn_and_after_a_resume() {
    let in_code = |text| echoes(text).in_container("c1", FUTURE);
    let rig = Rig::new(Protocol::Claude, [in_code("a"), in_code("b"), says("Done."), says("Hi.")]);
    finish(rig.session().await.stream("Go")).await;
    finish(rig.session().await.stream("Hello")).await;
    assert_eq!(containers(&rig), ["", "c1", "c1", "c1"]);
    assert!(rig.mock.last().body.contains("code_execution_tool_result"));
}

#[tokio::test]
async fn the_callers_own_container_wins_and_its_settings_stay() {
    for (given, sent) in
        [(json!("mine"), json!("mine")), (json!({"skills": []}), json!({"id": "c1", "skills": []}))]
    {
        let rig = Rig::new(Protocol::Claude, [echoes("a").in_container("c1", FUTURE), says("Ok.")]);
        let options = QueryOptions::new().vendor("claude", json!({"container": given}));
        finish(rig.agent().stream(Query::new("Go").options(options))).await;
        assert_eq!(rig.mock.last().json["container"], sent);
    }
}

#[tokio::test]
async fn code_that_waited_in_an_expired_container_is_given_up_for_good() {
    let first = Reply::new().thinking("Hm.").call("echo", json!({"text": "a"}));
    let mut rig =
        Rig::new(Protocol::Claude, [first.in_container("c1", PAST), says("Done."), says("Hi.")]);
    rig.refusals = 1;
    assert_eq!(finish(rig.session().await.stream("Go")).await.text, "Done.");
    finish(rig.session().await.stream("Hello")).await;
    assert_eq!((containers(&rig), rig.runs().len()), (vec![String::new(); 4], 1));
    let request = rig.mock.last();
    assert!(!request.body.contains("code_execution"), "{}", request.body);
    assert_eq!(request.results(), ["a"]);
}

#[tokio::test]
async fn code_that_a_cut_turn_left_waiting_over_several_replies_is_left_out() {
    let in_code = |text| echoes(text).in_container("c1", FUTURE);
    let cut = in_code("b").stop(agentkit_mock::Stop::MaxTokens);
    let rig = Rig::new(Protocol::Claude, [in_code("a"), cut, says("Hi.")]);
    finish(rig.session().await.stream("Go")).await;
    finish(rig.session().await.stream("Hello")).await;
    assert!(!rig.mock.last().body.contains("code_execution"), "{}", rig.mock.last().body);
}

#[tokio::test]
async fn a_hosted_item_whose_id_cannot_go_back_is_left_out() {
    let searched = || Reply::new().thinking("Hm.").server_search("rust").text("Found.");
    let unencrypted = searched().edit(|events| {
        events.iter_mut().for_each(|event| *event = event.replace("encrypted_content", "other"));
    });
    let damaged = searched().edit(|events| {
        events.iter_mut().for_each(|event| *event = event.replace("gAAAA", "gBBBB"));
    });
    for (reply, refusals, is_sent) in
        [(searched(), 0, true), (unencrypted, 0, false), (damaged, 1, false)]
    {
        let mut rig = Rig::new(Protocol::Responses, [reply, says("Sure.")]);
        rig.refusals = refusals;
        finish(rig.session().await.stream("Search")).await;
        finish(rig.session().await.stream("Thanks")).await;
        let body = &rig.mock.last().body;
        assert_eq!((body.contains("web_search_call"), body.contains("Found.")), (is_sent, true));
    }
}

#[tokio::test]
async fn encrypted_reasoning_is_not_asked_of_a_model_that_never_reasons() {
    let listed = Rig::new(Protocol::Responses, [says("Hi.")]).model("gpt-4.1");
    listed.succeeds().await;
    assert_eq!(listed.mock.last().json.get("include"), None);

    let deployment = Mock::answer(|request| match request.json.get("include") {
        Some(_) => {
            let message = "Encrypted content is not supported with this model.";
            Reply::raw(400, json!({"error": {"message": message, "param": "include"}}).to_string())
        }
        None => says("Hi."),
    });
    let unlisted = Rig::on(Protocol::Responses, deployment).model("my-deployment");
    let agent = unlisted.agent();
    for requests in [2, 3] {
        assert_eq!(finish(agent.stream("Go")).await.text, "Hi.");
        assert_eq!(unlisted.request_count(), requests);
    }
}
