//! How a text file is saved. Read, Grep, Write and Edit all ask here, so they see the same text.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Decoder, Encoding, SHIFT_JIS, UTF_16BE, UTF_16LE, WINDOWS_1252};
use memchr::memchr;

/// The size of a read. The first one decides between text and binary.
pub(crate) const CHUNK: usize = 64 * 1024;
/// How far a file is searched for bytes that tell UTF-8 from an older encoding.
const MAX_SCANNED: u64 = 64 << 20;
/// How much text with such bytes is enough to tell.
const SAMPLE: usize = 32 * 1024;
/// How many characters beyond ASCII make a guess safe to write with.
const SURE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Charset {
    /// Possibly with a few damaged bytes, which are passed through.
    Utf8,
    Utf16 {
        big_endian: bool,
    },
    Utf32 {
        big_endian: bool,
    },
    /// A single-byte or East Asian encoding, told from the frequency of its bytes.
    Guessed(&'static Encoding),
}

const MARKS: [(&[u8], Charset); 5] = [
    (b"\xEF\xBB\xBF", Charset::Utf8),
    (b"\xFF\xFE\0\0", Charset::Utf32 { big_endian: false }),
    (b"\0\0\xFE\xFF", Charset::Utf32 { big_endian: true }),
    (b"\xFF\xFE", Charset::Utf16 { big_endian: false }),
    (b"\xFE\xFF", Charset::Utf16 { big_endian: true }),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Format {
    pub(crate) charset: Charset,
    /// The byte-order mark, if any.
    mark: &'static [u8],
}

impl Format {
    pub(crate) const PLAIN: Self = Self { charset: Charset::Utf8, mark: b"" };

    /// The format of `file`, or `None` if it is binary. It leaves `file` at the start of its text.
    pub(crate) fn detect(file: &mut (impl Read + Seek)) -> io::Result<Option<Self>> {
        file.rewind()?;
        let mut start = Vec::with_capacity(CHUNK);
        file.take(CHUNK as u64).read_to_end(&mut start)?;
        let (mark, charset) = match MARKS.into_iter().find(|(mark, _)| start.starts_with(mark)) {
            Some(marked) => marked,
            None if memchr(0, &start).is_some() => match unmarked_utf16(&start) {
                Some(charset) => (&b""[..], charset),
                None if is_text_with_stray_nul(&start) => (&b""[..], Charset::Utf8),
                None => return Ok(None),
            },
            None => (&b""[..], utf8_or_older(start.chain(file.take(MAX_SCANNED)))?),
        };
        file.seek(SeekFrom::Start(mark.len() as u64))?;
        Ok(Some(Self { charset, mark }))
    }

    pub(crate) fn name(self) -> &'static str {
        match self.charset {
            Charset::Utf8 if self.mark.is_empty() => "UTF-8",
            Charset::Utf8 => "UTF-8 with a byte-order mark",
            Charset::Utf16 { .. } => "UTF-16",
            Charset::Utf32 { .. } => "UTF-32",
            Charset::Guessed(encoding) => encoding.name(),
        }
    }

    /// The text after the mark as UTF-8, for showing. Lines that end in a bare CR end in LF.
    pub(crate) fn reader<R: Read>(self, source: R) -> impl BufRead {
        Text::new(self.charset, source, None)
    }

    /// A whole file as UTF-8, with its line endings as they are.
    pub(crate) fn decode(self, file: &[u8]) -> io::Result<Vec<u8>> {
        let mut text = Vec::with_capacity(file.len());
        let body = file.strip_prefix(self.mark).unwrap_or(file);
        Text::new(self.charset, body, Some(false)).read_to_end(&mut text)?;
        Ok(text)
    }

    /// A character of `new` that would be saved wrongly if the encoding of `text` was guessed
    /// wrongly, where `text` has too few telling characters to rule that out.
    pub(crate) fn doubtful_character(self, text: &[u8], new: &str) -> Option<char> {
        let Charset::Guessed(encoding) = self.charset else { return None };
        let text = String::from_utf8_lossy(text);
        let known: Vec<_> = text.chars().filter(|c| !c.is_ascii()).take(SURE).collect();
        let as_in_western = |c: &char| {
            let c = c.to_string();
            encoding.encode(&c).0 == WINDOWS_1252.encode(&c).0
        };
        let mut unknown = new.chars().filter(|c| known.len() < SURE && !known.contains(c));
        unknown.find(|c| !c.is_ascii() && !as_in_western(c))
    }

    /// The file that holds `text`, or the first character that this format lacks.
    pub(crate) fn encode(self, text: &[u8]) -> Result<Vec<u8>, char> {
        let mut file = self.mark.to_vec();
        let string = || String::from_utf8_lossy(text);
        match self.charset {
            Charset::Utf8 => file.extend(text),
            Charset::Utf16 { big_endian } => {
                let bytes = if big_endian { u16::to_be_bytes } else { u16::to_le_bytes };
                file.extend(string().encode_utf16().flat_map(bytes));
            }
            Charset::Utf32 { big_endian } => {
                let bytes = if big_endian { u32::to_be_bytes } else { u32::to_le_bytes };
                file.extend(string().chars().map(u32::from).flat_map(bytes));
            }
            Charset::Guessed(encoding) => {
                let string = string();
                let (bytes, _, lossy) = encoding.encode(&string);
                if lossy {
                    let lacks = |c: &char| encoding.encode(c.encode_utf8(&mut [0; 4])).2;
                    return Err(string.chars().find(lacks).unwrap_or_default());
                }
                file.extend(&*bytes);
            }
        }
        Ok(file)
    }
}

/// Whether lines end in a bare CR, as on old Macs and in some spreadsheet exports.
pub(crate) fn has_cr_endings(text: &[u8]) -> bool {
    memchr(b'\n', text).is_none() && memchr(b'\r', text).is_some()
}

/// Whether a file that starts so needs no decoding, provided that it is valid UTF-8 without NUL.
pub(crate) fn starts_plainly(start: &[u8]) -> bool {
    !start.starts_with(b"\xEF\xBB\xBF") && !has_cr_endings(start)
}

/// UTF-16 without a mark is well formed, has no control characters, and shows its byte order in
/// its ASCII characters, of which text in any script has some: spaces, digits, line ends.
fn unmarked_utf16(start: &[u8]) -> Option<Charset> {
    let (pairs, odd) = start.as_chunks::<2>();
    let ascii_characters = |big_endian| {
        let unit = if big_endian { u16::from_be_bytes } else { u16::from_le_bytes };
        // The chunk may end inside a surrogate pair.
        let cut = usize::from(pairs.last().is_some_and(|&p| (0xD800..0xDC00).contains(&unit(p))));
        let units = pairs.iter().take(pairs.len() - cut).map(|&pair| unit(pair));
        char::decode_utf16(units).try_fold(0, |ascii, c| {
            let c = c.ok().filter(|&c| !c.is_control() || "\t\n\r\x0C\x1B".contains(c))?;
            Some(ascii + usize::from(c.is_ascii()))
        })
    };
    let (ascii, big_endian) =
        [false, true].into_iter().filter_map(|big| Some((ascii_characters(big)?, big))).max()?;
    (odd.is_empty() && ascii >= 2 && ascii * 20 >= pairs.len())
        .then_some(Charset::Utf16 { big_endian })
}

/// A log or an export can hold a NUL by accident. Binary files have many, among other odd bytes.
fn is_text_with_stray_nul(start: &[u8]) -> bool {
    let nuls = memchr::memchr_iter(0, start).count();
    let is_utf8 = str::from_utf8(start).err().is_none_or(|error| error.error_len().is_none());
    is_utf8
        && (nuls == 1 || nuls * 100 < start.len())
        && start.iter().all(|byte| *byte >= b' ' || b"\0\t\n\r\x0C\x1B".contains(byte))
}

/// The detector can take a line or two of Japanese for Cyrillic, but kana do not occur by chance.
fn is_shift_jis(sample: &[u8]) -> bool {
    SHIFT_JIS.decode_without_bom_handling_and_without_replacement(sample).is_some_and(|text| {
        let kana = text.chars().filter(|c| ('\u{3041}'..='\u{30FF}').contains(c)).count();
        kana >= 2 && kana * 4 >= text.chars().filter(|c| !c.is_ascii()).count()
    })
}

fn utf8_or_older(source: impl Read) -> io::Result<Charset> {
    let mut source = BufReader::with_capacity(CHUNK, source);
    let (mut sample, mut line) = (Vec::new(), Vec::new());
    while sample.len() < SAMPLE
        && (&mut source).take(CHUNK as u64).read_until(b'\n', &mut line)? > 0
    {
        if !line.is_ascii() {
            sample.extend(&line);
        }
        line.clear();
    }
    let (mut valid, mut invalid) = (0, 0);
    for chunk in sample.utf8_chunks() {
        valid += chunk.valid().chars().filter(|c| !c.is_ascii()).count();
        invalid += usize::from(!chunk.invalid().is_empty());
    }
    if valid >= invalid {
        return Ok(Charset::Utf8);
    }
    if is_shift_jis(&sample) {
        return Ok(Charset::Guessed(SHIFT_JIS));
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&sample, false);
    Ok(Charset::Guessed(detector.guess(None, Utf8Detection::Deny)))
}

/// Decodes a chunk at a time.
struct Text<R> {
    source: R,
    charset: Charset,
    decoder: Option<Decoder>,
    /// Whether CR becomes LF. `None` leaves that to the first chunk.
    cr_endings: Option<bool>,
    decoded: io::Cursor<Vec<u8>>,
    ended: bool,
}

impl<R: Read> Text<R> {
    fn new(charset: Charset, source: R, cr_endings: Option<bool>) -> Self {
        let encoding = match charset {
            Charset::Utf8 | Charset::Utf32 { .. } => None,
            Charset::Utf16 { big_endian } => Some(if big_endian { UTF_16BE } else { UTF_16LE }),
            Charset::Guessed(encoding) => Some(encoding),
        };
        let decoder = encoding.map(Encoding::new_decoder_without_bom_handling);
        Self { source, charset, decoder, cr_endings, decoded: io::Cursor::default(), ended: false }
    }

    fn decode_chunk(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(CHUNK);
        self.ended = (&mut self.source).take(CHUNK as u64).read_to_end(&mut bytes)? < CHUNK;
        if let Some(decoder) = &mut self.decoder {
            let room = decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(4 * CHUNK);
            let mut text = String::with_capacity(room);
            // With that much room, all input is used.
            let _ = decoder.decode_to_string(&bytes, &mut text, self.ended);
            bytes = text.into_bytes();
        } else if let Charset::Utf32 { big_endian } = self.charset {
            let number = if big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
            let character = |unit: &[u8]| char::from_u32(number(unit.try_into().ok()?));
            let text = bytes.chunks(4).map(|unit| character(unit).unwrap_or('\u{FFFD}'));
            bytes = text.collect::<String>().into_bytes();
        }
        if *self.cr_endings.get_or_insert_with(|| has_cr_endings(&bytes)) {
            bytes.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        }
        Ok(bytes)
    }
}

impl<R: Read> BufRead for Text<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.decoded.fill_buf()?.is_empty() && !self.ended {
            self.decoded = io::Cursor::new(self.decode_chunk()?);
        }
        self.decoded.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.decoded.consume(amount);
    }
}

impl<R: Read> Read for Text<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.decoded.read(buffer)
    }
}
