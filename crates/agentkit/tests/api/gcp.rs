//! Google's application default credentials. Every environment here has a temporary home, and one
//! loopback server is both its token server and its metadata service.

use agentkit_claude::{Claude, Host};
use agentkit_core::{
    Environment, ErrorKind, Message, Provider, Result, json, kit::base64, provider::Request,
};
use agentkit_mock::{Mock, Options, Reply};
use aws_lc_rs::{encoding::AsDer, rsa};
use futures::{TryStreamExt, future::try_join_all};
use serde_json::Value;
use tempfile::TempDir;

struct Rig {
    vertex: Mock,
    tokens: Mock,
    home: TempDir,
}

impl Rig {
    /// Its tokens are numbered, and last for `seconds`.
    fn new(seconds: u64) -> Self {
        let tokens = Options::default().unchecked().answer(move |request| {
            let token = format!("token-{}", request.index);
            Reply::raw(200, json!({"access_token": token, "expires_in": seconds}).to_string())
        });
        let vertex = Mock::answer(|_| Reply::new().text("Hi"));
        Self { vertex, tokens, home: TempDir::new().unwrap() }
    }

    /// Writes the file that `gcloud auth application-default login` would.
    fn log_in(&self, mut file: Value) {
        file["token_uri"] = format!("{}/token", self.tokens.url()).into();
        let folder = self.home.path().join(".config/gcloud");
        std::fs::create_dir_all(&folder).unwrap();
        let path = folder.join("application_default_credentials.json");
        std::fs::write(path, file.to_string()).unwrap();
    }

    fn claude(&self, credentials_file: &str) -> Claude {
        let environment = Environment::from_iter([
            ("AGENTKIT_BASE_URL", &*self.vertex.url()),
            ("CLOUD_ML_REGION", "global"),
            ("ANTHROPIC_VERTEX_PROJECT_ID", "acme"),
            ("GCE_METADATA_HOST", &self.tokens.address().to_string()),
            ("GOOGLE_APPLICATION_CREDENTIALS", credentials_file),
            ("HOME", self.home.path().to_str().unwrap()),
        ]);
        Claude::builder().host(Host::Vertex).environment(environment).build().unwrap()
    }
}

async fn call(claude: &Claude) -> Result<()> {
    let request = Request::new("m", vec![Message::user("Hello")]);
    claude.generate(request).try_collect::<Vec<_>>().await.map(drop)
}

fn user() -> Value {
    json!({"type": "authorized_user", "client_id": "i", "client_secret": "s", "refresh_token": "r"})
}

#[tokio::test]
async fn each_kind_of_credentials_gives_one_token_for_all_calls() {
    let key = rsa::KeyPair::generate(rsa::KeySize::Rsa2048).unwrap().as_der().unwrap();
    let label = "PRIVATE KEY-----";
    let pem = format!("-----BEGIN {label}\n{}\n-----END {label}\n", base64(key.as_ref()));
    let account =
        json!({"type": "service_account", "client_email": "a@example.com", "private_key": pem});
    for (file, asked) in [
        (Some(user()), "refresh_token"),
        (Some(account), "jwt-bearer"),
        (None, "/computeMetadata/"),
    ] {
        let rig = Rig::new(3600);
        file.into_iter().for_each(|file| rig.log_in(file));
        let claude = rig.claude("");
        try_join_all((0..8).map(|_| call(&claude))).await.unwrap();
        let requests = rig.vertex.requests();
        let sent: Vec<_> = requests.iter().map(|request| request.header("authorization")).collect();
        assert_eq!(sent, [Some("Bearer token-0"); 8]);
        assert_eq!(rig.tokens.requests().len(), 1);
        assert!(format!("{:?}", rig.tokens.last()).contains(asked), "{asked}");
    }
}

#[tokio::test]
async fn an_expired_token_is_replaced() {
    let rig = Rig::new(0);
    let claude = rig.claude("");
    for token in ["Bearer token-0", "Bearer token-1"] {
        call(&claude).await.unwrap();
        assert_eq!(rig.vertex.last().header("authorization"), Some(token));
    }
}

#[tokio::test]
async fn a_file_that_fails_is_named_and_not_passed_over() {
    let rig = Rig::new(3600);
    rig.log_in(user());
    rig.tokens.push([Reply::raw(400, r#"{"error":"invalid_grant"}"#)]);
    let missing = rig.home.path().join("missing.json");
    for (file, cause) in [("", "rejected"), (missing.to_str().unwrap(), "missing.json")] {
        let error = call(&rig.claude(file)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Auth);
        assert!(error.message().contains(cause), "{error}");
    }
    assert_eq!((rig.vertex.connections(), rig.tokens.requests().len()), (0, 1));
}
