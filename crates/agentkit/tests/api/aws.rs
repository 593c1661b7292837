//! SigV4 for both protocols on Bedrock. Every environment here has a temporary home, and its
//! metadata service is switched off or is a loopback server.

use agentkit_claude::Claude;
use agentkit_core::{Environment, ErrorKind, Message, Provider, Result, json, provider::Request};
use agentkit_mock::{Mock, Options, Protocol, Reply};
use agentkit_openai::{Host, OpenAi};
use aws_lc_rs::{digest, hmac};
use futures::{TryStreamExt, future::try_join_all};
use tempfile::TempDir;

const KEY_ID: &str = "FAKEACCESSKEYID";
const SECRET: &str = "fake-secret-key";
const SESSION: &str = "fake-session-token";

/// The `authorization` header that a server expects for the `signed` headers of a request.
fn authorization(request: &agentkit_mock::Request, service: &str, signed: &str) -> String {
    let sha256 = |text: &str| hex::encode(digest::digest(&digest::SHA256, text.as_bytes()));
    let header = |name| format!("{name}:{}\n", request.header(name).unwrap());
    let headers: String = signed.split(';').map(header).collect();
    let (method, path, body) = (&request.method, &request.target, sha256(&request.body));
    let canonical = format!("{method}\n{path}\n\n{headers}\n{signed}\n{body}");
    let time = request.header("x-amz-date").unwrap();
    let scope = format!("{}/us-east-1/{service}/aws4_request", time.split('T').next().unwrap());
    let text = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha256(&canonical));
    let signature =
        scope.split('/').chain([&*text]).fold(format!("AWS4{SECRET}").into_bytes(), |key, part| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().to_vec()
        });
    let signature = hex::encode(signature);
    format!(
        "AWS4-HMAC-SHA256 Credential={KEY_ID}/{scope}, SignedHeaders={signed}, Signature={signature}"
    )
}

/// The answer is botocore's. The other tests hold our signatures against the same function.
#[test]
fn the_check_gives_the_known_answer() {
    let body = json!({
        "model": "global.anthropic.claude-sonnet-5",
        "max_tokens": 64,
        "messages": [{"role": "user", "content": "Hello"}],
        "stream": true,
    });
    let mut request = agentkit_mock::Request::new(Protocol::Claude, body);
    request.target = "/anthropic/v1/messages".into();
    let headers = [
        ("content-type", "application/json"),
        ("host", "bedrock-runtime.us-east-1.amazonaws.com"),
        ("x-amz-date", "20260102T030405Z"),
        ("x-amz-security-token", SESSION),
    ];
    request.headers.extend(headers.map(|(name, value)| (name.into(), value.into())));
    let signed = "anthropic-version;content-type;host;x-amz-date;x-amz-security-token";
    let header = authorization(&request, "bedrock", signed);
    let known = "Signature=cb0689d4c408f5485a208cd3c62dd2b440edffdbf9770b36d78a67e8734a010c";
    assert!(header.ends_with(known), "{header}");
}

#[track_caller]
fn assert_signed(bedrock: &Mock, service: &str) {
    assert!(!bedrock.requests().is_empty());
    for request in bedrock.requests() {
        let version = if request.protocol == Protocol::Claude { "anthropic-version;" } else { "" };
        let signed = "content-type;host;x-amz-content-sha256;x-amz-date;x-amz-security-token";
        let expected = authorization(&request, service, &format!("{version}{signed}"));
        assert_eq!(request.header("authorization"), Some(&*expected));
        assert_eq!(request.header("x-amz-security-token"), Some(SESSION));
        assert_eq!(request.header("x-api-key"), None);
    }
}

fn setup() -> (Mock, TempDir, Environment) {
    let (bedrock, home) = (Mock::answer(|_| Reply::new().text("Hi")), TempDir::new().unwrap());
    let environment = Environment::from_iter([
        ("AGENTKIT_BASE_URL", &*bedrock.url()),
        ("AWS_REGION", "us-east-1"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("HOME", home.path().to_str().unwrap()),
    ]);
    (bedrock, home, environment)
}

fn claude(environment: Environment) -> Claude {
    Claude::builder().host(agentkit_claude::Host::Bedrock).environment(environment).build().unwrap()
}

fn openai(environment: Environment) -> OpenAi {
    OpenAi::builder().host(Host::Bedrock).environment(environment).build().unwrap()
}

async fn call(provider: &impl Provider) -> Result<()> {
    let request = Request::new("m", vec![Message::user("Grüße")]);
    provider.generate(request).try_collect::<Vec<_>>().await.map(drop)
}

fn with_keys(environment: Environment) -> Environment {
    let environment = environment.with("AWS_ACCESS_KEY_ID", KEY_ID);
    environment.with("AWS_SECRET_ACCESS_KEY", SECRET).with("AWS_SESSION_TOKEN", SESSION)
}

#[tokio::test]
async fn both_protocols_are_signed_and_a_redirect_is_signed_again() {
    let (bedrock, _home, environment) = setup();
    let environment = with_keys(environment);
    call(&claude(environment.clone())).await.unwrap();
    bedrock.push([Reply::raw(307, "").header("location", "/moved/responses")]);
    call(&openai(environment)).await.unwrap();
    let paths: Vec<_> = bedrock.requests().iter().map(|request| request.target.clone()).collect();
    assert_eq!(paths, ["/anthropic/v1/messages", "/openai/v1/responses", "/moved/responses"]);
    assert_signed(&bedrock, "bedrock");
}

#[tokio::test]
async fn mantle_is_another_service_and_a_key_wins_over_a_signature() {
    let (bedrock, _home, environment) = setup();
    let environment = with_keys(environment).with("CLAUDE_CODE_USE_MANTLE", "1");
    call(&claude(environment.clone())).await.unwrap();
    // The loopback server acts as the proxy, so this name is never looked up.
    let by_name = environment.clone().with("AGENTKIT_BASE_URL", "http://bedrock-mantle.invalid");
    let http = agentkit_core::http::HttpOptions::new().proxy(bedrock.url());
    assert_signed(&bedrock, "bedrock-mantle");
    call(&openai(by_name.with_http(http))).await.unwrap();
    assert!(bedrock.last().header("authorization").unwrap().contains("/bedrock-mantle/aws4_"));
    call(&claude(environment.with("AWS_BEARER_TOKEN_BEDROCK", "key"))).await.unwrap();
    assert_eq!(bedrock.last().header("authorization"), Some("Bearer key"));
}

#[tokio::test]
async fn a_profile_is_read_from_the_home_directory() {
    let (bedrock, home, environment) = setup();
    let file = format!(
        "\u{feff}[work]\r\naws_access_key_id = {KEY_ID}\r\naws_secret_access_key = {SECRET}\r\n\
         aws_session_token = {SESSION}\r\n"
    );
    std::fs::create_dir(home.path().join(".aws")).unwrap();
    std::fs::write(home.path().join(".aws/credentials"), file).unwrap();
    call(&claude(environment.with("AWS_PROFILE", "work"))).await.unwrap();
    assert_signed(&bedrock, "bedrock");
}

/// Answers as a container's credential server and as an instance's metadata service.
fn roles() -> Mock {
    Options::default().unchecked().answer(|request| match &*request.target {
        "/broken" => Reply::raw(403, "{}"),
        "/latest/api/token" => Reply::raw(200, "metadata-token"),
        path if path.ends_with("/security-credentials/") => Reply::raw(200, "role"),
        _ => {
            let role = json!({
                "Code": "Success",
                "AccessKeyId": KEY_ID,
                "SecretAccessKey": SECRET,
                "Token": SESSION,
                "Expiration": "2999-01-01T00:00:00Z",
            });
            Reply::raw(200, role.to_string())
        }
    })
}

fn on_instance(environment: Environment, roles: &Mock) -> Environment {
    let environment = environment.with("AWS_EC2_METADATA_SERVICE_ENDPOINT", roles.url());
    environment.with("AWS_EC2_METADATA_DISABLED", "")
}

#[tokio::test]
async fn a_role_is_fetched_once_for_all_calls() {
    for (container, exchanges) in [(true, 1), (false, 3)] {
        let ((bedrock, _home, environment), roles) = (setup(), roles());
        let url = if container { roles.url() + "/role" } else { String::new() };
        let environment = environment.with("AWS_CONTAINER_CREDENTIALS_FULL_URI", url);
        let provider = claude(on_instance(environment, &roles));
        try_join_all((0..8).map(|_| call(&provider))).await.unwrap();
        assert_signed(&bedrock, "bedrock");
        assert_eq!(roles.requests().len(), exchanges);
    }
}

#[tokio::test]
async fn missing_credentials_are_named_and_a_broken_source_is_not_passed_over() {
    let ((bedrock, _home, environment), roles) = (setup(), roles());
    let instance = on_instance(environment.clone(), &roles);
    let broken =
        instance.clone().with("AWS_CONTAINER_CREDENTIALS_FULL_URI", roles.url() + "/broken");
    for (environment, cause) in [
        (environment, "AWS_ACCESS_KEY_ID"),
        (broken, "the container's credential server"),
        (instance.with("AWS_PROFILE", "mistyped"), "AWS_PROFILE"),
    ] {
        let error = call(&claude(environment)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Auth);
        assert!(error.message().contains(cause), "{error}");
    }
    assert_eq!((bedrock.connections(), roles.requests().len()), (0, 1));
}

#[tokio::test]
async fn the_region_is_the_profiles_unless_a_variable_names_one() {
    let (bedrock, home, environment) = setup();
    let file = "[profile work]\nregion = us-gov-west-1\n[profile odd]\nregion = a.example/\n";
    std::fs::create_dir(home.path().join(".aws")).unwrap();
    std::fs::write(home.path().join(".aws/config"), file).unwrap();
    let environment = with_keys(environment).with("AWS_PROFILE", "work");
    for (variable, region) in [("", "/us-gov-west-1/"), ("eu-west-1", "/eu-west-1/")] {
        call(&claude(environment.clone().with("AWS_REGION", variable))).await.unwrap();
        assert!(bedrock.last().header("authorization").unwrap().contains(region));
    }
    let odd = environment.with("AWS_REGION", "").with("AWS_PROFILE", "odd");
    let error = OpenAi::builder().host(Host::Bedrock).environment(odd).build().unwrap_err();
    assert!(error.message().contains("the AWS profile's `region`"), "{error}");
}
