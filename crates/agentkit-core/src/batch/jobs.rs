//! The batches that a process knows, and which call waits for which of their requests. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::{mem, sync::Arc};

use tokio::{sync::Notify, sync::oneshot, task::JoinHandle, time::Instant};

use super::record::{Fingerprint, Header, Submission};
use super::{BatchProgress, encode::Line, encode::Prepared};
use crate::data::{error::Error, error::ErrorKind};
use crate::provider::kit::batch::Outcome;

/// The most bytes of results that are kept for calls yet to come. The rest is downloaded again.
const MAX_HELD_BYTES: usize = 64 << 20;

/// A job's number in this process, and a position among its requests.
pub(super) type Place = (usize, usize);

/// What ends a call's wait.
pub(super) enum Delivery {
    Outcome(Outcome),
    /// The request did not run, through no fault of its own, and takes another slot.
    Again,
    /// The request may have run, but its result is out of reach. It must not be sent again.
    Unreached(Error),
}

enum Claim {
    /// The request was submitted, and no call has its result or waits for it.
    Open(Option<Box<Outcome>>),
    Waiting(oneshot::Sender<Delivery>),
    Delivered,
    /// It was never sent, or its result was forgotten.
    Gone,
}

struct Slot {
    fingerprint: Fingerprint,
    claim: Claim,
}

/// The requests of a job that is not yet being sent.
pub(super) struct Draft {
    pub(super) model: String,
    /// By position, with `None` for a call that was dropped.
    pub(super) lines: Vec<Option<Line>>,
    pub(super) bytes: usize,
    pub(super) joined_at: Instant,
    pub(super) is_closed: bool,
    pub(super) on_close: Arc<Notify>,
}

impl Draft {
    pub(super) fn close(&mut self) {
        self.is_closed = true;
        self.on_close.notify_one();
    }
}

pub(super) struct Job {
    pub(super) header: Header,
    slots: Vec<Slot>,
    /// As [`Submission::delivered`].
    pub(super) delivered: BTreeSet<usize>,
    /// The positions that wait to join those, in one write.
    pub(super) to_deliver: BTreeSet<usize>,
    pub(super) draft: Option<Draft>,
    /// Whether the record lists it, so that it may exist at the vendor.
    pub(super) is_recorded: bool,
    /// Whether another process sent it.
    is_inherited: bool,
    pub(super) has_ended: bool,
    pub(super) processed: usize,
    pub(super) waiting: usize,
    pub(super) task: Option<JoinHandle<()>>,
}

impl Job {
    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    /// The job as it is stored, with the results that no call has received.
    pub(super) fn submission(&self) -> Submission {
        let is_due = |slot: &Slot| matches!(slot.claim, Claim::Open(_) | Claim::Waiting(_));
        let requests = self.slots.iter().map(|slot| is_due(slot).then_some(slot.fingerprint));
        Submission {
            header: self.header.clone(),
            requests: requests.collect(),
            delivered: self.delivered.clone(),
        }
    }
}

#[derive(Default)]
pub(super) struct Jobs {
    pub(super) by_number: BTreeMap<usize, Job>,
    next_number: usize,
    /// The open slots. Identical requests each take one of their own.
    open: BTreeSet<(Fingerprint, Place)>,
    held_bytes: usize,
    pub(super) is_cancelled: bool,
    /// Set once a server has refused a batch for its size.
    pub(super) learned_max_bytes: Option<usize>,
}

impl Jobs {
    /// Adds a job that has no request yet.
    pub(super) fn add(&mut self, header: Header, draft: Option<Draft>) -> usize {
        let is_inherited = draft.is_none();
        let job = Job {
            header,
            slots: Vec::new(),
            delivered: BTreeSet::new(),
            to_deliver: BTreeSet::new(),
            draft,
            is_recorded: is_inherited,
            is_inherited,
            has_ended: false,
            processed: 0,
            waiting: 0,
            task: None,
        };
        self.next_number += 1;
        self.by_number.insert(self.next_number, job);
        self.next_number
    }

    /// Takes in the record, with what other processes have sent, handed out and forgotten.
    pub(super) fn catch_up(&mut self, stored: Vec<Submission>) {
        let mut stored: BTreeMap<_, _> =
            stored.into_iter().map(|batch| (batch.header.id.clone(), batch)).collect();
        let mut forgotten = Vec::new();
        for (number, job) in self.by_number.iter_mut().filter(|(_, job)| job.is_recorded) {
            let mut listed = Vec::new();
            if let Some(Submission { header, requests, delivered }) = stored.remove(&job.header.id)
            {
                job.header.vendor_id = header.vendor_id.or(job.header.vendor_id.take());
                job.delivered.extend(delivered);
                listed = requests;
            }
            let unlisted = job.slots.iter().enumerate().filter(|(at, slot)| {
                matches!(slot.claim, Claim::Open(_)) && listed.get(*at).is_none_or(Option::is_none)
            });
            forgotten.extend(unlisted.map(|(at, _)| (*number, at)));
        }
        forgotten.into_iter().for_each(|place| drop(self.set(place, Claim::Gone)));
        stored.into_values().for_each(|batch| self.inherit(batch));
    }

    fn inherit(&mut self, Submission { header, requests, delivered }: Submission) {
        let number = self.add(header, None);
        let listed = requests.iter().enumerate();
        self.open.extend(listed.filter_map(|(at, request)| Some(((*request)?, (number, at)))));
        let slot = |request| match request {
            Some(fingerprint) => Slot { fingerprint, claim: Claim::Open(None) },
            None => Slot { fingerprint: Fingerprint::default(), claim: Claim::Gone },
        };
        if let Some(job) = self.by_number.get_mut(&number) {
            job.slots = requests.into_iter().map(slot).collect();
            job.delivered = delivered;
        }
    }

    /// The place of a submitted request like this one that no call has taken. A caller gets its own
    /// if it can, since its next step was made from that reply.
    pub(super) fn place_of(&self, request: &Prepared<'_>) -> Option<Place> {
        self.find_open(request.fingerprint, request.source.request.is_resumable)
    }

    fn find_open(&self, fingerprint: Fingerprint, only_own: bool) -> Option<Place> {
        let first_from = |from: Fingerprint| self.open.range((from, (0, 0))..).next();
        let own = first_from(fingerprint).filter(|(found, _)| *found == fingerprint);
        let any = || first_from(Fingerprint { caller: 0, ..fingerprint }).filter(|_| !only_own);
        let (found, place) = own.or_else(any)?;
        (found.request == fingerprint.request).then_some(*place)
    }

    /// The record of a job that is about to be sent, unless one of its calls has been sent meanwhile.
    pub(super) fn unsent(&self, number: usize) -> Option<Submission> {
        let batch = self.by_number.get(&number)?.submission();
        let is_sent = |request: &Fingerprint| self.find_open(*request, true).is_some();
        (!batch.requests.iter().flatten().any(is_sent)).then_some(batch)
    }

    /// Adds a request to a draft.
    pub(super) fn push(
        &mut self,
        number: usize,
        fingerprint: Fingerprint,
        line: Line,
    ) -> Option<Place> {
        let job = self.by_number.get_mut(&number)?;
        let draft = job.draft.as_mut()?;
        (draft.bytes, draft.joined_at) = (draft.bytes + line.bytes, Instant::now());
        draft.lines.push(Some(line));
        job.slots.push(Slot { fingerprint, claim: Claim::Gone });
        Some((number, job.slots.len() - 1))
    }

    /// Lets a call wait at `place`. A result that is held there is delivered at once.
    pub(super) fn wait(&mut self, place: Place) -> oneshot::Receiver<Delivery> {
        let (sender, receiver) = oneshot::channel();
        if let Some(Claim::Open(Some(held))) = self.set(place, Claim::Waiting(sender)) {
            self.deliver(place, *held);
        }
        receiver
    }

    /// Frees the slot of a call that was dropped. A request that was not yet sent is left out.
    pub(super) fn release(&mut self, place @ (number, at): Place) {
        let Some(job) = self.by_number.get_mut(&number) else { return };
        let Some(draft) = &mut job.draft else { return drop(self.set(place, Claim::Open(None))) };
        draft.bytes -= draft.lines.get_mut(at).and_then(Option::take).map_or(0, |line| line.bytes);
        self.set(place, Claim::Gone);
    }

    /// Gives a result to the call that waits for it, or holds it for one that may come.
    pub(super) fn deliver(&mut self, place @ (number, at): Place, outcome: Outcome) {
        let Some(job) = self.by_number.get(&number) else { return };
        match job.slots.get(at).map(|slot| &slot.claim) {
            Some(Claim::Waiting(_)) => {
                let delivery = match outcome {
                    Outcome::Failed(error) if job.is_inherited && may_have_passed(&error) => {
                        Delivery::Again
                    }
                    outcome => Delivery::Outcome(outcome),
                };
                self.end_wait(place, Claim::Delivered, delivery);
            }
            Some(Claim::Open(None)) if self.held_bytes + size(&outcome) <= MAX_HELD_BYTES => {
                self.set(place, Claim::Open(Some(Box::new(outcome))));
            }
            _ => {}
        }
    }

    /// Ends a request that did not run, and that any call for it should send again.
    pub(super) fn skip(&mut self, place: Place) {
        self.end_wait(place, Claim::Gone, Delivery::Again);
    }

    /// Fails the calls that wait for a job. Its requests stay submitted.
    pub(super) fn fail_waiting(&mut self, number: usize, error: &Error) {
        let Some(job) = self.by_number.get(&number) else { return };
        let slots = job.slots.iter().enumerate();
        let waiting: Vec<_> =
            slots.filter(|(_, s)| matches!(s.claim, Claim::Waiting(_))).map(|(at, _)| at).collect();
        for at in waiting {
            self.end_wait((number, at), Claim::Open(None), Delivery::Unreached(error.clone()));
        }
    }

    /// Removes a job that does not exist at the vendor. Its calls get `error`, or try again.
    pub(super) fn void(&mut self, number: usize, error: Option<&Error>) {
        let Some(job) = self.by_number.get(&number) else { return };
        let error = error.filter(|_| !job.is_inherited).map(|e| e.clone().with_unsent(true));
        for at in 0..job.len() {
            let failed = error.clone().map(|error| Delivery::Outcome(Outcome::Failed(error)));
            self.end_wait((number, at), Claim::Gone, failed.unwrap_or(Delivery::Again));
        }
        self.by_number.remove(&number);
    }

    /// Drops the held results if they leave a download little room, since no call may ever want them.
    pub(super) fn make_room(&mut self) {
        if self.held_bytes > MAX_HELD_BYTES / 2 {
            for slot in self.by_number.values_mut().flat_map(|job| &mut job.slots) {
                if let Claim::Open(held) = &mut slot.claim {
                    *held = None;
                }
            }
            self.held_bytes = 0;
        }
    }

    /// The recorded jobs that have a result left to give.
    pub(super) fn undelivered(&self) -> Vec<Submission> {
        let recorded = self.by_number.values().filter(|job| job.is_recorded).map(Job::submission);
        recorded.filter(|batch| batch.requests.iter().any(Option::is_some)).collect()
    }

    pub(super) fn progress(&self) -> BatchProgress {
        let mut progress = BatchProgress::default();
        for job in self.by_number.values().filter(|job| job.waiting > 0) {
            if job.is_inherited || job.header.vendor_id.is_some() {
                progress.submitted += job.waiting;
                progress.batches += 1;
                progress.processed += job.processed.min(job.len());
            } else {
                progress.queued += job.waiting;
            }
        }
        progress
    }

    fn end_wait(&mut self, place: Place, next: Claim, delivery: Delivery) {
        if let Some(Claim::Waiting(call)) = self.set(place, next) {
            // A call that is being dropped frees its slot itself.
            let _ = call.send(delivery);
        }
    }

    /// Changes a slot's claim, keeps the index and the counts right, and returns the old claim.
    fn set(&mut self, place @ (number, at): Place, claim: Claim) -> Option<Claim> {
        let job = self.by_number.get_mut(&number)?;
        let slot = job.slots.get_mut(at)?;
        let old = mem::replace(&mut slot.claim, claim);
        match &old {
            Claim::Open(held) => {
                self.open.remove(&(slot.fingerprint, place));
                self.held_bytes -= held.as_deref().map_or(0, size);
            }
            Claim::Waiting(_) => job.waiting -= 1,
            Claim::Delivered | Claim::Gone => {}
        }
        match &slot.claim {
            Claim::Open(held) => {
                self.open.insert((slot.fingerprint, place));
                self.held_bytes += held.as_deref().map_or(0, size);
            }
            Claim::Waiting(_) => job.waiting += 1,
            Claim::Delivered | Claim::Gone => {}
        }
        Some(old)
    }
}

/// Whether the cause of an earlier process's failure lay outside its request.
fn may_have_passed(error: &Error) -> bool {
    use ErrorKind::{Auth, Cancelled, Quota};
    error.is_retryable() || matches!(error.kind(), Auth | Cancelled | Quota)
}

fn size(outcome: &Outcome) -> usize {
    /// About what an error takes beside its message.
    const ERROR_BYTES: usize = 400;
    match outcome {
        Outcome::Reply(reply) => reply.len(),
        Outcome::Failed(error) => ERROR_BYTES + error.message().len(),
    }
}
