//! PNG images for tests, and what the server reads of them.

const SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";
const BASE64: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

/// The header of a PNG of this size, which is all that the server reads. Append any bytes to make
/// the file larger.
pub fn png(width: u32, height: u32) -> Vec<u8> {
    let depth_and_modes = [8, 2, 0, 0, 0];
    [SIGNATURE, b"\0\0\0\rIHDR", &width.to_be_bytes(), &height.to_be_bytes(), &depth_and_modes]
        .concat()
}

/// A PNG of an ordinary size that every vendor refuses, because it cannot be decoded.
pub fn damaged_png() -> Vec<u8> {
    let mut image = png(100, 100);
    image.truncate(24);
    image.extend([0; 5]);
    image
}

/// What a PNG's header says.
pub(crate) struct Header {
    pub(crate) longest_side: u32,
    pub(crate) damaged: bool,
}

impl Header {
    /// Reads Base64 text. It gives `None` for another format, and for a PNG too short to tell.
    pub(crate) fn read(base64: &str) -> Option<Self> {
        // These 16 digits hold the last letter of `IHDR`, the width, the height and three bytes.
        let digits = base64.strip_prefix("iVBORw0KGg")?.as_bytes().get(10..26)?;
        let bits = digits.iter().try_fold(0_u128, |bits, digit| {
            Some(bits << 6 | BASE64.iter().position(|each| each == digit)? as u128)
        })?;
        let (width, height, depth) = ((bits >> 56) as u32, (bits >> 24) as u32, (bits >> 16) as u8);
        Some(Self { longest_side: width.max(height), damaged: depth == 0 })
    }
}
