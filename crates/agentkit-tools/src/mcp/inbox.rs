//! What a server sends without being asked: progress, and word that its tools changed.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicI64, Ordering},
    },
};

use agentkit_core::ToolContext;
use rmcp::{
    RoleClient,
    model::{
        ClientJsonRpcMessage, GetExtensions, GetMeta, JsonRpcMessage, NumberOrString,
        ProgressNotificationParam, ProgressToken, ServerJsonRpcMessage, ServerNotification,
    },
    transport::Transport,
};
use tokio::sync::{Notify, watch};

use crate::util::{locked, text::head};

const MAX_PROGRESS_BYTES: usize = 4096;

/// The state that a connection shares with its transport and its handler.
#[derive(Default)]
pub(super) struct Inbox {
    /// Whether the tools may have changed since they were listed.
    pub(super) list_is_stale: AtomicBool,
    /// How many forms the user is filling in. A call that waits for one is not silent.
    pub(super) open_forms: watch::Sender<usize>,
    calls: Mutex<HashMap<ProgressToken, (ToolContext, Arc<Notify>)>>,
    calls_begun: AtomicI64,
}

/// A running call's place in the inbox, which it keeps until this is dropped.
pub(super) struct RunningCall<'a> {
    inbox: &'a Inbox,
    /// To be put in the extensions of the call's requests.
    pub(super) token: ProgressToken,
    pub(super) progressed: Arc<Notify>,
}

impl Inbox {
    pub(super) fn begin_call(&self, context: &ToolContext) -> RunningCall<'_> {
        let number = self.calls_begun.fetch_add(1, Ordering::Relaxed);
        let token = ProgressToken(NumberOrString::String(format!("call-{number}").into()));
        let progressed = Arc::<Notify>::default();
        locked(&self.calls).insert(token.clone(), (context.clone(), Arc::clone(&progressed)));
        RunningCall { inbox: self, token, progressed }
    }

    pub(super) fn has_calls(&self) -> bool {
        !locked(&self.calls).is_empty()
    }

    pub(super) fn running_calls(&self) -> Vec<ToolContext> {
        locked(&self.calls).values().map(|(context, _)| context.clone()).collect()
    }

    fn report(&self, progress: &ProgressNotificationParam) {
        let calls = locked(&self.calls);
        let Some((context, progressed)) = calls.get(&progress.progress_token) else { return };
        let amount = match progress.total {
            Some(total) => format!("{}/{total}", progress.progress),
            None => progress.progress.to_string(),
        };
        context.progress(match progress.message.as_deref().filter(|text| !text.is_empty()) {
            Some(text) => format!("{} ({amount})\n", head(text.trim_end(), MAX_PROGRESS_BYTES)),
            None => amount + "\n",
        });
        progressed.notify_one();
    }
}

impl Drop for RunningCall<'_> {
    fn drop(&mut self) {
        locked(&self.inbox.calls).remove(&self.token);
    }
}

/// A transport that shows the inbox each notification as it arrives. rmcp's own handlers run as
/// separate tasks, so they could see progress out of order, or after the call's result.
pub(super) struct ObservedTransport<T>(pub(super) T, pub(super) Arc<Inbox>);

impl<T: Transport<RoleClient>> Transport<RoleClient> for ObservedTransport<T> {
    type Error = T::Error;

    fn send(
        &mut self,
        mut message: ClientJsonRpcMessage,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send + 'static {
        if let JsonRpcMessage::Request(message) = &mut message
            && let Some(token) = message.request.extensions().get::<ProgressToken>().cloned()
        {
            message.request.get_meta_mut().set_progress_token(token);
        }
        self.0.send(message)
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        let message = self.0.receive().await?;
        if let JsonRpcMessage::Notification(message) = &message {
            match &message.notification {
                ServerNotification::ProgressNotification(note) => self.1.report(&note.params),
                ServerNotification::ToolListChangedNotification(_) => {
                    self.1.list_is_stale.store(true, Ordering::SeqCst);
                }
                _ => {}
            }
        }
        Some(message)
    }

    async fn close(&mut self) -> Result<(), Self::Error> {
        self.0.close().await
    }
}
