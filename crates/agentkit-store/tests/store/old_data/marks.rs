//! Committed turns of the fixture `17ff80d` whose marks decide what is sent or shown.

use agentkit_core::json;

use super::{Form, shop::Shop, texts};

in_each_form!(
    a_rewound_turn_stays_out_of_the_history,
    a_refusal_keeps_its_explanation_and_is_not_sent,
    learned_limits_shape_the_next_request,
    a_front_ends_prompt_keeps_its_id_and_file_name,
);

async fn a_rewound_turn_stays_out_of_the_history(form: Form) {
    let shop = Shop::open(form).await;
    let session = shop.session("rewound").await;
    let kept = ["Hello.", "re: Hello.", "No typo.", "re: No typo."];
    assert_eq!(texts(&session.history().await.unwrap()), kept);
    let turns = session.turns().await.unwrap();
    let turns: Vec<_> = turns.iter().map(|turn| (turn.turn_id, turn.rewound)).collect();
    assert_eq!(turns, [(1, false), (2, true), (3, false)]);
    assert_eq!(json!(session.metadata().await.unwrap()), json!({"title": "Typos"}));
    let sent = shop.next_request(&session).await;
    assert!(sent.contains("No typo.") && !sent.contains("A typo."), "{sent}");
}

async fn a_refusal_keeps_its_explanation_and_is_not_sent(form: Form) {
    let shop = Shop::open(form).await;
    let session = shop.session("refused").await;
    let history = session.history().await.unwrap();
    let reply = history.last().unwrap();
    assert_eq!(reply.text(), "First,\n\nThat may be a break-in.");
    assert_eq!(reply.content[1].native.as_ref().unwrap().format, "agentkit.explanation");
    let sent = shop.next_request(&session).await;
    assert!(sent.contains("Hello.") && !sent.contains("lock") && !sent.contains("break-in"));
}

async fn learned_limits_shape_the_next_request(form: Form) {
    let shop = Shop::open(form).await;
    // The server had refused each of these once.
    for (id, refused) in [("limits", "rises and falls"), ("attachment", "iVBORw0KGg")] {
        let session = shop.session(id).await;
        assert!(json!(session.history().await.unwrap()).to_string().contains(refused), "{id}");
        assert!(!shop.next_request(&session).await.contains(refused), "{id}");
    }
}

async fn a_front_ends_prompt_keeps_its_id_and_file_name(form: Form) {
    let shop = Shop::open(form).await;
    let session = shop.session("labelled").await;
    let prompt = &agentkit::ui::ai_sdk::messages(&session).await.unwrap()[0];
    assert_eq!(prompt["id"], "client-7");
    assert_eq!(prompt["parts"][0]["filename"], "list.txt");
    let sent = shop.next_request(&session).await;
    assert!(sent.contains("milk") && !sent.contains("client-7"), "{sent}");
}
