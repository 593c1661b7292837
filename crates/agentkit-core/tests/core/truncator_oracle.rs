//! The truncators keep their work between requests. Their cuts must still fall where those of
//! release 0.1.0 do, or a resumed session would miss its prompt cache.

use std::sync::{Arc, Mutex};

use crate::context::conversation;
use crate::support::*;

/// `TokenTruncator` as released, which measures the whole history for each request.
mod released {
    use crate::support::*;

    fn estimate(message: &Message) -> u64 {
        ContextLimits::default().estimate(message)
    }

    fn is_cut_point(messages: &[Message], index: usize) -> bool {
        match messages[index].role {
            Role::User => messages[index].is_prompt(),
            _ => index > 0 && messages[index - 1].role == Role::User,
        }
    }

    fn prompt_of(messages: &[Message], index: usize) -> Option<usize> {
        (0..=index).rev().find(|at| messages[*at].is_prompt())
    }

    fn head_and_tail(text: &str, limit: usize) -> String {
        if text.len() <= limit {
            return text.into();
        }
        let start = &text[..text.floor_char_boundary(limit / 2)];
        let end = &text[text.ceil_char_boundary(text.len() - limit / 2)..];
        let left_out = text.len() - start.len() - end.len();
        format!("{start}\n[{left_out} bytes left out to fit the context window]\n{end}")
    }

    fn fit_results(message: &Message, room: u64) -> Message {
        let mut fitted = message.clone();
        if message.role != Role::User || message.is_prompt() || estimate(message) <= room / 2 {
            return fitted;
        }
        let mut texts: Vec<&mut String> = Vec::new();
        for block in &mut fitted.content {
            if let BlockKind::ToolResult { tool_result, .. } = &mut block.kind {
                texts.extend(tool_result.content.iter_mut().filter_map(
                    |part| match &mut part.kind {
                        BlockKind::Text { text, .. } => Some(text),
                        _ => None,
                    },
                ));
            }
        }
        texts.sort_by_key(|text| text.len());
        let mut bytes = (room / 2 * 3) as usize;
        for (left, text) in (1..=texts.len()).rev().zip(texts) {
            let share = bytes / left;
            bytes -= text.len().min(share);
            *text = head_and_tail(text, share);
        }
        fitted
    }

    #[derive(Clone, Copy, Default)]
    struct Kept {
        first: Option<usize>,
        prompt: Option<usize>,
        cut: usize,
    }

    impl Kept {
        fn prompts(self) -> impl Iterator<Item = usize> {
            let prompt = self.prompt.filter(|prompt| Some(*prompt) != self.first);
            self.first.into_iter().chain(prompt).filter(move |index| *index < self.cut)
        }
    }

    pub fn truncate(messages: &History, room: u64) -> History {
        let messages: Vec<_> = messages.iter().map(|message| fit_results(message, room)).collect();
        let mut before = vec![0];
        for message in &messages {
            before.push(before.last().unwrap() + estimate(message));
        }
        let span = |from: usize, to: usize| before[to] - before[from];
        let size = |kept: Kept, end: usize| {
            kept.prompts().map(|index| span(index, index + 1)).sum::<u64>() + span(kept.cut, end)
        };
        let first = prompt_of(&messages, 0).filter(|_| span(0, 1) <= room / 4);
        let mut kept = Kept { first, ..Kept::default() };
        for end in 1..=messages.len() {
            if size(kept, end) <= room {
                continue;
            }
            for cut in (kept.cut + 1..end).filter(|index| is_cut_point(&messages, *index)) {
                let prompt = match kept.prompt {
                    Some(prompt) if !messages[cut].is_prompt() => Some(prompt),
                    _ => prompt_of(&messages, cut),
                };
                kept = Kept { first, prompt, cut };
                if size(kept, end) <= room / 2 {
                    break;
                }
            }
        }
        kept.prompts().map(|index| &messages[index]).chain(&messages[kept.cut..]).cloned().collect()
    }
}

/// The limits that a turn gives its truncator, which carry the work of earlier requests.
async fn limits_of_a_turn() -> ContextLimits {
    struct Spy(Mutex<ContextLimits>);
    impl ContextTruncator for Spy {
        fn truncate(&self, messages: &History, limits: &ContextLimits) -> History {
            *self.0.lock().unwrap() = limits.clone();
            messages.clone()
        }
    }
    let spy = Arc::new(Spy(Mutex::default()));
    let agent = builder(&echo()).options(QueryOptions::new().context_truncator(spy.clone()));
    agent.build().unwrap().stream("go").finish().await.unwrap();
    spy.0.lock().unwrap().clone()
}

/// A conversation's requests, mostly in order, with jumps back and edits in between.
fn requests(seed: u64) -> Vec<History> {
    let (mut rng, all) = (fastrand::Rng::with_seed(seed), conversation(seed));
    let mut requests = Vec::new();
    for (index, history) in all.iter().enumerate() {
        match rng.u8(..20) {
            0 => continue,
            1 => requests.push(all[rng.usize(..=index)].clone()),
            2 => requests.push(history.iter().skip(rng.usize(..history.len())).cloned().collect()),
            3 => {
                let longer = Arc::new(Message::user("x".repeat(rng.usize(1..2000))));
                requests
                    .push([&longer].into_iter().chain(history.iter().skip(1)).cloned().collect());
            }
            _ => {}
        }
        requests.push(history.clone());
    }
    requests
}

#[tokio::test]
async fn the_token_truncator_cuts_where_the_released_one_does() {
    let limits = limits_of_a_turn().await;
    for seed in 0..24 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut budget = [40, 200, 1000, 3000][seed as usize % 4];
        for history in requests(seed) {
            if rng.u8(..40) == 0 {
                budget = rng.u64(20..3000);
            }
            let sent = TokenTruncator::new().max_message_tokens(budget).truncate(&history, &limits);
            assert_eq!(sent, released::truncate(&history, budget), "seed {seed}, budget {budget}");
        }
    }
}

#[tokio::test]
async fn a_sliding_window_does_not_depend_on_earlier_requests() {
    let limits = limits_of_a_turn().await;
    for seed in 0..12 {
        let window = SlidingWindowTruncator::new(seed as usize);
        for history in requests(seed) {
            let fresh = window.truncate(&history, &ContextLimits::default());
            assert_eq!(window.truncate(&history, &limits), fresh, "seed {seed}");
        }
    }
}

#[tokio::test]
async fn an_oversized_result_is_shortened_once_for_all_steps_and_turns() {
    for compacts in [false, true] {
        let provider = stepper(&["big", "small"]);
        let big = tool("big", |_, _| async { Ok("x".repeat(100_000)) });
        let agent = builder(&provider).tool(big).tool(Counter::default().tool("small"));
        let agent = match compacts {
            true => agent.compaction(Compaction::new().max_message_tokens(3000)),
            false => agent.options(
                QueryOptions::new()
                    .context_truncator(TokenTruncator::new().max_message_tokens(3000)),
            ),
        };
        let session = agent.build().unwrap().default_session();
        session.stream("go").finish().await.unwrap();
        let only_small = QueryOptions::new().allowed_tools(["small"]);
        session.stream(Query::new("more").options(only_small)).finish().await.unwrap();
        let requests = provider.requests();
        let shortened = requests[1].messages.get(2).unwrap();
        assert!(results(&requests[1].messages)[0].0.contains("bytes left out"));
        assert!(
            requests[2..]
                .iter()
                .all(|later| Arc::ptr_eq(later.messages.get(2).unwrap(), shortened))
        );
    }
}
