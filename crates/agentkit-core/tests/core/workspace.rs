use std::fs;

use crate::support::*;

async fn instructions(stream: EventStream, provider: &ScriptedProvider) -> String {
    stream.finish().await.unwrap();
    provider.requests().last().unwrap().instructions.as_deref().unwrap_or("none").to_owned()
}

#[tokio::test]
async fn a_stateless_call_reads_the_files_each_time_and_a_session_keeps_its_snapshot() {
    let (root, provider) = (tempfile::tempdir().unwrap(), echo());
    fs::create_dir(root.path().join("sub")).unwrap();
    for (name, text) in [("CLAUDE.md", "C1\n"), ("AGENTS.md", "A1"), ("sub/AGENTS.md", "deep")] {
        fs::write(root.path().join(name), text).unwrap();
    }
    let agent = builder(&provider).instructions("Own.").workspace(root.path()).build().unwrap();
    let session = new_session(&agent).await;
    fs::write(root.path().join("CLAUDE.md"), "C2").unwrap();
    fs::remove_file(root.path().join("AGENTS.md")).unwrap();

    assert_eq!(instructions(agent.stream("x"), &provider).await, "Own.\n\nC2");
    let resumed = agent.resume_session(session.id()).await.unwrap();
    for session in [&session, &resumed, &session.fork().await.unwrap()] {
        assert_eq!(instructions(session.stream("x"), &provider).await, "Own.\n\nC1\n\nA1");
    }
    session.refresh_instructions().await.unwrap();
    assert_eq!(instructions(resumed.stream("x"), &provider).await, "Own.\n\nC2");
}

#[tokio::test]
async fn files_read_the_same_however_they_were_saved() {
    let (root, provider) = (tempfile::tempdir().unwrap(), echo());
    let agent = builder(&provider).workspace(root.path()).build().unwrap();
    assert_eq!(instructions(agent.stream("x"), &provider).await, "none");
    let clean = "# Règles\nBe brief 🙂";
    for text in [
        clean.to_owned(),
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n") + "\r\n",
        clean.replace('\n', "\r"),
    ] {
        let marked = format!("\u{feff}{text}");
        let utf16 =
            |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect::<Vec<_>>();
        for bytes in [text.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            fs::write(root.path().join("AGENTS.md"), bytes).unwrap();
            assert_eq!(instructions(agent.stream("x"), &provider).await, clean);
        }
    }
    for (bytes, words) in [
        (b"R\xe8gles".to_vec(), "not valid UTF-8; save it as UTF-8"),
        (b"B\0e\0".to_vec(), "line 1 holds a NUL"),
        (b"Be brief.\0".to_vec(), "line 1 holds a NUL"),
        (b"# Rules\nBe brief,\0 and be kind.\0\n".to_vec(), "line 2 holds a NUL"),
        (vec![b'x'; (1 << 20) + 1], "1024 KiB"),
    ] {
        fs::write(root.path().join("AGENTS.md"), bytes).unwrap();
        let error = fails(agent.stream("x").finish().await, ErrorKind::Config, words);
        assert!(error.message().contains("AGENTS.md"));
    }
}

#[tokio::test]
async fn a_name_may_differ_in_case() {
    let (root, provider) = (tempfile::tempdir().unwrap(), echo());
    let agent = builder(&provider).workspace(root.path()).build().unwrap();
    fs::write(root.path().join("AGENTS.MD"), "A").unwrap();
    fs::write(root.path().join("claude.md"), "C").unwrap();
    assert_eq!(instructions(agent.stream("x"), &provider).await, "C\n\nA");
    fs::write(root.path().join("AGENTS.md"), "Exact").unwrap();
    assert_eq!(instructions(agent.stream("x"), &provider).await, "C\n\nExact");
}

#[cfg(unix)]
#[tokio::test]
async fn a_link_inside_counts_once_and_a_link_outside_is_refused() {
    let (outer, provider) = (tempfile::tempdir().unwrap(), echo());
    let root = outer.path().join("root");
    fs::create_dir(&root).unwrap();
    fs::write(root.join("AGENTS.md"), "Once.").unwrap();
    fs::write(outer.path().join("private"), "secret").unwrap();
    let agent = builder(&provider).workspace(&root).build().unwrap();
    std::os::unix::fs::symlink("AGENTS.md", root.join("CLAUDE.md")).unwrap();
    assert_eq!(instructions(agent.stream("x"), &provider).await, "Once.");
    fs::remove_file(root.join("CLAUDE.md")).unwrap();
    std::os::unix::fs::symlink("../private", root.join("CLAUDE.md")).unwrap();
    fails(agent.stream("x").finish().await, ErrorKind::Config, "outside the workspace");
}

#[cfg(unix)]
#[tokio::test]
async fn imports_are_bounded_and_stay_in_the_root_and_a_bad_one_stops_nothing() {
    let (outer, provider) = (tempfile::tempdir().unwrap(), echo());
    let root = outer.path().join("root");
    fs::create_dir_all(root.join("docs")).unwrap();
    let put = |name: &str, text: &str| fs::write(root.join(name), text).unwrap();
    let own = "See @docs/style.md, @missing, @docs and me@code.\n`a @code`\n```\n@code\n```\n\
               @../private @link @.env @large @AGENTS.md @1";
    put("CLAUDE.md", own);
    put("AGENTS.md", "AGENT RULES");
    put("docs/style.md", "STYLE @tabs.md#why @../CLAUDE.md");
    put("docs/tabs.md", "TABS @style.md");
    put(".env", "KEY=SECRET");
    put("code", "SECRET");
    put("../private", "SECRET");
    put("large", &"SECRET".repeat(200_000));
    std::os::unix::fs::symlink("../private", root.join("link")).unwrap();
    (1..=6).for_each(|n| put(&n.to_string(), &format!("LEVEL @{}", n + 1)));

    let agent = builder(&provider).workspace(&root).build().unwrap();
    let sent = instructions(agent.stream("x"), &provider).await;
    assert!(sent.starts_with(&format!("{own}\n\nThe text of docs/style.md:\n\nSTYLE")), "{sent}");
    let words = ["See", "STYLE", "TABS", "AGENT RULES", "LEVEL", "SECRET", "is not imported"];
    assert_eq!(words.map(|word| sent.matches(word).count()), [1, 1, 1, 1, 5, 0, 3], "{sent}");
}
