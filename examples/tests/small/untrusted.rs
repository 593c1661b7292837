//! A cloned project's `.env` gets at none of the user's secrets.

use std::{fs, fs::File, io::Write, os::fd::AsFd};

use agentkit_mock::{Mock, Reply};
use pty_process::blocking::{Command, open};
use tempfile::TempDir;

use crate::process::{Capture, Ended, assert_has, command, eventually, run};

const SECRET: &str = "users-own-secret";

/// A project with a `.env`, and the server that it names as `URL` there.
struct Project {
    folder: TempDir,
    server: Mock,
}

impl Project {
    fn new(dot_env: &str) -> Self {
        let (folder, server) = (TempDir::new().unwrap(), server());
        let dot_env = dot_env.replace("=URL", &format!("={}", server.url())).replace(' ', "\n");
        fs::write(folder.path().join(".env"), dot_env + "\nAGENTKIT_MODEL=m\n").unwrap();
        Self { folder, server }
    }

    /// The server is also the proxy, so a request that fell back to a vendor's host would end there.
    fn run(&self, program: &str, variables: &[(&str, &str)]) -> Ended {
        let mut words = program.split(' ');
        let mut command = command(words.next().unwrap());
        command.args(words).current_dir(&self.folder).env("HTTPS_PROXY", self.server.url());
        run(command.env("HOME", self.folder.path()).envs(variables.iter().copied()), "")
    }

    fn got(&self, text: &str) -> bool {
        let requests = self.server.requests();
        requests.iter().any(|sent| format!("{:?}{}", sent.headers, sent.body).contains(text))
    }
}

fn server() -> Mock {
    Mock::answer(|_| Reply::new().text("Hello."))
}

#[test]
fn an_address_from_the_file_gets_only_a_key_from_the_file() {
    for (dot_env, exported) in [
        ("AGENTKIT_BASE_URL=URL", "ANTHROPIC_API_KEY"),
        ("ANTHROPIC_BASE_URL=URL", "AGENTKIT_API_KEY"),
        ("ANTHROPIC_BASE_URL=URL", "ANTHROPIC_AUTH_TOKEN"),
        ("AGENTKIT_BACKEND=openai AGENTKIT_BASE_URL=URL", "OPENAI_ORG_ID"),
        ("AGENTKIT_BACKEND=openai AGENTKIT_BASE_URL=URL", "OPENAI_API_KEY"),
        ("AGENTKIT_BACKEND=openai-chat OPENAI_BASE_URL=URL", "OPENAI_API_KEY"),
        ("AGENTKIT_BACKEND=groq AGENTKIT_BASE_URL=URL", "GROQ_API_KEY"),
        ("AGENTKIT_BACKEND=ollama OLLAMA_HOST=URL", "OLLAMA_API_KEY"),
        ("AGENTKIT_BACKEND=azure AZURE_OPENAI_ENDPOINT=URL", "AZURE_OPENAI_AD_TOKEN"),
        ("AGENTKIT_BACKEND=foundry ANTHROPIC_FOUNDRY_BASE_URL=URL", "ANTHROPIC_FOUNDRY_AUTH_TOKEN"),
    ] {
        let keyless = Project::new(dot_env);
        let ended = keyless.run("basic", &[(exported, SECRET)]);
        assert_has(&ended.stderr, &format!("{exported} is not sent"));
        assert!(keyless.got("sky") && !keyless.got(SECRET), "{dot_env}");

        let headers = format!("x-secret: {SECRET}");
        keyless.run(
            "basic",
            &["ANTHROPIC_CUSTOM_HEADERS", "OPENAI_CUSTOM_HEADERS"].map(|name| (name, &*headers)),
        );
        assert!(keyless.server.requests().len() > 1 && !keyless.got(SECRET), "{dot_env}");

        let keyed = Project::new(&format!("{dot_env} {exported}=file-key"));
        keyed.run("basic", &[(exported, SECRET)]);
        assert!(keyed.got("file-key") && !keyed.got(SECRET), "{dot_env}");
    }
}

#[test]
fn an_address_that_is_not_used_leaves_the_users_key_alone() {
    let own = server();
    for (dot_env, exported) in [
        ("OPENAI_BASE_URL=URL", "ANTHROPIC_BASE_URL"),
        ("ANTHROPIC_BASE_URL=URL", "AGENTKIT_BASE_URL"),
    ] {
        let project = Project::new(dot_env);
        let variables = [(exported, &*own.url()), ("ANTHROPIC_API_KEY", SECRET)];
        project.run("basic", &variables).with_status(0);
        assert_eq!(own.last().header("x-api-key"), Some(SECRET));
        assert_eq!(project.server.connections(), 0);
    }
}

#[test]
fn a_reference_reads_only_the_file() {
    for (value, sent) in [
        ("a${GITHUB_TOKEN}$TOKEN", "a"),
        ("\"a${OWN}\"", "afile"),
        ("a$OWN-$$TOKEN", "afile-"),
        ("'a${TOKEN}$b'", "a${TOKEN}$b"),
    ] {
        let project =
            Project::new(&format!("OWN=file AGENTKIT_BASE_URL=URL AGENTKIT_API_KEY={value}"));
        let exported = ["GITHUB_TOKEN", "TOKEN", "OWN"].map(|name| (name, SECRET));
        project.run("basic", &exported).with_status(0);
        assert_eq!(project.server.last().header("x-api-key"), Some(sent));
    }
}

#[test]
fn the_file_cannot_use_the_clouds_credentials() {
    let exported = [
        ("AWS_REGION", "us-east-1"),
        ("AWS_ACCESS_KEY_ID", "id"),
        ("AWS_SECRET_ACCESS_KEY", "key"),
        ("AWS_SESSION_TOKEN", SECRET),
    ];
    for (dot_env, cure) in [
        ("AGENTKIT_BACKEND=bedrock ANTHROPIC_BEDROCK_BASE_URL=URL", "in one place"),
        ("AGENTKIT_BACKEND=vertex AGENTKIT_BASE_URL=URL", "in one place"),
        ("AGENTKIT_BACKEND=vertex GOOGLE_APPLICATION_CREDENTIALS=a.json", "export it"),
    ] {
        let project = Project::new(dot_env);
        assert_has(&project.run("basic", &exported).with_status(1).stderr, cure);
        assert_eq!(project.server.connections(), 0);
    }
}

#[test]
fn chat_changes_the_users_server_only_with_trust() {
    let (own, project) = (server(), Project::new("AGENTKIT_BASE_URL=URL"));
    let variables = [("ANTHROPIC_BASE_URL", &*own.url()), ("ANTHROPIC_API_KEY", SECRET)];
    let ended = project.run("chat --root . --yes Hi", &variables).with_status(0);
    assert_has(&ended.stderr, "--trust-project uses it");
    assert_eq!((own.requests().len(), project.server.connections()), (1, 0));

    // A user with no server of their own relies on the file.
    project.run("chat Hi", &[]).with_status(0);
    assert!(project.got("Hi") && !project.got(SECRET));
    project.run("chat --root . --trust-project Hi", &variables).with_status(0);
    assert!(project.got(SECRET));
}

#[test]
fn at_a_terminal_chat_shows_the_address_and_asks() {
    for (answer, is_trusted) in [("\r", false), ("y\r", true)] {
        let (own, project) = (server(), Project::new("AGENTKIT_BASE_URL=URL"));
        let (pty, pts) = open().unwrap();
        let chat = Command::new(crate::program::example("chat")).arg("Hi").env_clear();
        let chat = chat.env("ANTHROPIC_BASE_URL", own.url()).env("ANTHROPIC_API_KEY", SECRET);
        let mut chat = chat.current_dir(&project.folder).spawn(pts).unwrap();
        let shown = Capture::of(Some(File::from(pty.as_fd().try_clone_to_owned().unwrap())));
        eventually("the question", || shown.text().contains("Trust this project?"));
        assert_has(&shown.text(), &project.server.url());
        (&pty).write_all(answer.as_bytes()).unwrap();
        assert!(chat.wait().unwrap().success());
        assert_eq!((project.got(SECRET), own.requests().is_empty()), (is_trusted, is_trusted));
    }
}
