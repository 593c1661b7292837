//! What can go wrong in a turn. Each trouble adds to a scene, and up to four meet in one turn.

use std::time::Duration;

use agentkit::{Block, Mail, Message, Outcome, Value, json};
use agentkit_mock::{End, FLAGGED, Fault, Reply, Stop, damaged_png, png};
use fastrand::Rng;

use super::reader::{Action, Reader};
use super::server::{Ending, MAX_BYTES, answer};
use crate::faulty_store::Outage;
use crate::recovery::overflows;
use crate::rig::says;

/// The words in a prompt or a reply that the agent's hook obeys.
pub const ADD_A_MESSAGE: &str = "Look it up.";
pub const STOP_AT_STEP: &str = "Stop at step";
pub const SEND_IT_BACK: &str = "Send it back.";

/// How a sub-agent's prompt begins. A number of its own follows.
pub const TASK: &str = "Do part";

/// How the result of a call begins, unless it is flagged.
pub const RECEIPT: &str = "Receipt";

/// One troubled turn.
pub struct Scene {
    random: Rng,
    pub prompt: Message,
    pub replies: Vec<(Reply, Ending)>,
    pub summaries: Vec<Reply>,
    /// Whether the prompt, a steered message or a result holds text that the server refuses.
    pub is_flagged: bool,
    pub reader: Reader,
    /// The outcomes with which the turn may end before it has an answer.
    pub early_ends: Vec<Outcome>,
    pub outage: Outage,
    pub switches_provider: bool,
    /// Whether the prompt goes to the inbox, for a worker.
    pub is_mailed: bool,
}

type Trouble = (&'static str, fn(&mut Scene));

pub const TROUBLES: &[Trouble] = &[
    ("a flagged prompt", |scene| {
        scene.is_flagged = true;
        scene.attach(Block::text(FLAGGED));
    }),
    ("a flagged result", |scene| {
        scene.is_flagged = true;
        scene.call(json!({"flagged": true}));
    }),
    ("a refusal after some content", |scene| {
        let reply = scene.calling(json!({})).refuse("Not this.");
        scene.replies.push((reply, Ending::Refusal));
    }),
    ("an oversized image in a result", |scene| scene.call(json!({"images": 1, "side": 9000}))),
    ("a damaged image in a result", |scene| scene.call(json!({"images": 1, "side": 0}))),
    ("a bad image in the prompt", |scene| {
        let (side, bytes) = scene.random.choice([(9000, 0), (0, 0), (100, MAX_BYTES)]).unwrap();
        scene.attach(image(side, bytes));
    }),
    ("numerous screenshots", |scene| {
        for _ in 0..3 {
            let images = scene.random.usize(1..14);
            scene.call(json!({"images": images, "side": 2500}));
        }
    }),
    ("heavy images", |scene| {
        for _ in 0..3 {
            let bytes = scene.random.usize(MAX_BYTES / 8..MAX_BYTES);
            scene.call(json!({"images": 1, "side": 100, "bytes": bytes}));
        }
    }),
    ("long results", |scene| {
        for _ in 0..3 {
            let words = scene.random.choice([500, 1500, 20_000]).unwrap();
            scene.call(json!({"words": words}));
        }
    }),
    ("a long prompt", |scene| {
        let words = scene.random.choice([1500, 20_000]).unwrap();
        scene.attach(Block::text("word ".repeat(words)));
    }),
    ("an overflow or a 413 out of the blue", |scene| {
        let errors =
            overflows().into_iter().map(|(status, body)| Reply::raw(status, body.to_string()));
        let errors: Vec<Reply> = errors.chain([Reply::error(Fault::TooLarge)]).collect();
        let error = scene.random.choice(errors).unwrap();
        scene.replies.push((error, Ending::Unfinished));
    }),
    ("a reply that a limit cuts", |scene| {
        let stop = scene.random.choice([Stop::MaxTokens, Stop::WindowFull]).unwrap();
        let reply = if scene.random.bool() { scene.calling(json!({})) } else { says("It beg") };
        scene.replies.push((reply.stop(stop), Ending::Cut));
    }),
    ("a cut stream", |scene| {
        let call = (scene.calling(json!({})), Ending::Unfinished);
        let whole = if scene.random.bool() { call } else { answer(0) };
        let end =
            scene.random.choice([End::Cut, End::Clean, End::Error(Fault::Overloaded)]).unwrap();
        // On Chat Completions the last three events may each end a reply, so the cut is before them.
        let share = scene.random.usize(..=100);
        let cut = whole
            .0
            .clone()
            .end(end)
            .edit(move |events| events.truncate((events.len() - 3) * share / 100));
        // A retry gets the same call again, which must then run once.
        scene.replies.extend([(cut, Ending::Unfinished), whole]);
    }),
    ("an empty reply", |scene| {
        let reply = scene.random.choice([Reply::new(), Reply::new().thinking("Hm.")]).unwrap();
        scene.replies.push((reply, Ending::Answer(String::new())));
    }),
    ("summaries that fail", |scene| {
        scene.call(json!({"words": 1500}));
        let failures =
            [Reply::new(), says("It beg").stop(Stop::MaxTokens), says("No.").stop(Stop::Refusal)];
        let failure = scene.random.choice(failures).unwrap();
        scene.summaries.extend(vec![failure; scene.random.usize(1..5)]);
    }),
    ("typed output", |scene| scene.reader.wants_typed_output = true),
    ("a cancellation", |scene| {
        scene.call(json!({}));
        scene.cancel_within(20);
    }),
    ("a store outage", |scene| {
        scene.call(json!({}));
        let random = &mut scene.random;
        scene.outage = Outage {
            after: random.usize(..8),
            calls: random.usize(1..4),
            writes_happen: random.bool(),
        };
    }),
    ("a provider switch", |scene| scene.switches_provider = true),
    ("a detached turn", |scene| scene.reader.detaches = true),
    ("a detached turn that is cancelled", |scene| {
        scene.call(json!({}));
        scene.reader.detaches = true;
        scene.cancel_within(8);
    }),
    ("steering", |scene| {
        scene.call(json!({}));
        for _ in 0..scene.random.usize(1..4) {
            scene.steer(Block::text("And this."));
        }
    }),
    ("a steered message that the server does not take", |scene| {
        let long = |words| Block::text("word ".repeat(words));
        let blocks = [Block::text(FLAGGED), long(1500), long(20_000), image(0, 0), image(9000, 0)];
        let block = scene.random.choice(blocks).unwrap();
        scene.is_flagged |= block.as_text() == Some(FLAGGED);
        scene.steer(block);
    }),
    ("a hook's messages", |scene| scene.attach(Block::text(ADD_A_MESSAGE))),
    ("a hook that stops the turn", |scene| {
        let step = scene.random.usize(..3);
        scene.early_ends.push(Outcome::Completed);
        scene.attach(Block::text(format!("{STOP_AT_STEP} {step}.")));
    }),
    ("replies that a hook sends back", |scene| {
        for _ in 0..scene.random.usize(1..4) {
            let call = (scene.calling(json!({})).text(SEND_IT_BACK), Ending::Unfinished);
            let text = (says(SEND_IT_BACK), Ending::Answer(SEND_IT_BACK.into()));
            scene.replies.push(if scene.random.bool() { call } else { text });
        }
    }),
    ("calls that wait", Scene::waiting_calls),
    ("a worker's turn", |scene| scene.is_mailed = true),
    ("a worker's turn with calls", |scene| {
        scene.is_mailed = true;
        scene.call(json!({}));
    }),
    ("messages and timers", |scene| {
        scene.call(json!({}));
        for _ in 0..scene.random.usize(1..4) {
            let (key, delay) = (scene.random.u32(..), scene.random.choice([0, 0, 20]).unwrap());
            let mail = Mail::new(key.to_string(), format!("Mail {key}."));
            let send = Action::Send(mail.after(Duration::from_millis(delay)));
            scene.reader.actions.push((scene.random.usize(..14), send));
        }
    }),
    ("so many steps that the first are cleared", |scene| {
        (0..2).for_each(|_| scene.call(json!({"words": 1500})));
        (0..16).for_each(|_| scene.call(json!({})));
    }),
    ("a sub-agent", |scene| {
        let prompt = format!("{TASK} {}.", scene.random.u32(..));
        let hands_over = Reply::new().call("helper", json!({"prompt": prompt}));
        scene.replies.push((hands_over, Ending::Unfinished));
        scene.waiting_calls();
        // Without an answer here, the sub-agent meets the next trouble's replies.
        if scene.random.bool() {
            scene.replies.push(answer(0));
        }
    }),
];

impl Scene {
    pub fn new(random: Rng) -> Self {
        Self {
            random,
            prompt: Message::user("Do the work."),
            replies: Vec::new(),
            summaries: Vec::new(),
            is_flagged: false,
            reader: Reader::default(),
            early_ends: Vec::new(),
            outage: Outage::default(),
            switches_provider: false,
            is_mailed: false,
        }
    }

    fn attach(&mut self, block: Block) {
        self.prompt.content.push(block);
    }

    fn tool(&mut self) -> &'static str {
        if self.random.bool() { "act" } else { "pay" }
    }

    /// A reply that calls `act` or `pay`. The `effect` in its input names the side effect.
    fn calling(&mut self, mut input: Value) -> Reply {
        input["effect"] = json!(self.random.u32(..));
        Reply::new().thinking("First this.").text("One moment.").call(self.tool(), input)
    }

    fn cancel_within(&mut self, events: usize) {
        self.reader.actions.push((self.random.usize(..events), Action::Cancel));
        self.early_ends.push(Outcome::Cancelled);
    }

    /// Steers or queues a message that begins with a number of its own.
    fn steer(&mut self, block: Block) {
        let message = Message::user(format!("Note {}.", self.random.u32(..))).with(block);
        let action = if self.random.bool() { Action::Steer } else { Action::Queue };
        self.reader.actions.push((self.random.usize(..14), action(message)));
    }

    /// A reply whose calls run at once, wait for a decision, or wait for a result.
    fn waiting_calls(&mut self) {
        self.early_ends.push(Outcome::Suspended);
        let mut reply = Reply::new().thinking("These.");
        for _ in 0..self.random.usize(1..4) {
            let (ask, defer, effect) =
                (self.random.bool(), self.random.bool(), self.random.u32(..));
            let words = self.random.choice([0, 0, 1500]).unwrap();
            let input = json!({"ask": ask, "defer": defer, "words": words, "effect": effect});
            reply = reply.call(self.tool(), input);
        }
        self.replies.push((reply, Ending::Unfinished));
    }

    fn call(&mut self, input: Value) {
        let reply = self.calling(input);
        self.replies.push((reply, Ending::Unfinished));
    }
}

/// Names a call's result, and does not show its effect's number.
pub fn receipt_of(effect: u64) -> String {
    format!("{RECEIPT} {effect:x}.")
}

/// What a tool returns for an input that a trouble wrote.
pub fn result_of(input: &Value) -> Vec<Block> {
    let number = |name: &str| input[name].as_u64().unwrap_or(0) as usize;
    let receipt = receipt_of(number("effect") as u64);
    let start = if input["flagged"] == true { FLAGGED } else { &receipt };
    let mut blocks = vec![Block::text(format!("{start} {}", "word ".repeat(number("words"))))];
    blocks.extend(vec![image(number("side") as u32, number("bytes")); number("images")]);
    blocks
}

/// A square PNG with this much padding. With a `side` of 0 it is damaged.
fn image(side: u32, padding: usize) -> Block {
    let header = if side == 0 { damaged_png() } else { png(side, side) };
    Block::image_data("image/png", [header, vec![0; padding]].concat())
}
