//! What the client needs from an owner's sign-in. The feature `mcp-oauth` implements it.

use agentkit_core::{Result, ToolContext, async_trait};

/// A shorter secret is a placeholder, and replacing it would damage ordinary text.
const MIN_SECRET_LEN: usize = 12;

/// Tells one sign-in from the next, and stays the same when its token is refreshed. It is `None`
/// while the owner is not signed in.
pub(super) type SignInId = Option<u64>;

/// One owner's access to one server.
#[async_trait]
pub(super) trait Account: Send + Sync {
    /// The token for the next request, if the owner has signed in.
    async fn token(&self) -> Result<Option<String>>;

    /// Another token than the one that the server refused, if one can be had without the user.
    async fn renew(&self, refused: &str) -> Result<Option<String>>;

    async fn sign_in_id(&self) -> Result<SignInId>;

    /// Shows the user a link, and waits for a sign-in other than `refused`. `challenge` is the
    /// server's `WWW-Authenticate` header.
    async fn sign_in(
        &self,
        challenge: &str,
        refused: SignInId,
        context: &ToolContext,
    ) -> Result<SignInId>;
}

pub(super) fn redacted(text: String, secret: &str) -> String {
    if secret.len() < MIN_SECRET_LEN {
        return text;
    }
    // Some JSON encoders escape a slash.
    let spellings = [secret.to_owned(), secret.replace('/', "\\/")];
    spellings.iter().fold(text, |text, spelling| match text.contains(spelling) {
        true => text.replace(spelling, "[redacted]"),
        false => text,
    })
}
