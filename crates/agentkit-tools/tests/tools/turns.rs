//! Turns for the tests of hooks.

use agentkit_core::{
    Agent, AgentBuilder, History, Query, QueryOptions, Session, Value,
    testing::{ScriptedProvider, ScriptedReply},
};

/// A model that makes the calls that its prompt lists, one in each step. See [`calls`].
pub fn obedient() -> ScriptedProvider {
    ScriptedProvider::from_fn(|request| {
        let mut done = 0;
        for message in request.messages.iter().rev() {
            done += message.tool_results().count();
            if let Ok(calls) = serde_json::from_str::<Vec<(String, Value)>>(&message.text()) {
                let call = calls.into_iter().nth(done);
                return call.map_or(ScriptedReply::text("Done."), |(name, input)| {
                    ScriptedReply::tool_call(name, input)
                });
            }
        }
        ScriptedReply::text("A summary.")
    })
}

pub fn calls(calls: &[(&str, Value)]) -> Query {
    serde_json::to_string(calls).unwrap().into()
}

pub fn builder(provider: &ScriptedProvider) -> AgentBuilder {
    Agent::builder().provider(provider.clone())
}

pub async fn session(builder: AgentBuilder) -> Session {
    builder.build().unwrap().create_session(QueryOptions::new()).await.unwrap()
}

/// Runs a turn that makes these calls, and gives the text of each result.
pub async fn run(session: &Session, list: &[(&str, Value)]) -> Vec<String> {
    results(&session.stream(calls(list)).finish().await.unwrap().messages)
}

pub fn results(messages: &History) -> Vec<String> {
    messages.iter().flat_map(|m| m.tool_results()).map(|result| result.text().into()).collect()
}

/// The names of the tools in each request.
pub fn offers(provider: &ScriptedProvider) -> Vec<Vec<String>> {
    let requests = provider.requests();
    requests.iter().map(|r| r.tools.iter().map(|tool| tool.name.clone()).collect()).collect()
}
