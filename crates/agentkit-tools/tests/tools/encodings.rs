use agentkit_core::{Value, json};
use encoding_rs::{GBK, MACINTOSH, SHIFT_JIS, WINDOWS_1251, WINDOWS_1252};

use crate::fixture::{Fixture, assert_has};

type Save = fn(&str) -> Vec<u8>;

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

const WORLD: &str = "Zoë wrote 日本語🙂";
/// Some words, the `encoding` that a call gives, and how the file is saved. A mark outranks a label.
const FORMS: [(&str, &str, Save); 12] = [
    (WORLD, "", |t| t.into()),
    (WORLD, "ascii", |t| t.into()),
    (WORLD, "", |t| format!("\u{FEFF}{t}").into()),
    (WORLD, "latin1", |t| format!("\u{FEFF}{t}").into()),
    (WORLD, "", |t| utf16(&format!("\u{FEFF}{t}"), u16::to_le_bytes)),
    (WORLD, "utf-8", |t| utf16(&format!("\u{FEFF}{t}"), u16::to_be_bytes)),
    (WORLD, "utf-16le", |t| utf16(t, u16::to_le_bytes)),
    (WORLD, "UTF-16BE", |t| utf16(t, u16::to_be_bytes)),
    ("Le café coûte 3 € à Genève", "cp1252", |t| WINDOWS_1252.encode(t).0.into()),
    ("Привет, это обычный текст", "windows-1251", |t| {
        WINDOWS_1251.encode(t).0.into()
    }),
    ("これは日本語の表示です", "shift_jis", |t| SHIFT_JIS.encode(t).0.into()),
    ("这是一个简单的中文文件", "gbk", |t| GBK.encode(t).0.into()),
];

fn edit(old: &str, new: &str, encoding: &str) -> Value {
    json!({"path": "a", "old_string": old, "new_string": new, "encoding": encoding})
}

#[tokio::test]
async fn every_form_of_a_file_is_read_searched_and_changed_alike() {
    let f = Fixture::new();
    let path = "my notes é.txt";
    for (words, encoding, save) in FORMS {
        for (ending, last) in [("\n", "\n"), ("\r\n", "\n"), ("\r\n", ""), ("\r", "\n")] {
            let file = |text: String| save(&text.replace('\n', ending));
            let case = format!("{:?}", file(format!("{words}\n")));
            f.put(path, file(format!("first\n{words}\nlast{last}")));

            let page = f.ok("Read", json!({"path": path, "encoding": encoding})).await;
            assert_eq!(page, format!("1\tfirst\n2\t{words}\n3\tlast"), "{case}");
            let search = json!({"pattern": format!("^(first|{words}|)$"), "encoding": encoding});
            let found = f.ok("Grep", search).await;
            assert_eq!(found, format!("{path}:1:first\n{path}:2:{words}"), "{case}");

            let (old, new) = (format!("first\n{words}"), format!("1st\n{words}\n{words}"));
            let mut change = edit(&old, &new, encoding);
            change["path"] = path.into();
            f.ok("Edit", change).await;
            assert_eq!(f.bytes(path), file(format!("{new}\nlast{last}")), "{case}");
            f.ok("Write", json!({"path": path, "content": old, "encoding": encoding})).await;
            assert_eq!(f.bytes(path), file(old), "{case}");
        }
    }
}

#[tokio::test]
async fn read_and_grep_say_that_a_file_is_not_utf8() {
    let f = Fixture::new();
    let text = format!("{}Le café est\n", "plain line\n".repeat(30_000));
    f.put("a", WINDOWS_1252.encode(&text).0);
    assert_eq!(f.ok("Grep", json!({"pattern": "Le caf"})).await, "a:30001:Le caf\u{FFFD} est");
    assert_has(&f.ok("Grep", json!({"pattern": "café"})).await, "a: it is not UTF-8");
    let page = f.ok("Read", json!({"path": "a", "offset": 30_001})).await;
    assert_has(&page, "30001\tLe caf\u{FFFD} est\n[The file is not UTF-8");
    assert_has(&f.err("Read", json!({"path": "a", "encoding": "x"})).await, "no encoding `x`");

    let utf32: Vec<_> = "\u{FEFF}text".chars().map(u32::from).flat_map(u32::to_le_bytes).collect();
    for bytes in [utf16("text", u16::to_le_bytes), utf32] {
        assert_has(&f.put("a", bytes).err("Read", json!({"path": "a"})).await, "binary");
    }
}

#[tokio::test]
async fn characters_survive_the_edges_of_reads() {
    let f = Fixture::new();
    for (_, encoding, save) in &FORMS[..8] {
        f.put("a", save(&"x 🙂中\n".repeat(40_000)));
        let grep = |pattern| f.ok("Grep", json!({"pattern": pattern, "encoding": encoding}));
        assert_eq!(grep("[^x 🙂中]").await, "No matches.");
        assert_has(&grep("^x 🙂中$").await, "40000 lines in 1 file");
    }
}

#[tokio::test]
async fn edit_adds_only_ascii_to_a_file_of_unknown_encoding() {
    let f = Fixture::new();
    f.put("a", MACINTOSH.encode("José,todo").0);
    for encoding in ["", "utf-8"] {
        assert_has(&f.err("Edit", edit("todo", "café", encoding)).await, "only ASCII text can");
    }
    assert_has(&f.err("Edit", edit("Jos\u{FFFD}", "Jo", "")).await, "Give its `encoding`");
    f.ok("Edit", edit("todo", "done", "")).await;
    f.ok("Edit", edit("done", "café", "macintosh")).await;
    assert_eq!(f.bytes("a"), *MACINTOSH.encode("José,café").0);

    f.put("a", b"caf\xc3\xa9 old \xff").ok("Edit", edit("café old", "café new", "")).await;
    assert_eq!(f.bytes("a"), b"caf\xc3\xa9 new \xff");
    // The second byte of this character is that of a backslash.
    f.put("a", SHIFT_JIS.encode("表示").0);
    assert_has(&f.err("Edit", edit("\\", "/", "")).await, "inside a character");
}

#[tokio::test]
async fn an_encoding_that_does_not_fit_changes_nothing() {
    let f = Fixture::new();
    let cases: [(&[u8], _, _); 3] = [
        (b"caf\xe9 old", edit("old", "→", "latin1"), "windows-1252 has no '→'"),
        ("café old".as_bytes(), edit("old", "é", "latin1"), "is UTF-8, not windows-1252"),
        (b"\xff\xfeo\0l\0d\0\0\xd8", edit("old", "new", ""), "are not UTF-16LE"),
    ];
    for (bytes, input, error) in cases {
        assert_has(&f.put("a", bytes).err("Edit", input).await, error);
        assert_eq!(f.bytes("a"), bytes);
    }
}

#[tokio::test]
async fn write_saves_utf8_unless_an_encoding_is_named() {
    let f = Fixture::new();
    let write = |text, encoding| json!({"path": "a", "content": text, "encoding": encoding});
    f.ok("Write", write("é", "utf-16le")).await;
    assert_eq!(f.bytes("a"), b"\xff\xfe\xe9\0");
    f.put("a", b"# it\x92s\n").ok("Read", json!({"path": "a"})).await;
    assert_has(&f.err("Write", write("# it\u{FFFD}s", "")).await, "replace its real characters");
    assert_has(&f.err("Write", write("→", "latin1")).await, "has no '→'");
    assert_has(&f.ok("Write", write("GREETING = 'Grüße'", "")).await, "was not UTF-8");
    assert_eq!(f.text("a"), "GREETING = 'Grüße'");
}

#[tokio::test]
async fn a_stray_nul_or_a_no_break_space_is_no_dead_end() {
    let f = Fixture::new();
    f.put("a", "one\0\ntwo\u{A0}words");
    assert_eq!(f.ok("Read", json!({"path": "a"})).await, "1\tone\0\n2\ttwo\u{A0}words");
    assert_eq!(f.ok("Grep", json!({"pattern": "one"})).await, "a:1:one\0");
    let edit = |old| edit(old, "2", "");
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
