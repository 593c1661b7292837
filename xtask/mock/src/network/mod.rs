//! What stands between a client and a hosted server: TLS, HTTP/2 and proxies.

mod listener;
mod proxy;
mod tls;

pub use proxy::Proxy;
pub use tls::{Tls, Versions};
