//! How a text file is saved. Read, Grep, Write and Edit all ask here, so they see the same text.
//!
//! A byte-order mark decides, then the call's `encoding`, and otherwise the text is UTF-8. Nothing
//! is guessed, because text that is saved by a wrong guess corrupts its file.

use std::{
    borrow::Cow,
    io::{self, BufRead, BufReader, Read, Seek},
};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use memchr::{memchr, memchr_iter};

use crate::{
    input::{Input, Parameter, optional},
    util::{Result, text::head},
};

/// The size of a read. The first one decides between text and binary.
pub(crate) const CHUNK: usize = 64 * 1024;

pub(crate) const ENCODING: Parameter =
    optional("encoding", "string", "Optional. Only for a file that is not UTF-8");

/// The encoding that a call names, or else UTF-8.
pub(crate) fn named_in(input: &Input) -> Result<&'static Encoding> {
    match input.optional_text(ENCODING.name)? {
        None => Ok(UTF_8),
        // To encoding_rs these labels mean windows-1252, which a model does not mean by them.
        Some("ascii" | "ASCII" | "us-ascii" | "US-ASCII") => Ok(UTF_8),
        Some(label) => Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
            format!(
                "There is no encoding `{}`. Leave `encoding` out, or give one such as \
                 windows-1252, macintosh, shift_jis, gbk or utf-16le.",
                head(label, 40)
            )
            .into()
        }),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Format {
    encoding: &'static Encoding,
    has_mark: bool,
    has_cr_endings: bool,
}

impl Format {
    /// The format for a new file. Other programs need a mark to recognise UTF-16.
    pub(crate) fn new(encoding: &'static Encoding) -> Self {
        let has_mark = encoding == UTF_16LE || encoding == UTF_16BE;
        Self { encoding, has_mark, has_cr_endings: false }
    }

    /// The format of a file that begins with `start`, or `None` if it is binary.
    pub(crate) fn of(start: &[u8], named: &'static Encoding) -> Option<Self> {
        let marked = Encoding::for_bom(start).map(|(encoding, _)| encoding);
        let format = Self { has_mark: marked.is_some(), ..Self::new(marked.unwrap_or(named)) };
        let text = format.decode(start.get(..CHUNK).unwrap_or(start));
        (!is_binary(&text)).then(|| Self { has_cr_endings: has_cr_endings(&text), ..format })
    }

    /// As [`of`](Self::of), for an open file, which it rewinds.
    pub(crate) fn of_file(
        mut file: impl Read + Seek,
        named: &'static Encoding,
    ) -> io::Result<Option<Self>> {
        let mut start = Vec::with_capacity(CHUNK);
        file.rewind()?;
        (&mut file).take(CHUNK as u64).read_to_end(&mut start)?;
        file.rewind()?;
        Ok(Self::of(&start, named))
    }

    /// Whether the file is taken for UTF-8 only because nothing says otherwise.
    pub(crate) fn is_default(self) -> bool {
        self.encoding == UTF_8 && !self.has_mark
    }

    /// Whether the file's bytes are already the text that [`reader`](Self::reader) gives.
    pub(crate) fn needs_no_decoding(self) -> bool {
        self.is_default() && !self.has_cr_endings
    }

    pub(crate) fn name(self) -> String {
        let mark = if self.has_mark { " with a byte-order mark" } else { "" };
        format!("{}{mark}", self.encoding.name())
    }

    /// As [`decode`](Self::decode), for a file of any size. Lines that end in a bare CR end in LF.
    pub(crate) fn reader(self, file: impl Read) -> impl BufRead {
        let text = DecodeReaderBytesBuilder::new()
            .encoding(Some(self.encoding).filter(|encoding| *encoding != UTF_8))
            .utf8_passthru(true)
            .strip_bom(true)
            .build(file);
        BufReader::with_capacity(CHUNK, LineEndings { text, replaces_cr: self.has_cr_endings })
    }

    /// The text after the mark as UTF-8. Malformed bytes of a UTF-8 file are passed through.
    pub(crate) fn decode(self, file: &[u8]) -> Cow<'_, [u8]> {
        let mark_length = Encoding::for_bom(file).map_or(0, |(_, length)| length);
        let body = file.get(mark_length..).unwrap_or_default();
        if self.encoding == UTF_8 {
            return body.into();
        }
        self.encoding.decode_without_bom_handling(body).0.into_owned().into_bytes().into()
    }

    /// The file that holds `text`, or the first character that this format lacks.
    pub(crate) fn encode(self, text: &[u8]) -> Result<Vec<u8>, char> {
        let marked = [if self.has_mark { "\u{FEFF}".as_bytes() } else { b"" }, text].concat();
        if self.encoding == UTF_8 {
            return Ok(marked);
        }
        let text = String::from_utf8_lossy(&marked);
        // encoding_rs decodes UTF-16, but does not encode it.
        if self.encoding == UTF_16LE || self.encoding == UTF_16BE {
            let bytes = if self.encoding == UTF_16BE { u16::to_be_bytes } else { u16::to_le_bytes };
            return Ok(text.encode_utf16().flat_map(bytes).collect());
        }
        match self.encoding.encode(&text) {
            (bytes, _, false) => Ok(bytes.into_owned()),
            _ => {
                let is_lacking = |c: &char| self.encoding.encode(c.encode_utf8(&mut [0; 4])).2;
                Err(text.chars().find(is_lacking).unwrap_or_default())
            }
        }
    }
}

/// Whether lines end in a bare CR, as on old Macs and in some spreadsheet exports.
pub(crate) fn has_cr_endings(text: &[u8]) -> bool {
    memchr(b'\n', text).is_none() && memchr(b'\r', text).is_some()
}

/// A log or an export can hold a NUL by accident. Binary files have many, among other odd bytes.
fn is_binary(start: &[u8]) -> bool {
    let is_text = |nuls: usize| {
        (nuls == 1 || nuls * 100 < start.len())
            && str::from_utf8(start).err().is_none_or(|error| error.error_len().is_none())
            && start.iter().all(|byte| *byte >= b' ' || b"\0\t\n\r\x0C\x1B".contains(byte))
    };
    memchr(0, start).is_some() && !is_text(memchr_iter(0, start).count())
}

/// Whether all of `file` is well-formed UTF-8.
pub(crate) fn is_utf8(mut file: impl Read) -> io::Result<bool> {
    let mut unchecked = Vec::new();
    while (&mut file).take(CHUNK as u64).read_to_end(&mut unchecked)? > 0 {
        unchecked.drain(..Encoding::utf8_valid_up_to(&unchecked));
        // Up to three bytes may be a character that the next read completes.
        if unchecked.len() > 3 {
            break;
        }
    }
    Ok(unchecked.is_empty())
}

struct LineEndings<R> {
    text: R,
    replaces_cr: bool,
}

impl<R: Read> Read for LineEndings<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.text.read(buffer)?;
        if self.replaces_cr {
            let returns = buffer.iter_mut().take(length).filter(|byte| **byte == b'\r');
            returns.for_each(|byte| *byte = b'\n');
        }
        Ok(length)
    }
}
