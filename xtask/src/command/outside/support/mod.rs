//! Checks the support backend on two replicas, which are killed and deployed throughout.

mod site;

use std::collections::BTreeSet;
use std::time::{Duration, Instant, UNIX_EPOCH};

use agentkit_mock::{End, Reply, Usage};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use self::site::{ACME, ANN, BOB, CALL_COST, GLOBEX, GLOBEX_ANN, Site};
use super::program::eventually;
use super::project::Project;
use super::{require_contains, require_valid};

/// Who asks for the refund of each order, from 0 on, in the chat `refund-ORDER`.
const BUYERS: [&str; 6] = [ANN, BOB, GLOBEX_ANN, GLOBEX_ANN, BOB, ANN];
/// The orders before this one are approved. It is denied, and the next is left open.
const DENIED: usize = 4;
const THREE_DAYS: u64 = 3 * 24 * 3600;

pub(super) fn check(project: &Project, database_url: &str) -> Result<()> {
    let mut site = Site::start(project, database_url)?;
    let approvals = ask_for_refunds(&mut site).context("asking for refunds")?;
    check_who_may_decide(&site, &approvals[0]).context("who may decide")?;
    let reminder_due = deliver_webhooks(&site).context("the webhooks")?;
    decide_refunds(&mut site, &approvals).context("deciding on refunds")?;
    check_reminder(&site, reminder_due).context("the reminder")?;
    check_message_during_answer(&site).context("a message during an answer")?;
    check_invoices(&site).context("the invoices")?;
    check_owners_are_apart(&site).context("keeping owners apart")?;
    check_stop(&site).context("stopping an answer")?;
    erase_customer(&site).context("erasing a customer")?;
    check_expiry(&mut site).context("an approval's expiry")?;
    check_cap(&mut site).context("the cap")?;
    erase_shop(&site).context("erasing a shop")?;
    require_paid_once(&site)?;
    require_valid(&site.services.model)
}

/// Both replicas go away during the model's calls. Returns the approvals, by order.
fn ask_for_refunds(site: &mut Site) -> Result<Vec<Value>> {
    let ask = |site: &Site, replica, order: usize| {
        let (chat, text) = (format!("refund-{order}"), format!("Refund order {order}"));
        site.say(replica, BUYERS[order], &chat, &text)
    };
    site.services.model_gate.close();
    let asked = (0..BUYERS.len()).map(|order| ask(site, order % 2, order));
    let pages = asked.collect::<Result<Vec<_>>>()?;
    site.services.model_gate.wait_for(BUYERS.len())?;
    site.crash(0)?;
    site.deploy(1)?;
    drop(pages);

    let mut approvals = eventually("every approval", || {
        let approvals = [site.approvals(ACME)?, site.approvals(GLOBEX)?].concat();
        Ok((approvals.len() >= BUYERS.len()).then_some(approvals))
    })?;
    approvals.sort_by_key(|open| open["chat"].to_string());
    ensure!(approvals.len() == BUYERS.len() && site.approvals(GLOBEX)?.len() == 2);
    // A page that has lost its answer sends its message again.
    for order in 0..BUYERS.len() {
        require_contains(&ask(site, 0, order)?.finish()?.body, "\"waiting\"")?;
    }
    let calls = site.services.model.requests().len();
    ensure!(calls == 6 + 3, "{calls} calls, but only the crash's three were to be repeated");
    Ok(approvals)
}

fn decision_route(open: &Value) -> String {
    let path = [&open["customer"], &open["chat"], &open["approval"]["id"]];
    format!("POST /shop/customers/{}", path.map(|part| part.as_str().unwrap_or_default()).join("/"))
}

fn check_who_may_decide(site: &Site, open: &Value) -> Result<()> {
    let (replica, approval) = (&site.replicas[0], &open["approval"]);
    replica.send(ANN, &decision_route(open), "\"allow\"")?.require(401)?;
    replica.send(GLOBEX, &decision_route(open), "\"allow\"")?.require(404)?;
    let part = json!({
        "type": "tool-refund", "toolCallId": approval["tool_use"]["id"],
        "state": "approval-responded", "approval": {"id": approval["id"], "approved": true},
    });
    let answer = json!({"id": "turn-1", "role": "assistant", "parts": [part]});
    let body = json!({"id": open["chat"], "messages": [answer]});
    replica.send(ANN, "POST /api/chat", &body.to_string())?.require(409)?;
    ensure!(site.services.posted("/refunds").is_empty(), "a refund was paid with no approval");
    Ok(())
}

/// Tells both replicas at once that Bob's order came this many seconds ago.
fn deliver(site: &Site, order: u32, age: u64) -> Result<()> {
    let time = UNIX_EPOCH.elapsed()?.as_secs() - age;
    let event = json!({"customer": "bob", "order": order, "unix_time": time}).to_string();
    let posts = site.replicas.each_ref().map(|to| to.open(ACME, "POST /shop/deliveries", &event));
    posts.into_iter().try_for_each(|post| post?.finish()?.require(200).map(drop))
}

/// Returns a time before which the reminder of order 20 is not due.
fn deliver_webhooks(site: &Site) -> Result<Instant> {
    // The event's time is in whole seconds.
    let due = Instant::now() + Duration::from_secs(7);
    deliver(site, 20, THREE_DAYS - 8)?;
    deliver(site, 21, THREE_DAYS - 3600)?;
    site.wait_for(BOB, "order-20", "Re: Order 20")?;
    site.wait_for(BOB, "order-21", "Re: Order 21")?;
    Ok(due)
}

/// Both replicas go away after the payment service has paid, and before it has answered.
fn decide_refunds(site: &mut Site, approvals: &[Value]) -> Result<()> {
    let decide = |site: &Site, order: usize, decision: Value| {
        let staff = if BUYERS[order] == GLOBEX_ANN { GLOBEX } else { ACME };
        let route = decision_route(&approvals[order]);
        site.replicas[order % 2].send(staff, &route, &decision.to_string())
    };
    decide(site, DENIED, json!({"deny": "It was worn."}))?.require(200)?;
    site.wait_for(BUYERS[DENIED], &format!("refund-{DENIED}"), "It was worn.")?;
    site.services.refund_gate.close();
    for order in 0..DENIED {
        decide(site, order, json!("allow"))?.require(200)?;
    }
    site.services.refund_gate.wait_for(DENIED)?;
    site.crash(1)?;
    site.deploy(0)?;

    for (order, buyer) in BUYERS.iter().enumerate().take(DENIED) {
        let texts = site.wait_for(buyer, &format!("refund-{order}"), "Outcome")?;
        ensure!(texts[1..] == ["Outcome: Refunded."], "order {order} has {texts:?}");
        decide(site, order, json!("allow"))?.require(400)?;
    }
    require_paid_once(site)
}

fn require_paid_once(site: &Site) -> Result<()> {
    let paid = site.services.booked("/refunds").into_iter();
    let mut paid: Vec<_> = paid.map(|it| json!([it["refund"]["order"], it["to"]])).collect();
    paid.sort_by_key(Value::to_string);
    let (ann, bob, other) = (["acme", "ann"], ["acme", "bob"], ["globex", "ann"]);
    let paid = Value::from(paid);
    ensure!(paid == json!([[0, ann], [1, bob], [2, other], [3, other]]), "paid {paid}");
    let posts = site.services.posted("/refunds").len();
    ensure!(posts == 4 + 2, "{posts} posts, but only the crash's two were to be repeated");
    Ok(())
}

/// No replica that took the webhooks is left.
fn check_reminder(site: &Site, due: Instant) -> Result<()> {
    deliver(site, 21, THREE_DAYS - 3600)?;
    let reminder = "Order 20 came three days ago.";
    let texts = site.wait_for(BOB, "order-20", &format!("Re: {reminder}"))?;
    ensure!(texts.iter().filter(|text| text.contains(reminder)).count() == 2, "got {texts:?}");
    let requests = site.services.model.requests();
    let is_early = requests.iter().any(|call| call.body.contains(reminder) && call.time < due);
    ensure!(!is_early, "the reminder came early");
    let texts = site.wait_for(BOB, "order-21", "Re: ")?;
    ensure!(texts == ["Order 21 was delivered.", "Re: Order 21 was delivered."], "got {texts:?}");
    Ok(())
}

fn check_message_during_answer(site: &Site) -> Result<()> {
    site.services.model_gate.close();
    let first = site.say(0, ANN, "hasty", "Our code is 4711.")?;
    site.services.model_gate.wait_for(1)?;
    let mut second = site.say(1, ANN, "hasty", "No, 4712.")?;
    second.read_until("200 OK")?;
    site.services.model_gate.open();
    require_contains(&first.finish()?.answer(), "Re: Our code is 4711.")?;
    require_contains(&second.finish()?.answer(), "Re: No, 4712.")?;
    let texts = site.wait_for(ANN, "hasty", "Re: No")?;
    ensure!(texts.len() == 4, "got {texts:?}");
    Ok(())
}

/// Each model call is billed once to its shop. One that a crash made the backend repeat is one call.
fn check_invoices(site: &Site) -> Result<()> {
    let requests = site.services.model.requests();
    let calls: BTreeSet<_> = requests.iter().map(|call| format!("{:?}", call.items())).collect();
    let lines = eventually("a line for each call", || {
        let lines = site.services.booked("/invoice-lines");
        Ok((lines.len() >= calls.len()).then_some(lines))
    })?;
    // Globex had two refunds, of two calls each.
    for (shop, calls) in [("acme", calls.len() - 4), ("globex", 4)] {
        let own = lines.iter().filter(|line| line["shop"] == shop);
        let total: f64 = own.filter_map(|line| line["amount"].as_f64()).sum();
        let expected = CALL_COST * calls as f64;
        ensure!((total - expected).abs() < 1e-9, "{shop} owes {expected}, and is billed {total}");
    }
    Ok(())
}

fn check_owners_are_apart(site: &Site) -> Result<()> {
    site.replicas[0].send("no-such-token", "GET /api/chat/hasty", "")?.require(401)?;
    for other in [BOB, GLOBEX_ANN] {
        ensure!(site.history(other, "hasty")?.0.is_empty(), "another's chat can be read");
        require_contains(&site.say(0, other, "hasty", "Hi.")?.finish()?.answer(), "Re: Hi.")?;
        ensure!(!site.services.model.last().body.contains("Our code"), "another's chat was sent");
    }
    Ok(())
}

/// A page that is loaded from the other replica during an answer follows it, and stops it.
fn check_stop(site: &Site) -> Result<()> {
    site.services.model.push([Reply::new().text("Thinking aloud").until("aloud").end(End::Stall)]);
    site.say(0, BOB, "slow", "Go on.")?.read_until("aloud")?;
    let other = &site.replicas[1];
    let mut follower = other.open(BOB, "GET /api/chat/slow/stream", "")?;
    follower.read_until("aloud")?;
    other.send(ANN, "POST /api/chat/slow/stop", "")?.require(404)?;
    other.send(BOB, "POST /api/chat/slow/stop", "")?.require(204)?;
    follower.read_until("[DONE]")
}

/// Ann's open approval goes with her chats.
fn erase_customer(site: &Site) -> Result<()> {
    ensure!(site.approvals(ACME)?.len() == 1);
    site.replicas[0].send(ACME, "DELETE /shop/customers/ann", "")?.require(200)?;
    for chat in ["refund-0", "refund-5", "hasty"] {
        ensure!(site.history(ANN, chat)?.0.is_empty(), "the chat {chat} is still there");
    }
    ensure!(site.approvals(ACME)?.is_empty(), "her approval is still open");
    for other in [BOB, GLOBEX_ANN] {
        site.wait_for(other, "hasty", "Re: Hi.")?;
    }
    Ok(())
}

fn check_expiry(site: &mut Site) -> Result<()> {
    site.services.approval_seconds = 2;
    (0..2).try_for_each(|replica| site.deploy(replica))?;
    let asked = site.say(0, BOB, "late", "Refund order 30")?.finish()?;
    require_contains(&asked.body, "\"waiting\"")?;
    site.deploy(0)?;
    site.wait_for(BOB, "late", "no one decided")?;
    ensure!(site.approvals(ACME)?.is_empty(), "the approval is still open");
    Ok(())
}

fn check_cap(site: &mut Site) -> Result<()> {
    // At 3 for a million tokens, this reply uses up the cap of 100.
    let usage = Usage { input: 34_000_000, output: 10, ..Usage::default() };
    site.services.model.push([Reply::new().text("That was long.").usage(usage)]);
    require_contains(&site.say(0, BOB, "long", "Read it all.")?.finish()?.answer(), "was long")?;
    site.crash(0)?;
    for replica in 0..2 {
        let (chat, calls) = (format!("more-{replica}"), site.services.model.requests().len());
        require_contains(
            &site.say(replica, ANN, &chat, "More.")?.finish()?.body,
            "spending limit",
        )?;
        site.replicas[replica].program.expect("BudgetExceeded")?;
        ensure!(site.services.model.requests().len() == calls, "a call went out beyond the cap");
        let other = site.say(replica, GLOBEX_ANN, &chat, "More.")?.finish()?;
        require_contains(&other.answer(), "Re: More.")?;
    }
    Ok(())
}

fn erase_shop(site: &Site) -> Result<()> {
    site.replicas[0].send(ACME, "DELETE /shop", "")?.require(200)?;
    for (customer, chat) in [(ANN, "more-0"), (BOB, "refund-1"), (BOB, "order-21")] {
        ensure!(site.history(customer, chat)?.0.is_empty(), "the chat {chat} is still there");
    }
    site.wait_for(GLOBEX_ANN, "refund-2", "Refunded.").map(drop)
}
