//! Read on PDFs and notebooks, and in further folders.

use agentkit_core::{Block, BlockKind, Media, Tool, ToolContext, Value, json};
use agentkit_tools::{Glob, Grep, Read, Write};
use hayro_write::{
    hayro_syntax::Pdf,
    pdf_writer::{self, Rect, Ref},
};

use crate::fixture::{Fixture, assert_has, call};

/// A PDF whose pages each have their number as a comment.
fn pdf(pages: i32) -> Vec<u8> {
    let (mut pdf, tree) = (pdf_writer::Pdf::new(), Ref::new(2));
    pdf.catalog(Ref::new(1)).pages(tree);
    pdf.pages(tree).kids((1..=pages).map(|n| Ref::new(2 * n + 1))).count(pages);
    for n in 1..=pages {
        let content = Ref::new(2 * n + 2);
        pdf.page(Ref::new(2 * n + 1))
            .parent(tree)
            .media_box(Rect::new(0.0, 0.0, 99.0, 99.0))
            .contents(content);
        pdf.stream(content, format!("%{n}").as_bytes());
    }
    pdf.finish()
}

async fn read(f: &Fixture, mut input: Value) -> Vec<Block> {
    let read = Read::new(&f.workspace);
    read.correct_input(&mut input);
    read.call(input, ToolContext::default()).await.unwrap().content
}

fn data(block: &Block) -> Vec<u8> {
    match &block.kind {
        BlockKind::Document { source: Media::Data { data, .. }, .. } => data.to_vec(),
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_pdf_comes_whole_or_by_pages() {
    let f = Fixture::new();
    f.put("short.pdf", pdf(2)).put("long.pdf", pdf(45));
    assert_eq!(data(&read(&f, json!({"path": "short.pdf"})).await[1]), pdf(2));
    for (pages, first, last, hint) in [
        (json!(null), 1, 10, "pages \"11-30\""),
        (json!(7), 7, 7, "pages 7-7 of 45"),
        (json!("3 - 5"), 3, 5, "pages 3-5 of 45"),
        (json!("2-99"), 2, 21, "pages \"22-41\""),
        (json!("44-"), 44, 45, "pages 44-45 of 45)"),
    ] {
        let blocks = read(&f, json!({"path": "long.pdf", "pages": pages})).await;
        assert_has(blocks[0].as_text().unwrap(), hint);
        let copy = Pdf::new(data(&blocks[1])).unwrap();
        let marks: Vec<_> =
            copy.pages().iter().map(|page| page.page_stream().unwrap().to_vec()).collect();
        assert_eq!(marks, (first..=last).map(|n| format!("%{n}").into_bytes()).collect::<Vec<_>>());
    }
    for (pages, error) in [("46", "has only 45 pages"), ("5-3", "one range"), ("1,3", "one range")]
    {
        assert_has(&f.err("Read", json!({"path": "long.pdf", "pages": pages})).await, error);
    }
}

#[tokio::test]
async fn a_notebook_shows_its_cells_outputs_and_plots() {
    let f = Fixture::new();
    let plot = json!({"output_type": "display_data", "data": {"image/png": "iVBORw0K\nGgo=\n", "text/plain": ["<Figure>"]}});
    let printed = json!({"output_type": "stream", "text": ["1\n", "2\n"]});
    let failure = json!({"output_type": "error", "ename": "KeyError", "evalue": "'a'"});
    let cells = json!([
        {"cell_type": "markdown", "source": "# Title"},
        {"cell_type": "code", "source": ["x = 1\n", "plot(x)"], "outputs": [printed, plot]},
        {"cell_type": "code", "source": "d['a']", "outputs": [failure]},
    ]);
    f.put("a.ipynb", format!("\u{FEFF}{}", json!({"cells": cells})))
        .put("cut.ipynb", "{\"cells\": [");
    let blocks = read(&f, json!({"path": "a.ipynb"})).await;
    assert_eq!(
        blocks[1].as_text(),
        Some(
            "[Cell 2: code]\nx = 1\nplot(x)\n[Output]\n1\n2\n[Output, with the image below]\n<Figure>\n"
        )
    );
    assert_eq!(blocks[2], Block::image_data("image/png", b"\x89PNG\r\n\x1a\n".to_vec()));
    assert_has(blocks[3].as_text().unwrap(), "KeyError: 'a'");
    let page = f.ok("Read", json!({"path": "a.ipynb", "offset": 2, "limit": 1})).await;
    assert!(page.starts_with("[Cell 2") && page.ends_with("Read with offset 3.]"), "{page}");
    assert_eq!(f.ok("Read", json!({"path": "cut.ipynb"})).await, "1\t{\"cells\": [");
}

#[tokio::test]
async fn a_further_folder_can_be_read_and_searched_but_not_changed_or_left() {
    let f = Fixture::new();
    f.put("../lib/src/a.rs", "Heron").put("../lib/.env", "A=Heron").put("../private", "Heron");
    f.link("../lib/out", "../private");
    let workspace = f.workspace.clone().allow_read("../lib").unwrap();
    let (read, file) = (Read::new(&workspace), f.path("../lib/src/a.rs").canonicalize().unwrap());
    assert_eq!(call(&read, json!({"path": "../lib/src/a.rs"})).await.unwrap(), "1\tHeron");
    assert_eq!(call(&read, json!({"path": "../lib/.env"})).await.unwrap(), "1\tA=[withheld]");
    for path in ["../private", "../lib/out"] {
        assert_has(&call(&read, json!({"path": path})).await.unwrap_err(), "outside the workspace");
    }
    let found = call(&Grep::new(&workspace), json!({"pattern": "Heron", "path": "../lib"})).await;
    assert_eq!(found.unwrap(), format!("{}:1:Heron", file.display()));
    let listed =
        call(&Glob::new(&workspace), json!({"pattern": "src/*.rs", "path": "../lib"})).await;
    assert_eq!(listed.unwrap(), file.to_str().unwrap());
    call(&Write::new(&workspace), json!({"path": file, "content": ""})).await.unwrap_err();
    assert_has(f.workspace.clone().allow_read("../none").unwrap_err().message(), "none");
}
