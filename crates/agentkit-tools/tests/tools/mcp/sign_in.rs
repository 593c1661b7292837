//! Servers that need a sign-in.

use std::{fs, sync::Arc, time::Duration};

use agentkit_core::{
    Decision, ErrorKind, Mail, QueryOptions, Resume, Session, SessionManager, json,
    testing::{ScriptedProvider, ToolContextBuilder},
};
use agentkit_tools::{ElicitationAnswer, Mcp, McpOAuth, McpServer, McpState, SignInLink};
use axum::http::StatusCode;
use futures::future::join_all;
use tokio::sync::{Mutex, mpsc};

use super::{authority::*, call, tool, web_server::*};
use crate::{
    fixture::{assert_has, eventually},
    turns::{builder, calls, obedient, offers, results, run},
};

/// An application, and the server that it uses.
struct App {
    authority: Arc<Authority>,
    tokens: Tokens,
    oauth: McpOAuth,
    mcp: Mcp,
    links: Mutex<mpsc::UnboundedReceiver<SignInLink>>,
}

impl App {
    async fn start(era: Era) -> Self {
        let (authority, tokens) = (Arc::new(Authority::start(era).await), Tokens::default());
        let (sender, links) = mpsc::unbounded_channel();
        let oauth = McpOAuth::new("http://127.0.0.1:1/back", tokens.clone(), move |link| {
            sender.send(link).unwrap();
            async { Ok(()) }
        });
        let mcp = Mcp::new([authority.server.config().oauth(oauth.clone())]);
        Self { authority, tokens, oauth, mcp, links: links.into() }
    }

    /// The application after `ada` has signed in, without an owner.
    async fn signed_in(era: Era) -> Self {
        let app = Self::start(era).await;
        app.sign_in(&app.mcp, "ada").await;
        app
    }

    fn config(&self) -> McpServer {
        self.authority.server.config().oauth(self.oauth.clone())
    }

    /// Another process, which shares only the store.
    fn replica(&self) -> Mcp {
        let show = |_| async { panic!("a link was shown") };
        let oauth = McpOAuth::new("http://127.0.0.1:1/back", self.tokens.clone(), show);
        Mcp::new([self.authority.server.config().oauth(oauth)])
    }

    async fn sign_in(&self, mcp: &Mcp, user: &str) {
        let callback = self.authority.approve(&mcp.sign_in_link("s").await.unwrap(), user);
        assert_eq!(mcp.finish_sign_in(&callback).await.unwrap(), "s");
        assert_eq!(mcp.start().await[0].state, McpState::Connected);
    }

    async fn link(&self) -> SignInLink {
        self.links.lock().await.recv().await.unwrap()
    }

    /// Runs `work`, while `user` opens the one link that it shows.
    async fn approving<T>(&self, user: &str, work: impl Future<Output = T>) -> (T, SignInLink) {
        let mut work = std::pin::pin!(work);
        let link = tokio::select! {
            _ = &mut work => panic!("no link was shown"),
            link = self.link() => link,
        };
        let owners = link.context.owners().iter();
        let mcp = owners.fold(self.mcp.clone(), |mcp, owner| mcp.for_owner(owner));
        let callback = self.authority.approve(&link.url, user);
        let (result, finished) = tokio::join!(work, mcp.finish_sign_in(&callback));
        finished.unwrap();
        (result, link)
    }

    async fn session(&self, provider: &ScriptedProvider, owner: &str) -> Session {
        let agent = builder(provider).hook(self.mcp.clone()).build().unwrap();
        agent.for_owner(owner).create_session(QueryOptions::new()).await.unwrap()
    }

    fn callers(&self) -> Vec<String> {
        self.authority.ledger().calls.iter().map(|(user, _)| user.clone()).collect()
    }

    fn refreshes(&self) -> usize {
        self.authority.ledger().count("/token", "grant_type=refresh_token")
    }
}

async fn echo(mcp: &Mcp) -> Result<String, String> {
    call(mcp, "echo", text("hi")).await
}

#[tokio::test]
async fn the_model_asks_for_a_sign_in_and_then_has_the_tools() {
    for era in ERAS {
        let (app, provider) = (App::start(era).await, obedient());
        let session = app.session(&provider, "ada").await;
        // A turn that does not need the server neither waits nor shows a link.
        run(&session, &[]).await;
        assert_eq!(offers(&provider), [["mcp__s__sign_in"]]);
        assert_eq!(app.mcp.for_owner("ada").status()[0].state, McpState::NeedsSignIn);
        assert!(app.tokens.all().is_empty());

        let turn = [("mcp__s__sign_in", json!({})), ("mcp__s__echo", text("hi"))];
        let (results, link) = app.approving("ada", run(&session, &turn)).await;
        assert_has(&results[0], "is signed in");
        assert_eq!((&*results[1], &*link.server), ("hi", "s"));
        assert_eq!(link.context.session_id(), Some(session.id()));
        assert!(!offers(&provider).pop().unwrap().contains(&"mcp__s__sign_in".into()));

        let restarted = app.replica().for_owner("ada");
        assert_eq!(restarted.start().await[0].state, McpState::Connected);
        assert_eq!(app.authority.ledger().count("/register", ""), 1);
    }
}

#[tokio::test]
async fn a_call_has_the_token_of_its_own_owner_and_of_no_other() {
    for era in ERAS {
        let app = App::signed_in(era).await;
        let owners: [&[&str]; 4] = [&["acme"], &["acme", "bob"], &["acme\",\"bob"], &["Acme"]];
        let of = |owners: &[&str]| owners.iter().fold(app.mcp.clone(), |mcp, o| mcp.for_owner(o));
        for owners in owners {
            assert_eq!(of(owners).start().await[0].state, McpState::NeedsSignIn);
            app.sign_in(&of(owners), &owners.join(">")).await;
        }
        // The tool comes from the list of one owner, and is called for each.
        let echo = tool(&app.mcp, "mcp__s__echo");
        let calls = owners.iter().cycle().take(20).map(|owners| {
            let context = owners.iter().fold(ToolContextBuilder::new(), |c, o| c.for_owner(o));
            echo.call(text(owners.join(">")), context.build())
        });
        assert!(join_all(calls).await.iter().all(Result::is_ok));
        let calls = app.authority.ledger().calls.clone();
        assert_eq!(calls.len(), 20);
        assert!(calls.iter().all(|(user, call)| call["arguments"] == text(user)), "{calls:?}");

        let provider = obedient();
        run(&app.session(&provider, "stranger").await, &[]).await;
        assert_eq!(offers(&provider), [["mcp__s__sign_in"]]);
    }
}

#[tokio::test]
async fn a_link_works_once_and_only_for_its_owner() {
    let app = App::start(Era::Modern).await;
    let (ada, eve) = (app.mcp.for_owner("ada"), app.mcp.for_owner("eve"));
    let link = eve.sign_in_link("s").await.unwrap();
    assert_eq!(eve.sign_in_link("s").await.unwrap(), link);
    assert_ne!(ada.sign_in_link("s").await.unwrap(), link);
    let callback = app.authority.approve(&link, "ada");
    for (mcp, callback) in
        [(&ada, &*callback), (&app.mcp, &callback), (&eve, "/back"), (&eve, "?é")]
    {
        assert_eq!(
            mcp.finish_sign_in(callback).await.unwrap_err().kind(),
            ErrorKind::InvalidRequest
        );
    }
    assert_eq!(app.authority.ledger().count("/token", ""), 0);
    eve.finish_sign_in(callback.trim_start_matches("http://127.0.0.1:1")).await.unwrap();
    assert_has(eve.finish_sign_in(&callback).await.unwrap_err().message(), "used already");

    let callback = app.authority.approve(&ada.sign_in_link("s").await.unwrap(), "ada");
    for value in app.tokens.all().values_mut() {
        *value = value.replace("\"expires_at\":", "\"expires_at\":1,\"was\":");
    }
    assert_has(ada.finish_sign_in(&callback).await.unwrap_err().message(), "has expired");
    assert_eq!(ada.sign_in_link("other").await.unwrap_err().kind(), ErrorKind::Config);
}

#[tokio::test]
async fn a_store_that_mixes_up_keys_gives_no_token_away() {
    let app = App::start(Era::Modern).await;
    app.sign_in(&app.mcp.for_owner("ada"), "ada").await;
    let (key, value) = app.tokens.all().pop_first().unwrap();
    app.tokens.all().extend([(key.replace("ada", "ADA"), value), (key, "{damaged".into())]);
    let status = app.mcp.for_owner("ADA").start().await;
    assert_has(super::failure(&status[0]), "the value of another key");
    assert_eq!(app.replica().for_owner("ada").start().await[0].state, McpState::NeedsSignIn);
}

#[tokio::test]
async fn any_process_can_finish_a_sign_in_or_end_it() {
    let (app, provider) = (App::start(Era::Legacy).await, obedient());
    let (ada, bob) = (app.session(&provider, "ada").await, app.session(&provider, "bob").await);
    let turn = [("mcp__s__sign_in", json!({})), ("mcp__s__echo", text("hi"))];
    let (results, _) = tokio::join!(run(&ada, &turn), async {
        let callback = app.authority.approve(&app.link().await.url, "ada");
        app.replica().for_owner("ada").finish_sign_in(&callback).await.unwrap()
    });
    assert_eq!(results[1], "hi");

    run(&bob, &[]).await;
    app.sign_in(&app.replica().for_owner("bob"), "bob").await;
    assert_eq!(run(&bob, &turn[1..]).await, ["hi"]);

    app.replica().for_owner("bob").sign_out("s").await.unwrap();
    assert!(app.tokens.all().keys().all(|key| key.contains("ada")));
    assert_eq!(app.approving("robert", run(&bob, &turn[1..])).await.0, ["hi"]);
    assert_eq!(app.callers(), ["ada", "bob", "robert"]);
}

#[tokio::test]
async fn a_token_is_refreshed_once_for_all_calls_and_an_outage_costs_no_sign_in() {
    for era in ERAS {
        let app = App::signed_in(era).await;
        app.authority.ledger().access.clear();
        for result in join_all((0..8).map(|_| echo(&app.mcp))).await {
            assert_eq!(result.unwrap(), "hi");
        }
        assert_eq!((app.refreshes(), app.callers().len()), (1, 8));

        for body in ["", r#"{"error":"temporarily_unavailable"}"#] {
            app.authority.ledger().access.clear();
            app.authority.ledger().next_refusal =
                Some((StatusCode::SERVICE_UNAVAILABLE, body.into()));
            assert_has(&echo(&app.mcp).await.unwrap_err(), "authorisation server is unavailable");
            assert_eq!(echo(&app.mcp).await.unwrap(), "hi");
        }
        assert!(app.links.lock().await.is_empty());
    }
}

#[tokio::test]
async fn a_token_is_refreshed_before_it_expires() {
    let app = App::start(Era::Legacy).await;
    app.authority.ledger().expires_in = Some(2);
    app.sign_in(&app.mcp, "ada").await;
    tokio::time::sleep(Duration::from_millis(1100)).await;
    let before = app.refreshes();
    assert_eq!(echo(&app.mcp).await.unwrap(), "hi");
    assert!(app.refreshes() > before);
    assert_eq!(app.authority.ledger().count("/mcp", "tools/call"), 1);
}

#[tokio::test]
async fn a_sign_in_that_ends_while_a_form_is_open_is_renewed_and_the_call_goes_on() {
    for era in ERAS {
        let app = App::signed_in(era).await;
        let authority = Arc::clone(&app.authority);
        let config = app.config().timeout(Duration::from_secs(60)).on_elicitation(move |_| {
            // An older server's call is still open, so only a refresh can carry the answer to it.
            match era {
                Era::Legacy => authority.ledger().access.clear(),
                Era::Modern => authority.ledger().revoke(),
            }
            async { ElicitationAnswer::Accept(json!({"name": "Ada"})) }
        });
        let mcp = super::started(Mcp::new([config])).await;
        let ask = call(&mcp, "ask", json!({}));
        let answer = match era {
            Era::Legacy => ask.await,
            Era::Modern => app.approving("ada", ask).await.0,
        };
        assert_has(&answer.unwrap(), "Ada");
        let calls = app.authority.ledger().calls.clone();
        assert_eq!(calls.iter().filter(|(_, call)| call["requestState"].is_null()).count(), 1);
    }
}

#[tokio::test]
async fn calls_share_one_link_and_wait_beyond_their_timeout() {
    let app = App::signed_in(Era::Modern).await;
    let mcp = super::started(Mcp::new([app.config().timeout(Duration::from_secs(3))])).await;
    app.authority.ledger().revoke();
    let (results, ()) = tokio::join!(join_all((0..3).map(|_| echo(&mcp))), async {
        let links = [app.link().await.url, app.link().await.url, app.link().await.url];
        assert!(links.iter().all(|link| *link == links[0]));
        assert_eq!(mcp.status()[0].state, McpState::NeedsSignIn);
        tokio::time::sleep(Duration::from_millis(3200)).await;
        mcp.finish_sign_in(&app.authority.approve(&links[0], "ada")).await.unwrap();
    });
    assert_eq!(results, vec![Ok("hi".to_owned()); 3]);
    assert_eq!((app.callers().len(), &mcp.status()[0].state), (3, &McpState::Connected));
}

#[tokio::test]
async fn a_call_without_a_sign_in_does_not_run_and_leaves_the_session_usable() {
    let (app, provider) = (App::start(Era::Legacy).await, obedient());
    let (ada, session) = (app.mcp.for_owner("ada"), app.session(&provider, "ada").await);
    app.sign_in(&ada, "ada").await;
    app.authority.ledger().revoke();
    let turn = [("mcp__s__echo", text("hi"))];

    let (results, _) = tokio::join!(run(&session, &turn), async {
        let state = &fields(&app.link().await.url)["state"];
        let error = ada.finish_sign_in(&format!("/back?error=access_denied&state={state}")).await;
        assert_has(error.unwrap_err().message(), "access_denied");
    });
    assert_has(&results[0], "did not run");
    assert_has(&results[0], "it was refused");

    let (results, link) = tokio::join!(run(&session, &turn), async {
        let link = app.link().await;
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(601)).await;
        tokio::time::resume();
        link
    });
    assert_has(&results[0], "did not complete it within 10 minutes");
    assert!(app.callers().is_empty());

    // The link outlives the call that showed it.
    ada.finish_sign_in(&app.authority.approve(&link.url, "ada")).await.unwrap();
    assert_eq!(run(&session, &turn).await, ["hi"]);
}

#[tokio::test]
async fn a_turn_that_waited_for_approval_goes_on_after_its_sign_in_has_ended() {
    let (app, provider) = (App::signed_in(Era::Modern).await, obedient());
    let sessions = SessionManager::default();
    let open = |mcp: Mcp| {
        let agent = builder(&provider).hook(mcp).session_manager(sessions.clone());
        agent.approver(|_| async { Decision::Suspend }).build().unwrap().default_session()
    };
    let suspend = async || {
        let turn = open(app.mcp.clone()).stream(calls(&[("mcp__s__echo", text("hi"))]));
        Resume::new().decide(turn.finish().await.unwrap().approval.unwrap().id, Decision::Allow)
    };
    let resume = suspend().await;
    app.authority.ledger().access.clear();
    let turn = open(app.replica()).resume_turn(resume).finish().await.unwrap();
    assert_eq!(results(&turn.messages), ["hi"]);

    let resume = suspend().await;
    app.authority.ledger().revoke();
    let (turn, _) = app.approving("ada", open(app.mcp.clone()).resume_turn(resume).finish()).await;
    assert_eq!(results(&turn.unwrap().messages), ["hi"]);

    // A new process has no list of tools, so it can only offer the sign-in.
    let resume = suspend().await;
    app.authority.ledger().revoke();
    let turn = open(app.replica()).resume_turn(resume).finish().await.unwrap();
    assert_has(&results(&turn.messages)[0], "mcp__s__sign_in");
    assert_eq!(offers(&provider).pop().unwrap(), ["mcp__s__sign_in"]);
    assert_eq!(app.callers().len(), 2);
}

#[tokio::test]
async fn a_worker_that_is_stopped_while_it_waits_for_a_sign_in_leaves_the_link_to_the_next() {
    let (app, provider) = (App::start(Era::Modern).await, obedient());
    app.sign_in(&app.mcp.for_owner("ada"), "ada").await;
    let store = agentkit_core::MemoryStore::new();
    let replica = |mcp: Mcp| {
        let agent =
            builder(&provider).hook(mcp).session_manager(SessionManager::new(store.clone()));
        agent.build().unwrap()
    };
    let (old, new) = (replica(app.mcp.clone()), replica(Mcp::new([app.config()])));
    let session = new.for_owner("ada").create_session(QueryOptions::new()).await.unwrap();
    app.authority.ledger().revoke();
    let turn = [
        ("mcp__s__echo", text("hi")),
        ("mcp__s__sign_in", json!({})),
        ("mcp__s__echo", text("hi")),
    ];
    session.send(Mail::new("a", json!(turn).to_string())).await.unwrap();
    old.worker().start().await.unwrap();
    let first = app.link().await;
    old.drain(Duration::ZERO).await;

    new.worker().start().await.unwrap();
    let (turn, second) = app.approving("ada", session.answer("a", Duration::from_secs(60))).await;
    assert_eq!(first.url, second.url);
    let results = results(&turn.unwrap().messages);
    assert_has(&results[0], "outcome is unknown");
    assert_eq!((&*results[2], app.callers()), ("hi", vec!["ada".to_owned()]));
}

/// The fixture is never changed. It has the sign-in of `ada`, whose token has expired, and an open link
/// of `bob`. Those two times are false, and the server's port was 2.
#[tokio::test]
async fn the_sign_ins_of_release_0_2_0_go_on() {
    let app = App::start(Era::Modern).await;
    let port = reqwest::Url::parse(&app.authority.server.url).unwrap().port().unwrap();
    let stored = include_str!("../../fixtures/0.2.0/tokens.json")
        .replace("127.0.0.1:2", &format!("127.0.0.1:{port}"))
        .replace("127.0.0.1%3A2", &format!("127.0.0.1%3A{port}"));
    *app.tokens.all() = serde_json::from_str(&stored).unwrap();
    app.authority.ledger().refresh.insert(format!("{SECRET}/4."), ("ada".into(), "read".into()));

    let (ada, bob) = (app.replica().for_owner("ada"), app.replica().for_owner("bob"));
    assert_eq!(ada.start().await[0].state, McpState::Connected);
    let link = bob.sign_in_link("s").await.unwrap();
    assert_has(&stored, &link);
    bob.finish_sign_in(&app.authority.approve(&link, "bob")).await.unwrap();
    for owner in ["ada", "bob"] {
        let context = ToolContextBuilder::new().for_owner(owner).build();
        tool(&ada, "mcp__s__echo").call(text("hi"), context).await.unwrap();
    }
    assert_eq!((app.callers(), app.refreshes()), (vec!["ada".to_owned(), "bob".to_owned()], 1));
    assert_eq!(app.authority.ledger().count("/register", ""), 0);
}

#[tokio::test]
async fn a_further_scope_is_asked_for_together_with_the_earlier_ones() {
    let app = App::signed_in(Era::Modern).await;
    app.authority.ledger().scope_for_calls = Some("write");
    let (result, link) = app.approving("ada", echo(&app.mcp)).await;
    assert_eq!((&*result.unwrap(), &*fields(&link.url)["scope"]), ("hi", "read write"));

    // Asking for a scope that was granted already would change nothing.
    app.authority.ledger().access.values_mut().for_each(|(_, scopes)| scopes.clear());
    assert_has(&echo(&app.mcp).await.unwrap_err(), "does not allow this");
    assert_eq!(app.callers().len(), 1);
}

#[tokio::test]
async fn a_token_goes_to_no_other_server() {
    let (app, other) = (App::signed_in(Era::Modern).await, Authority::start(Era::Modern).await);
    let namesake = Mcp::new([other.server.config().oauth(app.oauth.clone())]);
    assert_eq!(namesake.start().await[0].state, McpState::NeedsSignIn);
    other.ledger().requests.clear();

    app.authority.ledger().redirect = Some(("/mcp", other.server.url.clone()));
    assert_has(&echo(&app.mcp).await.unwrap_err(), "307");
    let elsewhere = other.server.url.replace("/mcp", "/token");
    app.authority.ledger().redirect = Some(("/token", elsewhere.clone()));
    app.authority.ledger().metadata = json!({"token_endpoint": elsewhere});
    app.authority.ledger().access.clear();
    echo(&app.mcp).await.unwrap_err();
    assert!(app.refreshes() > 0);
    assert_eq!(other.ledger().requests, []);
}

#[tokio::test]
async fn a_client_of_the_application_goes_only_to_its_issuer() {
    let (app, other) = (App::start(Era::Modern).await, Authority::start(Era::Modern).await);
    app.authority.ledger().metadata = json!({"registration_endpoint": null});
    assert_has(app.mcp.sign_in_link("s").await.unwrap_err().message(), "`McpOAuth::client`");
    let issuer = app.authority.server.url.replace("mcp", "");
    let oauth = app.oauth.clone().client(&issuer, "own", Some("own-secret"));
    // `own:own-secret` in Base64.
    let has_secret = |at: &Authority| {
        at.ledger().requests.iter().any(|(_, auth, _)| auth == "Basic b3duOm93bi1zZWNyZXQ=")
    };
    for (authority, expected) in [(&*app.authority, true), (&other, false)] {
        let mcp = Mcp::new([authority.server.config().oauth(oauth.clone())]);
        let link = mcp.sign_in_link("s").await.unwrap();
        mcp.finish_sign_in(&authority.approve(&link, "ada")).await.unwrap();
        assert_eq!((link.contains("client_id=own"), has_secret(authority)), (expected, expected));
    }
    assert!(app.tokens.all().values().all(|value| !value.contains("own-secret")));
}

#[tokio::test]
async fn a_link_is_never_a_script_and_a_key_of_the_config_is_left_alone() {
    let app = App::start(Era::Modern).await;
    for key in ["authorization_endpoint", "token_endpoint", "registration_endpoint"] {
        app.authority.ledger().metadata = json!({key: "javascript:void(0)"});
        assert_has(app.mcp.sign_in_link("s").await.unwrap_err().message(), "is not on HTTPS");
    }
    let keyed = Mcp::new([app.config().header("authorization", "Bearer wrong")]);
    assert_has(super::failure(&keyed.start().await[0]), "HTTP 401");
}

#[tokio::test]
async fn no_token_reaches_an_error_a_trace_or_a_session() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    let _logging =
        tracing::subscriber::set_default(subscriber.with_writer(log.reopen().unwrap()).finish());
    let mut seen = String::new();
    for era in ERAS {
        let (app, provider) = (App::start(era).await, obedient());
        let (ada, session) = (app.mcp.for_owner("ada"), app.session(&provider, "ada").await);
        let callback = app.authority.approve(&ada.sign_in_link("s").await.unwrap(), "ada");
        app.authority.ledger().codes.clear();
        seen += &format!("{:?}", ada.finish_sign_in(&callback).await.unwrap_err());
        app.sign_in(&ada, "ada").await;

        let turn = [("mcp__s__echo", text("hi"))];
        let token = app.authority.ledger().access.keys().next().unwrap().clone();
        let result = format!(r#"{{"jsonrpc":"2.0","id":ID,"result":{}}}"#, text(&token));
        let error = format!(r#"{{"jsonrpc":"2.0","id":ID,"error":"Bad: {token}"}}"#);
        for answer in [
            ("application/json", result.replace('/', "\\/")),
            ("text/event-stream", format!("data: {error}\n\n")),
            ("text/plain", token),
        ] {
            app.authority.server.data().next_answer = Some(answer);
            assert_has(&run(&session, &turn).await[0], "[redacted]");
        }
        app.authority.ledger().revoke();
        let (_, link) = app.approving("ada", run(&session, &turn)).await;
        let sent = json!(provider.requests().pop().unwrap().messages);
        assert!(!sent.to_string().contains("/authorize"));
        seen += &format!("{sent} {link:?} {ada:?} {:?} {:?}", app.oauth, app.config());
    }
    seen += &fs::read_to_string(&log).unwrap();
    assert_has(&seen, "invalid_grant");
    assert_has(&seen, "rmcp::transport::auth");
    assert_eq!(seen.lines().find(|line| line.contains(SECRET)), None);
}

#[tokio::test]
async fn the_connections_of_many_owners_are_bounded() {
    let app = App::start(Era::Modern).await;
    let ada = app.mcp.for_owner("ada");
    app.sign_in(&ada, "ada").await;
    let echo = tool(&ada, "mcp__s__echo");
    eventually("listening", || !app.authority.server.data().streams.is_empty()).await;
    for owner in 0..256 {
        app.mcp.for_owner(&owner.to_string()).status();
    }
    let streams = app.authority.server.data().streams.clone();
    eventually("closed", || streams.iter().all(|(_, stream)| stream.is_closed())).await;
    echo.call(text("hi"), ToolContextBuilder::new().for_owner("ada").build()).await.unwrap();
    assert_eq!(app.callers(), ["ada"]);
}
