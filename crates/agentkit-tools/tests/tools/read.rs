use agentkit_core::{Block, Tool, ToolContext, json};
use agentkit_tools::{Read, Workspace};

use crate::fixture::{Fixture, assert_has, call};

#[tokio::test]
async fn a_page_says_what_was_left_out() {
    let f = Fixture::new();
    f.put("a", "one\ntwo\n\nfour").put("empty", "");
    assert_eq!(f.ok("Read", json!({"path": "a"})).await, "1\tone\n2\ttwo\n3\t\n4\tfour");
    assert_eq!(
        f.ok("Read", json!({"path": "a", "offset": 2, "limit": 2})).await,
        "2\ttwo\n3\t\n[Lines 2-3 of 4. For more, Read with offset 4.]"
    );
    for offset in [json!(5), json!(1e30)] {
        let error = f.err("Read", json!({"path": "a", "offset": offset})).await;
        assert_eq!(error, "a has only 4 lines. Give an offset from 1 to 4.");
    }
    assert_eq!(f.ok("Read", json!({"path": "empty"})).await, "[The file is empty.]");
}

#[tokio::test]
async fn following_the_notes_shows_every_line_once() {
    let f = Fixture::limited(2000);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        let mut line = || {
            "中".repeat(if random.u8(..8) == 0 {
                random.usize(400..900)
            } else {
                random.usize(1..90)
            })
        };
        let lines: Vec<_> = (0..30).map(|_| line()).collect();
        f.put("a", lines.join("\n"));
        let mut seen = 0;
        while seen < lines.len() {
            let page = f.ok("Read", json!({"path": "a", "offset": seen + 1})).await;
            assert!(page.len() <= 2000);
            for (number, text) in page.lines().filter_map(|line| line.split_once('\t')) {
                assert_eq!(number, (seen + 1).to_string());
                assert!(lines[seen].starts_with(text));
                assert_eq!(text != lines[seen], page.contains("was cut"));
                seen += 1;
            }
            let note = format!("of 30. For more, Read with offset {}.]", seen + 1);
            assert_eq!(page.ends_with(&note), seen < 30, "{page}");
        }
    }
}

#[tokio::test]
async fn the_cap_never_splits_a_character() {
    let f = Fixture::new();
    for prefix in ["", "a", "ab"] {
        f.put("a", format!("{prefix}{}", "中".repeat(40_000)));
        let page = f.ok("Read", json!({"path": "a"})).await;
        assert!(page.len() <= 40_000);
        assert!(page.ends_with("中\n[Line 1 is too long and was cut. Grep can find text in it.]"));
    }
}

#[tokio::test]
async fn a_huge_file_is_not_read_to_its_end() {
    let f = Fixture::new();
    f.put("log", "é\n".repeat(40_000));
    std::fs::File::options().write(true).open(f.path("log")).unwrap().set_len(1 << 40).unwrap();
    assert_eq!(
        f.ok("Read", json!({"path": "log", "limit": 1})).await,
        "1\té\n[Lines 1-1 of a file of 1099511 MB. For more, Read with offset 2.]"
    );
}

#[tokio::test]
async fn an_image_is_known_by_its_content() {
    let f = Fixture::new();
    for (media_type, data) in [
        ("image/png", &b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0"[..]),
        ("image/jpeg", b"\xff\xd8\xff\xe0\0\x10JFIF\0"),
        ("image/gif", b"GIF89a\x01\0\x01\0\0\0"),
        ("image/webp", b"RIFF\x1a\0\0\0WEBPVP8L"),
    ] {
        f.put("picture.png", data);
        let read = Read::new(&f.workspace);
        let output =
            read.call(json!({"path": "picture.png"}), ToolContext::default()).await.unwrap();
        assert_eq!(output.content[1], Block::image_data(media_type, data));
    }
    f.put("notes.gif", "GIF89a is a format");
    assert_eq!(f.ok("Read", json!({"path": "notes.gif"})).await, "1\tGIF89a is a format");
    f.put("big.jpg", b"\xff\xd8\xff\0".repeat(1 << 20));
    assert_has(&f.err("Read", json!({"path": "big.jpg"})).await, "Make a smaller copy");
}

#[tokio::test]
async fn what_is_not_text_gets_a_clear_word() {
    let f = Fixture::new();
    f.put("src/a.rs", "").put("src/x/b.rs", "").put("a.out", b"\x7fELF\x02\x01\x01\0\0\0");
    f.put("a.pdf", "%PDF-1.4\n").pipe("pipe").link("loop", "loop");
    for (path, expected) in [
        ("a.out", "a.out is a binary file of 10 bytes"),
        ("a.pdf", "a.pdf is a PDF file that is damaged"),
        ("src", "src is a directory. Give a file's path. src has: a.rs, x/"),
        ("src/y/c.rs", "src/y/c.rs does not exist. src has: a.rs, x/"),
        ("b.out", "b.out does not exist. The workspace has: a.out, a.pdf,"),
        ("/no-such-project/src/a.rs", "Call again with src/a.rs if you meant that."),
        ("pipe", "pipe is a pipe, socket or device"),
        ("loop", "loop of links"),
    ] {
        assert_has(&f.err("Read", json!({"path": path})).await, expected);
    }
    let devices = Read::new(&Workspace::open("/dev").unwrap());
    assert_has(&call(&devices, json!({"path": "zero"})).await.unwrap_err(), "device, not a file");
}

#[tokio::test]
async fn a_negative_offset_counts_from_the_end() {
    let f = Fixture::new();
    f.put("a", "x\ny\nz");
    assert_eq!(f.ok("Read", json!({"path": "a", "offset": -2})).await, "2\ty\n3\tz");
    assert_eq!(f.ok("Read", json!({"path": "a", "offset": "-9"})).await, "1\tx\n2\ty\n3\tz");
}
