//! A signer of the user's own, and tokens that expire.

use std::{
    sync::{Arc, atomic::AtomicU32, atomic::Ordering::SeqCst},
    time::{Duration, SystemTime},
};

use agentkit::{
    Agent, Claude, Error, ErrorKind, Query, QueryOptions, Result, async_trait,
    http::{ApiKey, HttpOptions, Signer, Unsigned},
};
use agentkit_mock::{Fault, Mock, Protocol, Reply};

use crate::support::{assert_has, provider, quick, say, server};

/// Signs with the tenant and a serial number, and reports what it saw.
#[derive(Default)]
struct Tenants(AtomicU32);

#[async_trait]
impl Signer for Tenants {
    async fn sign(&self, request: &Unsigned<'_>) -> Result<Vec<(String, String)>> {
        let tenant = match request.tags().get("tenant").map(String::as_str) {
            Some("stuck") => std::future::pending().await,
            Some(tenant) => tenant,
            None => return Err(Error::new(ErrorKind::Auth, "no tenant")),
        };
        let bytes: usize = request.body().map(<[u8]>::len).sum();
        assert!(request.headers().any(|header| header == ("content-type", "application/json")));
        Ok(vec![
            (
                "authorization".into(),
                format!("Bearer {tenant}-key-{}", self.0.fetch_add(1, SeqCst)),
            ),
            ("x-saw".into(), format!("{} {} {bytes}", request.method(), request.url())),
        ])
    }
}

fn agent(protocol: Protocol, mock: &Mock, http: HttpOptions) -> Agent {
    let provider = provider(protocol, mock, http.signer(Tenants::default()));
    Agent::builder().provider(provider).build().unwrap()
}

fn from(tenant: &str) -> Query {
    Query::new("Hi").options(QueryOptions::new().tag("tenant", tenant))
}

#[tokio::test]
async fn it_signs_each_attempt_and_redirect_and_its_values_stay_out_of_errors() {
    for protocol in Protocol::ALL {
        let mock = Mock::script([
            Reply::error(Fault::Overloaded),
            Reply::raw(307, "").header("location", format!("/moved{}", protocol.path())),
            Reply::raw(401, r#"{"message":"acme-key-2 is not valid"}"#),
        ]);
        let error =
            agent(protocol, &mock, quick()).stream(from("acme")).finish().await.unwrap_err();
        assert_has(error.message(), "[redacted] is not valid");
        assert_eq!(mock.requests().len(), 3);
        for (number, request) in mock.requests().iter().enumerate() {
            let keys = request.headers.iter().filter(|(name, _)| name == "authorization");
            let keys: Vec<_> = keys.map(|(_, value)| value.clone()).collect();
            assert_eq!(keys, [format!("Bearer acme-key-{number}")]);
            let saw = format!("POST {}{} {}", mock.url(), request.target, request.body.len());
            assert_eq!(request.header("x-saw"), Some(&*saw));
        }
    }
}

#[tokio::test]
async fn a_signer_that_fails_or_hangs_sends_nothing() {
    let mock = server();
    let agent = agent(Protocol::Claude, &mock, quick().idle_timeout(Duration::from_millis(20)));
    assert_eq!(agent.stream("Hi").finish().await.unwrap_err().message(), "no tenant");
    assert_eq!(agent.stream(from("stuck")).finish().await.unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!(mock.connections(), 0);
}

#[tokio::test]
async fn concurrent_calls_share_one_expiring_token() {
    let (mock, fetches) = (Mock::answer(|_| say("Hello.")), Arc::new(AtomicU32::new(0)));
    let token = ApiKey::expiring(move || {
        let token = format!("token-{}", fetches.fetch_add(1, SeqCst));
        async move {
            tokio::task::yield_now().await;
            Ok((token, SystemTime::now() + Duration::from_secs(3600)))
        }
    });
    let claude = Claude::builder().base_url(mock.url()).bearer_token(token).build().unwrap();
    let agent = Agent::builder().provider(claude).build().unwrap();
    futures::future::try_join_all((0..8).map(|_| agent.stream("Hi").finish())).await.unwrap();
    let requests = mock.requests();
    let tokens: Vec<_> = requests.iter().map(|request| request.header("authorization")).collect();
    assert_eq!(tokens, [Some("Bearer token-0"); 8]);
}
