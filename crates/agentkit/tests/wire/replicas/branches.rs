//! Forks and rewinds with each other, with compaction and with owners.

use agentkit::{Compaction, ErrorKind, QueryOptions, Session};
use agentkit_mock::{Mock, Protocol};

use super::{Site, asks_for_summary, prompts};
use crate::rig::{finish, open, says};

on_each_protocol!(forks_and_rewinds_leave_each_other_alone);

async fn say(session: &Session, prompts: &[&str]) {
    for prompt in prompts {
        finish(session.stream(*prompt)).await;
    }
}

async fn said(session: &Session) -> String {
    prompts(&session.history().await.unwrap()).join(" ")
}

async fn forks_and_rewinds_leave_each_other_alone(protocol: Protocol) {
    let site = Site::on(protocol, Mock::answer(|_| says("Noted.").thinking("Hm.")));
    let acme = async || site.replica().await.build().unwrap().for_owner("acme");
    let (here, there) = (acme().await, acme().await);
    let parent = here.open_session("one", QueryOptions::new()).await.unwrap();
    say(&parent, &["a", "b", "c"]).await;

    let fork = parent.fork().await.unwrap();
    say(&fork, &["d"]).await;
    there.resume_session(fork.id()).await.unwrap().rewind(2).await.unwrap();
    parent.rewind(1).await.unwrap();
    say(&fork, &["e"]).await;
    assert!(site.rig.mock.last().extends(&site.rig.mock.requests()[1]));
    say(&parent, &["f"]).await;
    assert_eq!([said(&parent).await, said(&fork).await], ["a f", "a b e"]);

    let late = parent.fork().await.unwrap();
    assert_eq!(said(&late).await, "a f");
    assert_eq!(late.info().await.unwrap().total_usage.turn_count, 4);
    assert_eq!(parent.fork_at(2).await.unwrap_err().kind(), ErrorKind::InvalidRequest);
    assert_eq!(said(&fork.fork_at(5).await.unwrap()).await, "a b e");
    assert_eq!(said(&fork.fork_at(1).await.unwrap()).await, "a");
    here.delete_session("one").await.unwrap();
    late.rewind(1).await.unwrap();
    say(&late, &["g"]).await;
    assert_eq!(said(&there.resume_session(late.id()).await.unwrap()).await, "a g");

    let unowned = site.replica().await.build().unwrap();
    for stranger in [unowned.for_owner("other"), unowned] {
        let refusal = stranger.resume_session(late.id()).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::SessionNotFound);
    }
    assert_eq!(there.list_sessions(None, 10).await.unwrap().len(), 4);
}

#[tokio::test]
async fn going_back_to_a_turn_needs_no_summary_that_was_written_by_then() {
    let mock = Mock::answer(|request| match asks_for_summary(request) {
        true => says(&format!("Summary {}.", request.index)),
        false => says(&"word ".repeat(200)),
    });
    let site = Site::on(Protocol::Claude, mock);
    let compaction = Compaction::new().max_message_tokens(1500);
    let session = open(site.replica().await.compaction(compaction)).await;
    let summaries = || site.rig.mock.requests().iter().filter(|r| asks_for_summary(r)).count();
    let mut turns = Vec::new();
    for turn in 1..=16 {
        let before = summaries();
        say(&session, &[&format!("Prompt {turn}.")]).await;
        turns.push((turn, site.rig.mock.last(), summaries() > before));
    }
    assert!(summaries() >= 3);

    // Each turn that wrote no summary is sent again byte for byte, however the session got back.
    for (turn, first_time, _) in turns.iter().rev().filter(|(.., summarised)| !summarised) {
        let (fork, rewound_fork) = (session.fork_at(turn - 1).await, session.fork().await.unwrap());
        rewound_fork.rewind(turn - 1).await.unwrap();
        session.rewind(turn - 1).await.unwrap();
        let before = summaries();
        for branch in [&fork.unwrap(), &rewound_fork, &session.fork().await.unwrap(), &session] {
            say(branch, &[&format!("Prompt {turn}.")]).await;
            assert_eq!(summaries(), before, "turn {turn} was summarised again");
            assert_eq!(site.rig.mock.last().messages(), first_time.messages());
        }
    }
}
