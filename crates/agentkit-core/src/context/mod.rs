//! Keeping a conversation within the model's context window.

/// Shapes each request's messages. The stored history is never changed.
pub trait ContextTruncator: Send + Sync + 'static {}
