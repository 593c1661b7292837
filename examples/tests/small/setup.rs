//! `.env`, and settings that are missing or wrong.

use std::fs;

use agentkit_mock::{Mock, Protocol, Reply};
use tempfile::TempDir;

use crate::{
    EXAMPLES,
    process::{Ended, assert_has, command, run, saved_forms},
};

fn server() -> Mock {
    Mock::answer(|_| Reply::new().text("Hello."))
}

/// `mock` is also the proxy, so a request that fell back to a vendor's host would end there.
fn run_with(mock: &Mock, example: &str, dot_env: &[u8], variables: &[(&str, &str)]) -> Ended {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(".env"), dot_env).unwrap();
    let mut command = command(example);
    command.current_dir(&folder).env("HTTPS_PROXY", mock.url()).envs(variables.iter().copied());
    run(&mut command, "Hello\n")
}

fn dot_env(mock: &Mock) -> String {
    format!(
        "AGENTKIT_BACKEND=openai-chat\n# Für später\nAGENTKIT_BASE_URL={}\n\n\
         export AGENTKIT_MODEL=\"file-model\"\nAGENTKIT_API_KEY=file-key\n",
        mock.url()
    )
}

#[test]
fn dot_env_reads_the_same_however_it_was_saved() {
    let mock = server();
    for (example, saved) in EXAMPLES.iter().cycle().zip(saved_forms(&dot_env(&mock))) {
        assert_eq!(run_with(&mock, example, &saved, &[]).with_status(0).stdout, "Hello.\n");
        let request = mock.last();
        assert_eq!((request.protocol, request.model()), (Protocol::Chat, "file-model"));
        assert_eq!(request.header("authorization"), Some("Bearer file-key"));
    }
}

#[test]
fn lines_for_other_programs_do_not_matter() {
    let mock = server();
    let doubling = format!("A=x\n{}", "A=${A}${A}\n".repeat(60));
    let around: [(&[u8], &[u8]); 10] = [
        (b"APP_NAME=Corner Shop", b"not a variable"),
        (b"OWNER=O'Neil", b"MOTTO=we're_open"),
        (b"OWNER=O'Neil", b"PETS=dogs'"),
        (b"GREETING='tis", b"MOTTO=we're_open"),
        (br#"DIR="C:\Users\me\""#, br#"NAME="x""#),
        (br"DIR=C:\temp\", b"my-app.2nd=1"),
        (b"CITY=K\xf6ln # \xff", b"NUL=\0"),
        (b"# A=\"open", b"OPENAI_ORG=My Org # \""),
        (b"PEM=\"one\ntwo=\n\" # end", b"TEXT='one\ntwo'"),
        (doubling.as_bytes(), b""),
    ];
    for (before, after) in around {
        let file = [before, b"\n", dot_env(&mock).replace('"', "").as_bytes(), after].concat();
        run_with(&mock, "basic", &file, &[]).with_status(0);
        assert_eq!(mock.last().model(), "file-model", "{}", file.escape_ascii());
    }
}

#[test]
fn a_value_can_refer_to_other_variables() {
    let mock = server();
    let file = dot_env(&mock) + "SIZE=7b\nMY_MODEL=m-$SIZE\nAGENTKIT_MODEL=${MY_MODEL} # mine\n";
    run_with(&mock, "basic", file.as_bytes(), &[]).with_status(0);
    assert_eq!(mock.last().model(), "m-7b");
}

#[test]
fn a_directory_named_dot_env_is_passed_over() {
    let (mock, folder) = (server(), TempDir::new().unwrap());
    fs::create_dir(folder.path().join(".env")).unwrap();
    let mut basic = command("basic");
    run(basic.current_dir(&folder).env("AGENTKIT_BASE_URL", mock.url()), "").with_status(0);
    assert_eq!(mock.requests().len(), 1);
}

#[test]
fn a_real_variable_beats_dot_env_unless_it_is_empty() {
    let mock = server();
    for example in EXAMPLES {
        let real = [("AGENTKIT_MODEL", "real-model"), ("AGENTKIT_API_KEY", "")];
        run_with(&mock, example, dot_env(&mock).as_bytes(), &real).with_status(0);
        let request = mock.last();
        assert_eq!(request.model(), "real-model");
        assert_eq!(request.header("authorization"), Some("Bearer file-key"));
    }
}

#[test]
fn the_shipped_template_works_once_a_server_is_named() {
    let mock = server();
    let template = include_str!("../../../.env.example")
        .replace("AGENTKIT_BASE_URL=", &format!("AGENTKIT_BASE_URL={}", mock.url()));
    run_with(&mock, "basic", template.as_bytes(), &[]).with_status(0);
    assert_eq!((mock.last().protocol, mock.last().header("x-api-key")), (Protocol::Claude, None));
}

#[test]
fn a_damaged_dot_env_is_named_and_not_quoted() {
    let mock = server();
    let unmarked_utf16: Vec<_> =
        "A=1\r\nAGENTKIT_MODEL=m\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let doubling = format!("A=x\n{}AGENTKIT_MODEL=$A\n", "A=${A}${A}\n".repeat(60));
    let damaged: [(&[u8], &str); 10] = [
        (b"A=1\nAGENTKIT_API_KEY=sk-secret more\n", "line 2 (AGENTKIT_API_KEY)"),
        (b"A=1\r\n\r\nAGENTKIT_API_KEY=\"sk-secret\r\nB=2\r\n", "line 3 "),
        (b"export AGENTKIT_API_KEYsk-secret\n", "line 1 "),
        (b"# KEY=sk-secret more\nKEY=sk-secret more\nANTHROPIC_API_KEY=${KEY}\n", "line 2 (KEY)"),
        (b"ANTHROPIC_API_KEY: sk-secret==\n", "line 1 (ANTHROPIC_API_KEY)"),
        (doubling.as_bytes(), "64 KiB"),
        (b"AGENTKIT_API_KEY=sk-secret\0\n", "NUL"),
        (&unmarked_utf16, "UTF-16"),
        (b"AGENTKIT_API_KEY=sk-secret\xff\n", "UTF-8"),
        (&b"AGENTKIT_API_KEY=sk-secret\n".repeat(50_000), "1 MiB"),
    ];
    for (example, (content, fault)) in EXAMPLES.iter().cycle().zip(damaged) {
        let ended = run_with(&mock, example, content, &[("AGENTKIT_BASE_URL", &mock.url())]);
        let stderr = ended.with_status(1).stderr;
        assert_has(&stderr, "cannot read .env");
        assert_has(&stderr, fault);
        assert!(!stderr.contains("secret"), "{stderr}");
    }
    assert_eq!(mock.connections(), 0);
}

#[test]
fn a_wrong_setting_names_its_cure_and_sends_nothing() {
    let mock = server();
    let url = mock.url();
    let bare = url.trim_start_matches("http://");
    let cases: [(&[(&str, &str)], &str); 6] = [
        (&[], "set AGENTKIT_API_KEY or ANTHROPIC_API_KEY"),
        (&[("AGENTKIT_BACKEND", "openai")], "set AGENTKIT_API_KEY or OPENAI_API_KEY"),
        (&[("AGENTKIT_BACKEND", "openai-chat")], "set AGENTKIT_API_KEY or OPENAI_API_KEY"),
        (
            &[("AGENTKIT_BACKEND", "gemeni"), ("AGENTKIT_BASE_URL", &url)],
            "one of: azure, bedrock, bedrock-openai, claude, deepseek, foundry, gemini, groq, mistral, \
             ollama, openai, openai-chat, openai-responses, openrouter, vertex",
        ),
        (&[("AGENTKIT_BASE_URL", bare)], "write it like http://"),
        (&[("ANTHROPIC_BASE_URL", "http://")], "ANTHROPIC_BASE_URL: "),
    ];
    for example in EXAMPLES {
        for (variables, cure) in cases {
            let ended = run_with(&mock, example, b"", variables).with_status(1);
            assert_has(&ended.stderr, cure);
            assert_eq!(ended.stdout, "");
        }
    }
    assert_eq!(mock.connections(), 0);
}
