//! The parts of a message.

use std::{borrow::Cow, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    citation, citation::Citation, citation::MAX_CITATIONS, citation::Source, message::ToolResult,
    message::ToolUse,
};

/// Vendor data that must go back verbatim: signatures, encrypted reasoning, item ids, citations.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Native {
    /// Names the layout of `json`. A provider reads only the formats that it writes.
    pub format: String,
    /// JSON text.
    pub json: String,
}

impl Native {
    /// Native data in the named format.
    pub fn new(format: impl Into<String>, json: impl Into<String>) -> Self {
        Self { format: format.into(), json: json.into() }
    }
}

/// A part of a message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Block {
    /// What the block holds.
    #[serde(flatten)]
    pub kind: BlockKind,
    /// What its provider needs to send it back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub native: Option<Native>,
    /// The name under which the model can cite it; see [`with_source`](Self::with_source).
    #[serde(rename = "cite_as", skip_serializing_if = "Option::is_none")]
    pub source: Option<Box<Source>>,
    /// If there are any, they stand in place of those in `native`.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub(crate) citations: Box<[Citation]>,
}

/// What a [`Block`] holds. Match variants with `..`, and build them with `Block`'s constructors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum BlockKind {
    /// Plain text.
    #[non_exhaustive]
    Text {
        /// The text.
        text: String,
    },
    /// An image.
    #[non_exhaustive]
    Image {
        /// Its URL or bytes.
        source: Media,
    },
    /// A PDF document.
    #[non_exhaustive]
    Document {
        /// Its URL or bytes.
        source: Media,
    },
    /// The model's reasoning, or a summary of it.
    #[non_exhaustive]
    Thinking {
        /// The readable part, which can be empty.
        thinking: String,
    },
    /// Reasoning that only its provider can read; the data is in the native slot.
    #[non_exhaustive]
    RedactedThinking,
    /// A call of a local tool.
    #[non_exhaustive]
    ToolUse {
        /// The call.
        tool_use: ToolUse,
    },
    /// The answer to a call.
    #[non_exhaustive]
    ToolResult {
        /// The result.
        tool_result: ToolResult,
    },
    /// A call that the vendor's server ran itself. It never runs locally.
    #[non_exhaustive]
    ServerToolUse {
        /// The call.
        server_tool_use: ToolUse,
    },
    /// Any other vendor item, such as a server tool's result; the data is in the native slot.
    #[non_exhaustive]
    Opaque,
}

impl Block {
    pub(crate) fn of(kind: BlockKind) -> Self {
        Self { kind, native: None, source: None, citations: Box::default() }
    }

    /// Plain text.
    pub fn text(text: impl Into<String>) -> Self {
        Self::of(BlockKind::Text { text: text.into() })
    }

    /// An image that the provider fetches.
    pub fn image_url(url: impl Into<String>) -> Self {
        Self::of(BlockKind::Image { source: Media::Url { url: url.into() } })
    }

    /// An image from its bytes, with a media type such as `image/png`.
    pub fn image_data(media_type: impl Into<String>, data: impl Into<Arc<[u8]>>) -> Self {
        let source = Media::Data { media_type: media_type.into(), data: data.into() };
        Self::of(BlockKind::Image { source })
    }

    /// A PDF that the provider fetches.
    pub fn pdf_url(url: impl Into<String>) -> Self {
        Self::of(BlockKind::Document { source: Media::Url { url: url.into() } })
    }

    /// A PDF from its bytes.
    pub fn pdf_data(data: impl Into<Arc<[u8]>>) -> Self {
        let source = Media::Data { media_type: "application/pdf".into(), data: data.into() };
        Self::of(BlockKind::Document { source })
    }

    /// Readable reasoning.
    pub fn thinking(text: impl Into<String>) -> Self {
        Self::of(BlockKind::Thinking { thinking: text.into() })
    }

    /// Reasoning that only its provider can read.
    pub fn redacted_thinking(native: Native) -> Self {
        Self::of(BlockKind::RedactedThinking).with_native(native)
    }

    /// A call of a local tool.
    pub fn tool_use(tool_use: ToolUse) -> Self {
        Self::of(BlockKind::ToolUse { tool_use })
    }

    /// The answer to a call.
    pub fn tool_result(tool_result: ToolResult) -> Self {
        Self::of(BlockKind::ToolResult { tool_result })
    }

    /// A call that the vendor's server ran.
    pub fn server_tool_use(server_tool_use: ToolUse) -> Self {
        Self::of(BlockKind::ServerToolUse { server_tool_use })
    }

    /// A vendor item that has no block of its own.
    pub fn opaque(native: Native) -> Self {
        Self::of(BlockKind::Opaque).with_native(native)
    }

    /// Sets the native slot.
    #[must_use]
    pub fn with_native(mut self, native: Native) -> Self {
        self.native = Some(native);
        self
    }

    /// Makes this text, PDF or image, in a prompt or a tool's result, a source that the model can cite.
    #[must_use]
    pub fn with_source(mut self, source: Source) -> Self {
        self.source = Some(Box::new(source));
        self
    }

    /// Sets the citations of a reply's text, as a provider does. Their spans count from this block's start.
    #[must_use]
    pub fn with_citations(mut self, citations: impl IntoIterator<Item = Citation>) -> Self {
        self.citations = citations.into_iter().take(MAX_CITATIONS).collect();
        self
    }

    /// The citations of a text block. Each span can be used to slice that text.
    pub fn citations(&self) -> Vec<Citation> {
        let Some(text) = self.as_text() else { return Vec::new() };
        let mut citations = self.citations.to_vec();
        if let Some(native) = self.native.as_ref().filter(|_| citations.is_empty()) {
            citations = citation::from_native(native, text).unwrap_or_default();
        }
        for Citation { span, .. } in &mut citations {
            span.end = text.floor_char_boundary(span.end);
            span.start = text.floor_char_boundary(span.start.min(span.end));
        }
        citations
    }

    /// Whether a user or a tool may send this.
    pub(crate) fn is_content(&self) -> bool {
        use BlockKind::{Document, Image, Text};
        matches!(self.kind, Text { .. } | Image { .. } | Document { .. })
    }

    /// The blocks of a tool's result, or else this one.
    pub(crate) fn parts(&self) -> &[Self] {
        match &self.kind {
            BlockKind::ToolResult { tool_result } => &tool_result.content,
            _ => std::slice::from_ref(self),
        }
    }

    /// Where its image or document is.
    pub(crate) fn media(&self) -> Option<&Media> {
        match &self.kind {
            BlockKind::Image { source } | BlockKind::Document { source } => Some(source),
            _ => None,
        }
    }

    /// The text blocks, joined with newlines.
    pub(crate) fn joined_text(blocks: &[Self]) -> Cow<'_, str> {
        let parts: Vec<&str> = blocks.iter().filter_map(Self::as_text).collect();
        if let [only] = parts[..] { only.into() } else { parts.join("\n").into() }
    }

    /// The text, if this is a text block.
    pub fn as_text(&self) -> Option<&str> {
        match &self.kind {
            BlockKind::Text { text } => Some(text),
            _ => None,
        }
    }
}

/// Where an image or document is. There is no file path: the library never reads one for you.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Media {
    /// At a URL that the provider fetches.
    #[non_exhaustive]
    Url {
        /// The URL.
        url: String,
    },
    /// In the message.
    #[non_exhaustive]
    Data {
        /// Such as `image/png`.
        media_type: String,
        /// The raw bytes; Base64 when serialised.
        #[serde(with = "base64_text")]
        data: Arc<[u8]>,
    },
}

impl Media {
    /// Why a user cannot send this.
    pub(super) fn fault(&self) -> Option<&'static str> {
        match self {
            Self::Data { data, .. } if data.is_empty() => Some("an image or document has no bytes"),
            Self::Url { url } => {
                let scheme = url.split_once(':').map(|(scheme, _)| scheme.to_ascii_lowercase());
                (!matches!(scheme.as_deref(), Some("http" | "https" | "data"))).then_some(
                    "the URL of an image or document must begin with http://, https:// or data:; \
                 read a file yourself and pass its bytes",
                )
            }
            Self::Data { .. } => None,
        }
    }
}

debug_as!(Media, |media, f| {
    match media {
        Media::Url { url } => write!(f, "Url({url:?})"),
        Media::Data { media_type, data } => {
            write!(f, "Data({media_type}, {} bytes)", data.len())
        }
    }
});

mod base64_text {
    use std::sync::Arc;

    use base64::{Engine, engine::general_purpose::STANDARD};
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub(super) fn serialize<S: Serializer>(data: &[u8], out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&STANDARD.encode(data))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Arc<[u8]>, D::Error> {
        STANDARD.decode(String::deserialize(input)?).map(Arc::from).map_err(de::Error::custom)
    }
}
