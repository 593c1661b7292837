//! Summarises a session between its turns, because its caller asked.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{model::Client, start::Launch, start::settle_model};
use crate::context::{manager::ContextManager, manager::Source};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, history::History, usage::ModelCall, usage::Usage,
};
use crate::persist::{format::Committed, format::to_entries, stored_session::StoredSession};
use crate::provider::Request;
use crate::storage::Edit;
use crate::telemetry::watch::TurnWatch;

/// How long a finished summary waits for a turn that began while it was written.
const MAX_WAIT_FOR_TURN: Duration = Duration::from_secs(600);

/// Takes no lease, so a crash leaves nothing behind and a new prompt never waits for it.
pub(crate) async fn compact(launch: Launch, session: &StoredSession) -> Result<Vec<ModelCall>> {
    let read = session.view(|log, journal| {
        journal.require_free()?;
        journal.require_no_turn()?;
        Ok((log.history.clone(), log.summary.clone(), log.settings.clone(), log.learned.clone()))
    });
    let (history, summary, stored, learned) = read.await?;
    let (agent, provider) = (&launch.agent, launch.provider.clone());
    let mut options =
        session.options(&stored, &provider.describe(None).name).over(&agent.settings.options);
    let info = provider.describe(options.model.as_deref());
    let model = settle_model(&options, &info)?;

    let scope = Arc::new(launch.scope(0, &options));
    let mut watch = TurnWatch::start(agent.settings.listeners.clone(), launch.scope(0, &options));
    let reporter = watch.began(scope.clone(), &info, &model, 0);
    let mut request = Request::new(model, History::new());
    options.tags.clone_from(&scope.tags);
    (request.options, request.tools) = (Arc::new(options), agent.tools.definitions().clone());
    let (slot, cache) = (Arc::default(), Arc::default());
    let client = Client { provider, info, request, reporter, slot, cache };

    let source = Source { history: &history, summary: summary.as_ref(), model: &client, edit: &Ok };
    let compaction = agent.settings.compaction.clone().unwrap_or_default();
    let summary = ContextManager::summarize_all(compaction, &learned, source).await;
    let ledger = scope.ledger();
    // The spend is stored even if the summary failed, or has come too late.
    let spend = (!ledger.is_empty()).then(|| Committed::Spend(Box::new(Usage::sum(&ledger))));
    let deadline = Instant::now() + MAX_WAIT_FOR_TURN;
    let store = |entry: Option<Committed>| {
        let (spend, history) = (&spend, &history);
        session.change_when_free(deadline, move |log, _| {
            if entry.is_some() && !log.history.starts_with(history) {
                let message = "the history was changed while it was summarised; nothing was stored";
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            // That turn may have written a summary of more.
            let is_newest = log.summary.as_ref().is_none_or(|other| other.covers <= history.len());
            let entries = entry.iter().filter(|_| is_newest).chain(spend);
            Ok((Edit::Append(to_entries(entries)?), Edit::Keep))
        })
    };
    let stored = match summary {
        Ok(None) => Ok(()),
        Ok(Some(summary)) => store(Some(Committed::Compaction(summary))).await,
        Err(error) => Err(error),
    };
    if let Err(error) = stored {
        if spend.is_some() {
            let _ = store(None).await;
        }
        return Err(watch.fail(error));
    }
    watch.finish_aside();
    Ok(ledger)
}
