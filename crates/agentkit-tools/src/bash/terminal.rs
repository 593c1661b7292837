//! Applies carriage returns, backspaces and escape sequences, to give what a terminal would show.
//!
//! The screen is one buffer of bytes with a cursor, so ordinary output is only appended. It has no
//! width, and each character counts as one column.

use anstyle_parse::{Params, Parser, Perform};
use memchr::{memchr, memchr3, memrchr};

use crate::util::text::character_start;

/// How much of the newest output can still be redrawn.
const SCREEN_BYTES: usize = 32 * 1024;
/// A sequence that is never terminated ends after this many bytes, or at the end of its line.
const MAX_SEQUENCE_BYTES: usize = 4096;
/// The most rows or columns that one sequence moves the cursor.
const MAX_MOVE: usize = 500;
const ESCAPE: u8 = 0x1B;
const BACKSPACE: u8 = 0x08;

#[derive(Default)]
pub(super) struct Terminal {
    screen: Screen,
    /// The parser of the escape sequence that has begun, and the bytes that it has taken.
    sequence: Option<(Parser, usize)>,
}

impl Terminal {
    /// Draws `bytes`, and gives `on_text` the text and line ends among them.
    pub(super) fn push(&mut self, mut bytes: &[u8], mut on_text: impl FnMut(&[u8])) {
        while let [first, rest @ ..] = bytes {
            if let Some((parser, length)) = &mut self.sequence {
                if *first == b'\n' || *length == MAX_SEQUENCE_BYTES {
                    self.sequence = None;
                    continue;
                }
                let mut effect = Effect { screen: &mut self.screen, ended: false };
                parser.advance(&mut effect, *first);
                *length += 1;
                if effect.ended {
                    self.sequence = None;
                }
                bytes = rest;
                continue;
            }
            match *first {
                ESCAPE => self.sequence = Some(Default::default()),
                BACKSPACE => {
                    self.screen.move_left(1);
                    bytes = rest;
                }
                b'\r' => {
                    self.screen.cursor = self.screen.line_start();
                    self.screen.after_cr = true;
                    on_text(b"\r");
                    bytes = rest;
                }
                _ => {
                    let length = memchr3(ESCAPE, BACKSPACE, b'\r', bytes).unwrap_or(bytes.len());
                    let (text, rest) = bytes.split_at(length);
                    self.screen.write(text);
                    on_text(text);
                    bytes = rest;
                }
            }
        }
    }

    /// Takes the old output, which can no longer be redrawn.
    pub(super) fn scroll(&mut self, on_settled: impl FnOnce(&[u8])) {
        let Screen { text, cursor, .. } = &mut self.screen;
        if text.len() > 2 * SCREEN_BYTES {
            let old = character_start(text, text.len() - SCREEN_BYTES);
            on_settled(text.drain(..old).as_slice());
            *cursor = cursor.saturating_sub(old);
        }
    }

    /// What is left on the screen.
    pub(super) fn into_text(self) -> Vec<u8> {
        self.screen.text
    }
}

#[derive(Default)]
struct Screen {
    text: Vec<u8>,
    /// An offset into `text`, at most its length.
    cursor: usize,
    /// Whether a CR came last, so that an LF which follows is kept as CRLF.
    after_cr: bool,
}

impl Screen {
    fn write(&mut self, mut text: &[u8]) {
        while !text.is_empty() {
            let after_cr = std::mem::take(&mut self.after_cr);
            if let Some(rest) = text.strip_prefix(b"\n") {
                self.move_down(if after_cr { b"\r\n" } else { b"\n" });
                text = rest;
            } else if self.cursor == self.text.len() {
                self.text.extend_from_slice(text);
                self.cursor = self.text.len();
                return;
            } else {
                let (line, rest) = text.split_at(memchr(b'\n', text).unwrap_or(text.len()));
                let (covered, _) = self.columns_ahead(columns(line));
                self.text.splice(self.cursor..covered, line.iter().copied());
                self.cursor += line.len();
                text = rest;
            }
        }
    }

    fn before(&self) -> &[u8] {
        self.text.get(..self.cursor).unwrap_or_default()
    }

    fn after(&self) -> &[u8] {
        self.text.get(self.cursor..).unwrap_or_default()
    }

    fn line_start(&self) -> usize {
        memrchr(b'\n', self.before()).map_or(0, |end| end + 1)
    }

    /// The offset `count` columns to the right or at the line's end, and the columns it is short by.
    fn columns_ahead(&self, mut count: usize) -> (usize, usize) {
        let is_passed = |&&byte: &&u8| match byte {
            b'\r' | b'\n' => false,
            _ if !starts_character(byte) => true,
            _ if count == 0 => false,
            _ => {
                count -= 1;
                true
            }
        };
        let length = self.after().iter().take_while(is_passed).count();
        (self.cursor + length, count)
    }

    fn move_left(&mut self, count: usize) {
        let line = self.before().iter().enumerate().rev().take_while(|(_, byte)| **byte != b'\n');
        let target = line.filter(|(_, byte)| starts_character(**byte)).take(count).last();
        self.cursor = target.map_or(self.cursor, |(at, _)| at);
    }

    fn move_right(&mut self, count: usize) {
        let missing;
        (self.cursor, missing) = self.columns_ahead(count);
        self.write(&b" ".repeat(missing));
    }

    /// Goes to the start of the line above, if there is one.
    fn move_up(&mut self) {
        self.cursor = self.line_start().saturating_sub(1);
        self.cursor = self.line_start();
    }

    /// Goes to the start of the next line, which `ending` adds if there is none.
    fn move_down(&mut self, ending: &[u8]) {
        match memchr(b'\n', self.after()) {
            Some(end) => self.cursor += end + 1,
            None => {
                self.text.extend_from_slice(ending);
                self.cursor = self.text.len();
            }
        }
    }

    fn erase_in_line(&mut self, mode: usize) {
        let start = if mode == 0 { self.cursor } else { self.line_start() };
        let end = if mode == 1 { self.cursor } else { self.columns_ahead(usize::MAX).0 };
        self.text.drain(start..end);
        self.cursor = start;
    }

    /// Applies a control sequence. Colours and modes do nothing. Neither does clearing the whole
    /// screen, since a terminal keeps that text in its scrollback.
    fn control(&mut self, action: u8, parameter: usize) {
        let count = parameter.clamp(1, MAX_MOVE);
        match action {
            b'A' | b'F' => (0..count).for_each(|_| self.move_up()),
            b'B' | b'E' => (0..count).for_each(|_| self.move_down(b"\n")),
            b'C' => self.move_right(count),
            b'D' => self.move_left(count),
            b'G' => {
                self.cursor = self.line_start();
                self.move_right(count - 1);
            }
            b'J' if parameter == 0 => self.text.truncate(self.cursor),
            b'K' => self.erase_in_line(parameter),
            _ => {}
        }
        self.after_cr = false;
    }
}

fn starts_character(byte: u8) -> bool {
    byte & 0xC0 != 0x80
}

fn columns(text: &[u8]) -> usize {
    text.iter().filter(|&&byte| starts_character(byte)).count()
}

/// Receives what the parser makes of one byte of an escape sequence.
struct Effect<'a> {
    screen: &'a mut Screen,
    ended: bool,
}

impl Perform for Effect<'_> {
    /// The parser has given up a malformed sequence, and this is the text that follows.
    fn print(&mut self, character: char) {
        self.screen.write(character.encode_utf8(&mut [0; 4]).as_bytes());
        self.ended = true;
    }

    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], _: bool, action: u8) {
        if intermediates.is_empty() {
            let first = params.iter().flatten().next().copied().unwrap_or(0);
            self.screen.control(action, first.into());
        }
        self.ended = true;
    }

    /// Without a bell, the terminator is `ESC \`, whose second byte is still to come.
    fn osc_dispatch(&mut self, _: &[&[u8]], bell_terminated: bool) {
        self.ended = bell_terminated;
    }

    fn esc_dispatch(&mut self, _: &[u8], _: bool, _: u8) {
        self.ended = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(pieces: std::slice::Chunks<'_, u8>) -> Vec<u8> {
        let (mut terminal, mut text) = (Terminal::default(), Vec::new());
        for piece in pieces {
            terminal.push(piece, |_| {});
            terminal.scroll(|old| text.extend_from_slice(old));
        }
        [text, terminal.into_text()].concat()
    }

    #[test]
    fn output_is_shown_as_on_a_terminal_however_it_is_split() {
        for (written, expected) in [
            ("\x1b[1;31merror\x1b[0m: no table\n", "error: no table\n"),
            ("\r10%\r100%\ndone\n", "100%\ndone\n"),
            ("10%\r100%\r", "100%"),
            ("a\r\nb\r\n\r\n", "a\r\nb\r\n\r\n"),
            ("ééé中\ra中", "a中é中"),
            ("a long bar\r\x1b[Kok\n", "ok\n"),
            ("a long bar\x1b[2K\x1b[1Gok\n", "ok\n"),
            ("a 1\nb 1\n\x1b[2Aa 22\nb 22\nend", "a 22\nb 22\nend"),
            ("keep\nx\ny\n\x1b[2F\x1b[Jz\n", "keep\nz\n"),
            ("wait |\x08/\x08ok", "wait ok"),
            ("50%\x1b[3D99%\x1b[2Cx", "99%  x"),
            ("\x1b]8;;file:///é\x1b\\link\x1b]8;;\x1b\\ \x1b]0;title\x07!", "link !"),
            ("\x1b[?25l\x1b(Ba\x1b[m\x1b[H\x1b[2Jb", "ab"),
            ("\x1b]0;never closed\nwarning\n", "\nwarning\n"),
            ("a\0b\tc", "a\0b\tc"),
        ] {
            for size in 1..=written.len() {
                let text = shown(written.as_bytes().chunks(size));
                assert_eq!(String::from_utf8_lossy(&text), expected, "{written:?} by {size}");
            }
        }
    }

    #[test]
    fn no_mix_of_controls_harms_the_line_that_follows() {
        let parts = [
            "\x1b", "[", "]", "P", "9", ";", "A", "B", "C", "D", "G", "J", "K", "1", "\r", "\n",
            "\x08", "中", "\x1b[",
        ];
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..200 {
            let noise: String = (0..300).filter_map(|_| random.choice(parts)).collect();
            let written = format!("{noise}\n\x1b[Jwarning\n");
            assert!(shown(written.as_bytes().chunks(7)).ends_with(b"\nwarning\n"), "{noise:?}");
        }
    }
}
