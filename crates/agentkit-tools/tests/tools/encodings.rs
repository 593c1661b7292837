use agentkit_core::json;
use encoding_rs::{GBK, SHIFT_JIS, WINDOWS_1251, WINDOWS_1252};

use crate::fixture::{Fixture, assert_has};

type Save = fn(&str) -> Vec<u8>;

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

fn utf32(text: &str, bytes: fn(u32) -> [u8; 4]) -> Vec<u8> {
    format!("\u{FEFF}{text}").chars().map(u32::from).flat_map(bytes).collect()
}

const WORLD: &str = "Zoë wrote 日本語🙂";
const FORMS: [(&str, Save); 12] = [
    (WORLD, |t| t.into()),
    (WORLD, |t| format!("\u{FEFF}{t}").into()),
    (WORLD, |t| utf16(&format!("\u{FEFF}{t}"), u16::to_le_bytes)),
    (WORLD, |t| utf16(&format!("\u{FEFF}{t}"), u16::to_be_bytes)),
    (WORLD, |t| utf16(t, u16::to_le_bytes)),
    (WORLD, |t| utf16(t, u16::to_be_bytes)),
    (WORLD, |t| utf32(t, u32::to_le_bytes)),
    (WORLD, |t| utf32(t, u32::to_be_bytes)),
    ("Le café coûte 3 € à Genève", |t| WINDOWS_1252.encode(t).0.into()),
    ("Привет, это обычный текст", |t| WINDOWS_1251.encode(t).0.into()),
    ("これは日本語の表示です", |t| SHIFT_JIS.encode(t).0.into()),
    ("这是一个简单的中文文件", |t| GBK.encode(t).0.into()),
];

#[tokio::test]
async fn every_form_of_a_file_is_read_searched_and_changed_alike() {
    let f = Fixture::new();
    let path = "my notes é.txt";
    for (words, save) in FORMS {
        for (ending, last) in [("\n", "\n"), ("\r\n", "\n"), ("\r\n", ""), ("\r", "\n")] {
            let file = |text: String| save(&text.replace('\n', ending));
            let case = format!("{:?}", file(format!("{words}\n")));
            f.put(path, file(format!("first\n{words}\nlast{last}")));

            let page = f.ok("Read", json!({"path": path})).await;
            assert_eq!(
                page.split("\n[Not UTF-8").next().unwrap(),
                format!("1\tfirst\n2\t{words}\n3\tlast"),
                "{case}"
            );
            let found = f.ok("Grep", json!({"pattern": format!("^(first|{words}|)$")})).await;
            assert_eq!(found, format!("{path}:1:first\n{path}:2:{words}"), "{case}");

            let (old, new) = (format!("first\n{words}"), format!("1st\n{words}\n{words}"));
            f.ok("Edit", json!({"path": path, "old_string": old, "new_string": new})).await;
            assert_eq!(f.bytes(path), file(format!("{new}\nlast{last}")), "{case}");
            f.ok("Write", json!({"path": path, "content": old})).await;
            assert_eq!(f.bytes(path), file(old), "{case}");
        }
    }
}

#[tokio::test]
async fn an_older_encoding_is_noticed_far_into_a_file() {
    let f = Fixture::new();
    let text = format!("{}Le café est à côté\n", "plain line\n".repeat(30_000));
    f.put("a", WINDOWS_1252.encode(&text).0);
    assert_eq!(f.ok("Grep", json!({"pattern": "café"})).await, "a:30001:Le café est à côté");
    assert_eq!(
        f.ok("Read", json!({"path": "a", "offset": 30_001})).await,
        "30001\tLe café est à côté\n[Not UTF-8. Shown as windows-1252, its most likely encoding.]"
    );
}

#[tokio::test]
async fn characters_survive_the_edges_of_reads() {
    let f = Fixture::new();
    for (_, save) in &FORMS[..8] {
        f.put("a", save(&"x 🙂中\n".repeat(40_000)));
        assert_eq!(f.ok("Grep", json!({"pattern": "[^x 🙂中]"})).await, "No matches.");
        assert_has(&f.ok("Grep", json!({"pattern": "^x 🙂中$"})).await, "40000 lines in 1 file");
    }
}

#[tokio::test]
async fn a_character_that_the_encoding_lacks_is_never_lost() {
    let f = Fixture::new();
    f.put("a", b"Le caf\xe9 est l\xe0\n");
    let error = f.err("Edit", json!({"path": "a", "old_string": "est", "new_string": "→"})).await;
    assert_has(&error, "windows-1252, which has no '→'");
    assert_has(&f.ok("Write", json!({"path": "a", "content": "café →"})).await, "now UTF-8");
    assert_eq!(f.text("a"), "café →");
}

#[tokio::test]
async fn damaged_bytes_are_kept_or_the_edit_is_refused() {
    let f = Fixture::new();
    let edit = json!({"path": "a", "old_string": "old", "new_string": "new"});
    f.put("a", b"caf\xc3\xa9 \xff old");
    assert_has(
        &f.ok("Read", json!({"path": "a"})).await,
        "café \u{FFFD} old\n[\u{FFFD} stands for",
    );
    f.ok("Edit", edit.clone()).await;
    assert_eq!(f.bytes("a"), b"caf\xc3\xa9 \xff new");

    f.put("a", b"\xff\xfeo\0l\0d\0\0\xd8");
    assert_has(&f.err("Edit", edit).await, "looks like UTF-16, but some bytes do not fit");
}

#[tokio::test]
async fn a_guess_from_little_text_is_not_trusted_with_new_characters() {
    let f = Fixture::new();
    let edit = json!({"path": "a", "old_string": "old", "new_string": "щ"});
    let line = "Привет, это обычный текст\n";
    f.put("a", WINDOWS_1251.encode(&format!("{line}old")).0);
    assert_has(&f.err("Edit", edit.clone()).await, "too little text to be sure");
    f.put("a", WINDOWS_1251.encode(&format!("{line}{line}old")).0);
    f.ok("Edit", edit).await;
    assert!(f.bytes("a").ends_with(b"\n\xf9"));
}

#[tokio::test]
async fn a_stray_nul_or_a_no_break_space_is_no_dead_end() {
    let f = Fixture::new();
    f.put("a", "one\0\ntwo\u{A0}words");
    assert_eq!(f.ok("Read", json!({"path": "a"})).await, "1\tone\0\n2\ttwo\u{A0}words");
    assert_eq!(f.ok("Grep", json!({"pattern": "one"})).await, "a:1:one\0");
    let edit = |old| json!({"path": "a", "old_string": old, "new_string": "2"});
    assert_has(&f.err("Edit", edit("two words")).await, "special space U+00A0");
    f.ok("Edit", edit("two\u{A0}words")).await;
    assert_eq!(f.text("a"), "one\0\n2");
}

#[tokio::test]
async fn accents_match_in_either_spelling() {
    let f = Fixture::new();
    f.put("re\u{301}sume\u{301}.txt", "cafe\u{301}s");
    assert_eq!(f.ok("Read", json!({"path": "résumé.txt"})).await, "1\tcafe\u{301}s");
    let found = f.ok("Grep", json!({"pattern": "cafés", "glob": "résumé.*"})).await;
    assert_eq!(found, "re\u{301}sume\u{301}.txt:1:cafe\u{301}s");
    f.ok("Write", json!({"path": "résumé.txt", "content": ""})).await;
    assert_eq!(f.names(".").len(), 1);
}
