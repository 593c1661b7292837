//! Keys, models and base URLs from the environment.

use agentkit::{Agent, Environment, ErrorKind, Query, QueryOptions, load_provider};
use agentkit_mock::{Protocol, Request};

use crate::support::{agent_in, assert_has, pointing_at, request_of, server};

/// The backend's own variable that ends in `suffix`, and the other vendor's.
fn variables(protocol: Protocol, suffix: &str) -> [String; 2] {
    let mut vendors = ["OPENAI", "ANTHROPIC"];
    if protocol == Protocol::Claude {
        vendors.reverse();
    }
    vendors.map(|vendor| format!("{vendor}_{suffix}"))
}

/// The key, which must be in the protocol's own header and in no other.
fn key_of(request: &Request) -> Option<&str> {
    let (api_key, bearer) = (request.header("x-api-key"), request.header("authorization"));
    if request.protocol == Protocol::Claude {
        assert_eq!(bearer, None);
        return api_key;
    }
    assert_eq!(api_key, None);
    bearer.map(|value| value.strip_prefix("Bearer ").unwrap())
}

#[tokio::test]
async fn the_general_key_beats_the_vendors_and_the_other_vendors_is_never_sent() {
    let mock = server();
    for protocol in Protocol::ALL {
        let [own, other] = variables(protocol, "API_KEY");
        for (general_key, own_key, expected) in [
            (Some("general"), Some("own"), Some("general")),
            (Some(" general\r\n"), None, Some("general")),
            (None, Some("own"), Some("own")),
            (Some(""), Some("own"), Some("own")),
            (Some("  "), Some(""), None),
            (None, None, None),
        ] {
            let mut environment = pointing_at(&mock, protocol.backend()).with(&other, "foreign");
            for (name, key) in [("AGENTKIT_API_KEY", general_key), (&own, own_key)] {
                environment = key.into_iter().fold(environment, |all, key| all.with(name, key));
            }
            let request = request_of(&agent_in(environment), &mock).await;
            assert_eq!(key_of(&request), expected, "{protocol:?}");
            assert!(!format!("{request:?}").contains("foreign"));
        }
    }
}

/// No turn is started, so nothing can reach the vendor.
#[test]
fn the_vendors_server_needs_the_vendors_key() {
    for protocol in Protocol::ALL {
        let [own, other] = variables(protocol, "API_KEY");
        let [_, other_url] = variables(protocol, "BASE_URL");
        let environment = Environment::new()
            .with("AGENTKIT_BACKEND", protocol.backend())
            .with("AGENTKIT_BASE_URL", "")
            .with("AGENTKIT_API_KEY", "")
            .with(other, "foreign")
            .with(other_url, "http://127.0.0.1:1");
        let loaded = load_provider(&environment).err().unwrap();
        let built = Agent::builder().environment(environment).build().unwrap_err();
        for error in [loaded, built] {
            assert_eq!(error.kind(), ErrorKind::Config);
            assert_has(error.message(), &format!("set AGENTKIT_API_KEY or {own}"));
        }
    }
}

#[tokio::test]
async fn the_general_base_url_beats_the_vendors_and_the_other_vendors_is_ignored() {
    let (general, vendor, foreign) = (server(), server(), server());
    for protocol in Protocol::ALL {
        let [own, other] = variables(protocol, "BASE_URL");
        let environment = pointing_at(&general, protocol.backend())
            .with(own, vendor.url())
            .with(other, foreign.url());
        request_of(&agent_in(environment.clone()), &general).await;
        request_of(&agent_in(environment.with("AGENTKIT_BASE_URL", " ")), &vendor).await;
    }
    assert_eq!(foreign.connections(), 0);
}

#[tokio::test]
async fn each_form_of_base_url_reaches_the_endpoint() {
    let mock = server();
    for protocol in Protocol::ALL {
        let path = protocol.path();
        for (suffix, target) in [
            ("", path.to_owned()),
            ("/", path.to_owned()),
            ("/v1", path.to_owned()),
            ("/v1/ \r\n", path.to_owned()),
            (path, path.to_owned()),
            ("/gateway/v1", format!("/gateway{path}")),
            ("/v1?api-version=1", format!("{path}?api-version=1")),
        ] {
            let environment = pointing_at(&mock, protocol.backend())
                .with("AGENTKIT_BASE_URL", mock.url() + suffix);
            assert_eq!(request_of(&agent_in(environment), &mock).await.target, target);
        }
    }
}

#[test]
fn a_bad_base_url_names_its_variable_and_hides_its_secrets() {
    for protocol in Protocol::ALL {
        let [own, _] = variables(protocol, "BASE_URL");
        for name in ["AGENTKIT_BASE_URL", &own] {
            for url in ["localhost:1", "127.0.0.1:1?key=secret", "http://me:secret@127.0.0.1:1"] {
                let environment =
                    Environment::from_iter([("AGENTKIT_BACKEND", protocol.backend()), (name, url)]);
                let error = load_provider(&environment).err().unwrap();
                assert_eq!(error.kind(), ErrorKind::Config);
                assert_has(error.message(), name);
                assert_has(error.message(), "write it like http://");
                assert!(!format!("{error:?}").contains("secret"), "{error:?}");
            }
        }
    }
}

#[tokio::test]
async fn the_model_is_the_querys_the_agents_the_variables_or_the_default() {
    let mock = server();
    let defaults = ["claude-sonnet-5-6", "gpt-6.2-sol", "default"];
    for (protocol, default) in Protocol::ALL.into_iter().zip(defaults) {
        let unset = pointing_at(&mock, protocol.backend());
        let set = unset.clone().with("AGENTKIT_MODEL", " Org/Model-1 ");
        let empty = unset.clone().with("AGENTKIT_MODEL", "");
        for (environment, model) in
            [(unset, default), (empty, default), (set.clone(), "Org/Model-1")]
        {
            let described = load_provider(&environment).unwrap().describe(None).model;
            assert_eq!(described.as_deref(), Some(model));
            assert_eq!(request_of(&agent_in(environment), &mock).await.model(), model);
        }
        let agent = Agent::builder().environment(set).model("agents").build().unwrap();
        assert_eq!(request_of(&agent, &mock).await.model(), "agents");
        let query = Query::new("Hi").options(QueryOptions::new().model("querys"));
        agent.stream(query).finish().await.unwrap();
        assert_eq!(mock.last().model(), "querys");
    }
}

#[test]
fn debug_shows_no_key() {
    let mock = server();
    for protocol in Protocol::ALL {
        let environment = pointing_at(&mock, protocol.backend()).with("AGENTKIT_API_KEY", "secret");
        let builder = Agent::builder().environment(environment.clone());
        let shown = format!("{environment:?} {builder:?} {:?}", agent_in(environment.clone()));
        assert_has(&shown, "AGENTKIT_API_KEY");
        assert!(!shown.contains("secret"), "{shown}");
    }
}

#[tokio::test]
async fn an_environments_http_options_reach_every_backend() {
    for backend in ["claude", "openai", "openai-chat"] {
        let (mock, http) = (server(), agentkit::http::HttpOptions::new().header("x-team", "blue"));
        let agent = agent_in(pointing_at(&mock, backend).with_http(http));
        assert_eq!(request_of(&agent, &mock).await.header("x-team"), Some("blue"));
    }
}

#[tokio::test]
async fn anthropics_token_goes_as_a_bearer_unless_there_is_a_key() {
    let mock = server();
    let environment = pointing_at(&mock, "claude").with("ANTHROPIC_AUTH_TOKEN", "token");
    let request = request_of(&agent_in(environment.clone()), &mock).await;
    assert_eq!(
        [request.header("authorization"), request.header("x-api-key")],
        [Some("Bearer token"), None]
    );
    let request = request_of(&agent_in(environment.with("ANTHROPIC_API_KEY", "key")), &mock).await;
    assert_eq!(key_of(&request), Some("key"));
}

#[tokio::test]
async fn the_vendors_variables_add_headers_below_those_of_the_program() {
    let mock = server();
    for protocol in Protocol::ALL {
        let [own, other] = variables(protocol, "CUSTOM_HEADERS");
        let environment = pointing_at(&mock, protocol.backend())
            .with("AGENTKIT_API_KEY", "key")
            .with(&own, "X-Team: a:b\r\n\nX-Tenant: variable")
            .with(other, "X-Foreign: 1")
            .with("OPENAI_ORG_ID", "org")
            .with("OPENAI_PROJECT_ID", "project")
            .with_http(agentkit::http::HttpOptions::new().header("x-tenant", "program"));
        let request = request_of(&agent_in(environment.clone()), &mock).await;
        let names = ["x-team", "x-tenant", "x-foreign", "openai-organization", "openai-project"];
        let scope = |value| (protocol != Protocol::Claude).then_some(value);
        let expected = [Some("a:b"), Some("program"), None, scope("org"), scope("project")];
        assert_eq!(names.map(|name| request.header(name)), expected);
        assert!(!format!("{request:?}").contains("variable"));
        let error = load_provider(&environment.with(&own, "secret")).err().unwrap();
        assert!(error.message().contains(&own) && !error.message().contains("secret"), "{error}");
    }
}
