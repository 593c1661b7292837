//! The clients of one server: one for everybody, or one for each owner if owners sign in.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Instant,
};

use super::{McpServer, account::Account, client::Client};
use crate::util::locked;

/// Each may hold a socket open. Beyond this, the longest unused connect again when they need to.
const MAX_CLIENTS: usize = 256;

pub(super) struct Pool {
    pub(super) server: Arc<McpServer>,
    /// By their owners.
    clients: Mutex<HashMap<Vec<String>, Entry>>,
}

struct Entry {
    client: Arc<Client>,
    last_use: Instant,
}

impl Pool {
    pub(super) fn new(server: McpServer) -> Arc<Self> {
        Arc::new(Self { server: Arc::new(server), clients: Mutex::default() })
    }

    pub(super) fn client(self: &Arc<Self>, owners: &[String]) -> Arc<Client> {
        let account = account(&self.server, owners);
        let owners = if account.is_some() { owners } else { &[] };
        let mut clients = locked(&self.clients);
        if let Some(Entry { client, last_use }) = clients.get_mut(owners) {
            *last_use = Instant::now();
            return Arc::clone(client);
        }
        while clients.len() >= MAX_CLIENTS {
            let idle = clients.iter().filter(|(_, entry)| Arc::strong_count(&entry.client) == 1);
            let Some((oldest, _)) = idle.min_by_key(|(_, entry)| entry.last_use) else { break };
            let oldest = oldest.clone();
            clients.remove(&oldest);
        }
        let client = Client::new(Arc::clone(&self.server), Arc::downgrade(self), account);
        clients.insert(
            owners.to_vec(),
            Entry { client: Arc::clone(&client), last_use: Instant::now() },
        );
        client
    }

    pub(super) fn clients(&self) -> Vec<Arc<Client>> {
        locked(&self.clients).values().map(|entry| Arc::clone(&entry.client)).collect()
    }
}

#[cfg(feature = "mcp-oauth")]
fn account(server: &McpServer, owners: &[String]) -> Option<Arc<dyn Account>> {
    Some(Arc::new(super::oauth::OAuthAccount::new(server, owners)?))
}

#[cfg(not(feature = "mcp-oauth"))]
fn account(_: &McpServer, _: &[String]) -> Option<Arc<dyn Account>> {
    None
}
