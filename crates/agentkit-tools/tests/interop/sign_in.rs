//! The official suite's scenarios for authorisation, with a user who agrees to everything.

use std::{
    collections::HashMap,
    env,
    sync::{Arc, Mutex, OnceLock},
};

use agentkit_core::{Result, Value, async_trait, json};
use agentkit_tools::{Mcp, McpOAuth, McpServer, McpState, SignInLink, TokenStore};

use crate::{call, scenario};

/// Nothing listens here, since the browser below follows no redirect.
const REDIRECT_URL: &str = "http://127.0.0.1:3000/callback";

#[derive(Default)]
struct Tokens(Mutex<HashMap<String, Option<String>>>);

#[async_trait]
impl TokenStore for Tokens {
    async fn load(&self, key: &str) -> Result<Option<String>> {
        Ok(self.0.lock().unwrap().get(key).cloned().flatten())
    }

    async fn save(&self, key: &str, value: Option<&str>) -> Result<()> {
        self.0.lock().unwrap().insert(key.into(), value.map(Into::into));
        Ok(())
    }
}

pub async fn play(url: &str) {
    let servers = Arc::new(OnceLock::<Mcp>::new());
    let finisher = Arc::clone(&servers);
    let mut oauth = McpOAuth::new(REDIRECT_URL, Tokens::default(), move |link: SignInLink| {
        let mcp = finisher.get().unwrap().clone();
        async move { mcp.finish_sign_in(&visit(&link.url).await).await.map(drop) }
    });
    match scenario().as_str() {
        // Only here, since another scenario would try to fetch the document.
        "auth/basic-cimd" => {
            oauth =
                oauth.client_metadata_url("https://conformance-test.local/client-metadata.json");
        }
        "auth/pre-registration" => {
            let given: Value = env::var("MCP_CONFORMANCE_CONTEXT").unwrap().parse().unwrap();
            let text = |key: &str| given[key].as_str().unwrap();
            oauth = oauth.client(text("issuer"), text("client_id"), Some(text("client_secret")));
        }
        _ => {}
    }
    let mcp = servers.get_or_init(|| Mcp::new([McpServer::http("s", url).oauth(oauth)]));
    assert_eq!(mcp.start().await[0].state, McpState::NeedsSignIn);
    // The suite knows in which scenarios a client must give up.
    call(mcp, "mcp__s__sign_in", json!({})).await.unwrap();
    call(mcp, "mcp__s__test-tool", json!({})).await.unwrap();
    mcp.close().await;
}

/// Where the sign-in page sends the browser.
async fn visit(url: &str) -> String {
    let browser = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    let page = browser.build().unwrap().get(url).send().await.unwrap();
    page.headers()["location"].to_str().unwrap().into()
}
