//! Following a detached turn, from this process or another.

use std::{
    collections::VecDeque, fmt, pin::Pin, str::FromStr, sync::Arc, task::Context, task::Poll,
};

use futures::{FutureExt, Stream, StreamExt, stream, stream::BoxStream, stream::Peekable};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    entries::Batch, entries::End, entries::Run, entries::width, feed::Feed, remote::Remote,
};
use crate::data::{error::Error, error::ErrorKind, error::Result, history::History};
use crate::event::Event;
use crate::persist::stored_session::StoredSession;

/// How many events a follower in the turn's own process copies at a time.
const LOCAL_BATCH: usize = 16;

type Events = BoxStream<'static, Result<(Cursor, Event)>>;

/// A place in a detached turn's events, which means the same on every replica. Its text suits the
/// `id` of a server-sent event. Of two cursors in the same events, the later is the greater.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    run: Arc<str>,
    position: u64,
}

impl Cursor {
    /// The place before the first of the same events.
    #[must_use]
    pub fn start(&self) -> Self {
        Self { run: self.run.clone(), position: 0 }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.run, self.position)
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text.split_once('-').filter(|(run, _)| ulid::Ulid::from_string(run).is_ok());
        let cursor = parts.and_then(|(run, position)| {
            Some(Self { run: run.into(), position: position.parse().ok()? })
        });
        cursor.ok_or_else(|| {
            Error::invalid_request("this is not the cursor of an event; pass one back unchanged")
        })
    }
}

/// Where a run's events come from.
pub(super) enum Source {
    Local(Arc<Feed>),
    Remote(Box<Remote>),
}

/// A copy of a run in another process. One task polls for it, until its last follower has left.
pub(super) struct Mirror {
    pub(super) feed: Arc<Feed>,
    _polling: DropGuard,
}

impl Mirror {
    fn start(remote: Box<Remote>) -> Self {
        let (feed, stop) = (Arc::new(Feed::new(Run::clone(&remote.run))), CancellationToken::new());
        let mirror = Self { feed: feed.clone(), _polling: stop.clone().drop_guard() };
        let mut events = Follower::new(Source::Remote(remote.with_own_handle()), None, 0);
        tokio::spawn(stop.run_until_cancelled_owned(async move {
            loop {
                match events.next().await {
                    Some(Ok((_, event))) => feed.push(event),
                    end => return feed.end(Vec::new(), end.and_then(Result::err)),
                }
            }
        }));
        mirror
    }
}

impl Source {
    /// The run with this id, or else the session's latest.
    pub(super) async fn find(
        session: &Arc<StoredSession>,
        id: Option<&str>,
    ) -> Result<Option<Self>> {
        session.require_open()?;
        let is_wanted =
            |feed: &Arc<Feed>| id.map_or(!feed.ended.is_cancelled(), |id| id == feed.run.id);
        let local = session.manager.detached.find(&session.key);
        if let Some(feed) = local.clone().filter(is_wanted) {
            return Ok(Some(Self::Local(feed)));
        }
        Ok(Remote::find(session, id).await?.map(|remote| match local {
            Some(feed) if feed.run.id == remote.run.id => Self::Local(feed),
            _ => Self::Remote(Box::new(remote)),
        }))
    }

    pub(super) fn run(&self) -> &Arc<Run> {
        match self {
            Self::Local(feed) => &feed.run,
            Self::Remote(remote) => &remote.run,
        }
    }

    pub(super) fn is_running(&self) -> bool {
        match self {
            Self::Local(feed) => !feed.ended.is_cancelled(),
            Self::Remote(remote) => remote.is_running,
        }
    }

    async fn next_batch(&mut self, from: u64) -> Result<Batch> {
        let has_news = |batch: &Batch| !batch.events.is_empty() || batch.end.is_some();
        let feed = match self {
            Self::Local(feed) => feed,
            Self::Remote(remote) => return remote.next_batch().await,
        };
        Ok(feed.wait_for(|feed| Some(feed.batch(from, LOCAL_BATCH)).filter(has_news)).await)
    }
}

/// The events of a detached turn, each with the cursor that follows it; see
/// [`Session::follow`](crate::Session::follow). It is a [`Stream`], and has [`next`](Self::next) of its own.
///
/// It ends after `TurnEnd` or after one error: the turn's own, or `Cancelled` if its process died.
/// Neighbouring deltas may come joined. From another process, messages lack their replay data.
/// Dropping it does not affect the turn.
#[must_use]
pub struct Follower {
    run: Arc<Run>,
    is_running: bool,
    events: Pin<Box<Peekable<Events>>>,
}

impl Follower {
    pub(crate) async fn find(
        session: &Arc<StoredSession>,
        after: Option<Cursor>,
    ) -> Result<Option<Self>> {
        let source = Source::find(session, after.as_ref().map(|cursor| &*cursor.run)).await?;
        let position = after.map_or(0, |cursor| cursor.position);
        let mut follower = match source {
            Some(Source::Remote(mut remote)) => {
                remote.load_messages().await?;
                let (turns, id) = (&session.manager.detached, remote.run.id.clone());
                Some(if remote.is_running {
                    let mirror = turns.mirror(id, || Mirror::start(remote));
                    Self::new(Source::Local(mirror.feed.clone()), Some(mirror), position)
                } else {
                    Self::new(Source::Remote(remote), None, position)
                })
            }
            source => source.map(|source| Self::new(source, None, position)),
        };
        // A reader who has seen the last event has nothing to follow.
        follower.take_if(|follower| {
            matches!(follower.events.as_mut().peek().now_or_never(), Some(None))
        });
        Ok(follower)
    }

    pub(crate) fn of(feed: Arc<Feed>) -> Self {
        Self::new(Source::Local(feed), None, 0)
    }

    fn new(source: Source, mirror: Option<Arc<Mirror>>, position: u64) -> Self {
        let (run, is_running) = (source.run().clone(), mirror.is_some() || source.is_running());
        let reading = Reading {
            cursor: Cursor { run: run.id.as_str().into(), position },
            source,
            _mirror: mirror,
            ready: VecDeque::new(),
            end: None,
        };
        let events = stream::try_unfold(reading, |mut reading| async {
            Ok(reading.next().await?.map(|item| (item, reading)))
        });
        Self { run, is_running, events: Box::pin(events.boxed().peekable()) }
    }

    /// The next event, or `None` once the turn is over. Dropping this future loses no event.
    #[allow(clippy::should_implement_trait, reason = "it saves importing `StreamExt`")]
    pub fn next(&mut self) -> impl Future<Output = Option<Result<(Cursor, Event)>>> + Unpin + Send {
        StreamExt::next(self)
    }

    /// The turn's messages before its first event: its prompt, and after a resume all that it had done.
    pub fn prompt(&self) -> &History {
        &self.run.messages
    }

    /// The turn's number.
    pub fn turn_id(&self) -> u64 {
        self.run.turn_id
    }

    /// Names the turn for [`Session::for_turn`](crate::Session::for_turn).
    pub fn turn_key(&self) -> &str {
        &self.run.turn_key
    }

    /// Whether the turn was running when this follower was made. If not, it replays one that has ended.
    pub fn is_running(&self) -> bool {
        self.is_running
    }
}

impl Stream for Follower {
    type Item = Result<(Cursor, Event)>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.events.poll_next_unpin(cx)
    }
}

debug_as!(Follower, |follower, f| f.debug_tuple("Follower").field(&follower.run.turn_key).finish());

struct Reading {
    source: Source,
    /// Keeps the source's feed filled, if that is a copy of a run in another process.
    _mirror: Option<Arc<Mirror>>,
    /// The cursor after the last event that was handed out.
    cursor: Cursor,
    /// Events with the position before each.
    ready: VecDeque<(u64, Event)>,
    end: Option<End>,
}

impl Reading {
    async fn next(&mut self) -> Result<Option<(Cursor, Event)>> {
        loop {
            while let Some((at, event)) = self.ready.pop_front() {
                let (seen, end) = (self.cursor.position.saturating_sub(at), at + width(&event));
                if end > self.cursor.position {
                    self.cursor.position = end;
                    return Ok(Some((
                        self.cursor.clone(),
                        if seen == 0 { event } else { event.after(seen as usize) },
                    )));
                }
            }
            if let Some(End { error }) = self.end.take() {
                return error.map_or(Ok(None), Err);
            }
            let Batch { mut from, events, end, .. } =
                self.source.next_batch(self.cursor.position).await?;
            if from > self.cursor.position {
                return Err(Error::new(
                    ErrorKind::Store,
                    "some of the turn's events are no longer stored; read the session's history",
                ));
            }
            for event in events {
                let next = from + width(&event);
                self.ready.push_back((std::mem::replace(&mut from, next), event));
            }
            self.end = end;
        }
    }
}
