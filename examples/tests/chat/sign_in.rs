//! An MCP server that needs a sign-in, with the test as the browser.

use std::{
    collections::HashMap,
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::PermissionsExt,
};

use agentkit_mock::Reply;
use axum::{
    Json, Router,
    extract::Query,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde_json::{Value, json};
use tokio::{net::TcpListener, runtime::Runtime};

use crate::{
    fixture::{Desk, assert_has, bash, say},
    terminal::{READING, Terminal},
};

const TOKEN: &str = "dummy-access-token";
const TOKEN_FILE: &str = "home/.local/state/agentkit/mcp-tokens.json";
const ARGUMENTS: &str = "--mcp-config servers.json --allow mcp__web";

/// Starts the server `web`, which is its own authorisation server, and names it in `servers.json`.
fn serve(desk: &Desk) -> Runtime {
    let runtime = Runtime::new().unwrap();
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    let servers = json!({"web": {"url": format!("{origin}/mcp")}, "pad": crate::mcp::server(0)});
    desk.put("servers.json", &json!({"mcpServers": servers}).to_string());
    let metadata = json!({
        "issuer": origin,
        "authorization_endpoint": format!("{origin}/authorize"),
        "token_endpoint": format!("{origin}/token"),
        "registration_endpoint": format!("{origin}/register"),
    });
    let app = Router::new()
        .route("/.well-known/oauth-authorization-server", get(Json(metadata)))
        .route("/register", post(Json(json!({"client_id": "chat", "redirect_uris": []}))))
        .route("/token", post(Json(json!({"access_token": TOKEN, "token_type": "Bearer"}))))
        .route("/mcp", post(answer));
    runtime.spawn(axum::serve(listener, app).into_future());
    runtime
}

async fn answer(headers: HeaderMap, Json(request): Json<Value>) -> Response {
    if headers.get("authorization").is_none_or(|value| *value != format!("Bearer {TOKEN}")) {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    let mut result = match request["method"].as_str().unwrap() {
        "server/discover" => json!({
            "supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}},
            "ttlMs": 0, "cacheScope": "private",
        }),
        "tools/list" => json!({"tools": [{"name": "whoami", "inputSchema": {"type": "object"}}]}),
        _ => json!({"content": [{"type": "text", "text": "Ada"}]}),
    };
    result["resultType"] = "complete".into();
    Json(json!({"jsonrpc": "2.0", "id": request["id"], "result": result})).into_response()
}

fn call(tool: &str) -> Reply {
    Reply::new().call(&format!("mcp__web__{tool}"), json!({}))
}

/// Reads the link, and gives the address at which a browser would end.
fn callback(terminal: &mut Terminal) -> String {
    terminal.until("`web`, open this link:");
    terminal.until("/authorize");
    let uri = format!("/{}", terminal.until("\n").trim()).parse().unwrap();
    let Query(asked) = Query::<HashMap<String, String>>::try_from_uri(&uri).unwrap();
    format!("{}?code=c&state={}", asked["redirect_uri"], asked["state"])
}

fn browse(url: &str) -> String {
    let (port, path) = url.strip_prefix("http://127.0.0.1:").unwrap().split_once('/').unwrap();
    let mut socket = TcpStream::connect(("127.0.0.1", port.parse().unwrap())).unwrap();
    write!(socket, "GET /{path} HTTP/1.0\r\n\r\n").unwrap();
    let mut page = String::new();
    socket.read_to_string(&mut page).unwrap();
    page
}

#[test]
fn the_user_signs_in_once_and_only_they_can_read_the_token() {
    let turn = || [call("whoami"), say("Done.")];
    let desk = Desk::new([call("sign_in")].into_iter().chain(turn()).chain(turn()));
    let _server = serve(&desk);
    let mut terminal = Terminal::open(&desk, ARGUMENTS, "1");
    assert_has(&terminal.type_in("/mcp\r"), "needs a sign-in");
    terminal.press("Go\r");
    let callback = callback(&mut terminal);
    assert_has(&browse(&format!("{callback}x")), "400 Bad Request");
    assert_has(&browse(&callback), "Signed in to web.");
    assert_has(&terminal.until(READING), "Done.");
    assert_eq!(desk.mock.last().results().last().unwrap(), "Ada");

    assert_has(&desk.get(TOKEN_FILE).unwrap(), TOKEN);
    let mode = fs::metadata(desk.dir.path().join(TOKEN_FILE)).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    let run = desk.run(&format!("--json {ARGUMENTS} Go")).ok();
    assert_eq!(desk.mock.last().results(), ["Ada"]);
    assert!(!format!("{run:?}").contains(TOKEN));

    terminal.type_in("/sign-out web\r");
    assert_eq!(desk.get(TOKEN_FILE).unwrap(), "{}");
}

#[test]
fn a_script_does_not_wait_for_a_sign_in_and_an_address_can_be_pasted() {
    let desk = Desk::new([call("sign_in"), say("No."), call("whoami"), say("Done.")]);
    let _server = serve(&desk);
    assert_has(&desk.run(&format!("{ARGUMENTS} Go")).ok().err, "`/sign-in web`");
    assert_has(&desk.mock.last().results()[0], "did not run");

    let mut terminal = Terminal::open(&desk, ARGUMENTS, "1");
    terminal.press("/sign-in web\r");
    let callback = callback(&mut terminal);
    terminal.until(READING);
    assert_has(&terminal.type_in(&format!("/sign-in {callback}\r")), "Signed in to `web`.");
    terminal.type_in("Go\r");
    assert_eq!(desk.mock.last().results(), ["Ada"]);
}

#[test]
fn a_damaged_token_file_is_named_and_not_quoted() {
    let desk = Desk::new([say("Done.")]);
    let _server = serve(&desk);
    desk.put(TOKEN_FILE, &json!(TOKEN).to_string());
    let run = desk.run(&format!("{ARGUMENTS} Go")).ok();
    assert_has(&run.err, "mcp-tokens.json`: it is damaged");
    assert!(!run.err.contains(TOKEN));
}

#[test]
#[ignore = "needs bubblewrap"]
fn no_tool_can_read_the_token_file_even_inside_the_root() {
    for (root, folder) in [("home", ".local/state/agentkit"), (".", "home/.local/state/agentkit")] {
        let path = format!("{folder}/mcp-tokens.json");
        let desk = Desk::new([
            bash(&format!("f={folder}; cat $(dirname $f)/plain $f/*; grep -r dummy- .")),
            Reply::new().call("Read", json!({"path": path})),
            Reply::new().call("Grep", json!({"pattern": "dummy-", "path": folder})),
            say("Done."),
        ]);
        desk.put(TOKEN_FILE, &json!({"key": TOKEN}).to_string());
        desk.put("home/.local/state/plain", "Readable.");
        desk.run(&format!("--root {root} --sandbox --yes Go")).ok();
        let results = desk.mock.last().results();
        assert_has(&results[0], "Readable.");
        assert_eq!(
            results.iter().filter(|result| !result.contains(TOKEN)).count(),
            3,
            "{results:?}"
        );
    }
}
