//! Mutations that keep each event valid JSON. libFuzzer's own mostly end at the first syntax error.

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;
use serde_json::{Value, json};

/// Changes the input in `buffer[..size]`, and returns its new size, which is at most `limit`.
pub fn mutate(buffer: &mut [u8], size: usize, limit: usize, seed: u32) -> usize {
    let mut random = Rng::with_seed(seed.into());
    let stream = std::str::from_utf8(&buffer[..size]).ok().filter(|_| random.u8(..4) > 0);
    match stream.and_then(|stream| mutate_events(stream, &mut random)) {
        Some(stream) if stream.len() <= limit => {
            buffer[..stream.len()].copy_from_slice(stream.as_bytes());
            stream.len()
        }
        _ => fuzzer_mutate(buffer, size, limit),
    }
}

fn mutate_events(stream: &str, random: &mut Rng) -> Option<String> {
    let mut events: Vec<String> = stream.split_inclusive("\n\n").map(str::to_owned).collect();
    let (here, there) = (random.choice(0..events.len())?, random.choice(0..events.len())?);
    match random.u8(..8) {
        0 => drop(events.remove(here)),
        1 => events.swap(here, there),
        2 => events.insert(there, events[here].clone()),
        _ => {
            let (head, mut data) = parse(&events[here])?;
            let (_, mut donor) = parse(&events[there])?;
            let gift = pick(&mut donor, random).take();
            change(pick(&mut data, random), gift, random);
            events[here] = format!("{head}data: {data}\n\n");
        }
    }
    Some(events.concat())
}

fn parse(event: &str) -> Option<(&str, Value)> {
    let (head, data) = event.split_once("data: ")?;
    Some((head, serde_json::from_str(data).ok()?))
}

/// A value at any depth.
fn pick<'a>(value: &'a mut Value, random: &mut Rng) -> &'a mut Value {
    let children = value.as_object().map(|fields| fields.len()).or(value.as_array().map(Vec::len));
    let Some(index) = random.choice(0..children.unwrap_or(0)).filter(|_| random.u8(..6) > 0) else {
        return value;
    };
    let key = value.as_object().and_then(|fields| fields.keys().nth(index).cloned());
    match key {
        Some(key) => pick(&mut value[key], random),
        None => pick(&mut value[index], random),
    }
}

fn change(value: &mut Value, gift: Value, random: &mut Rng) {
    match (random.u8(..4), &mut *value, gift) {
        (0, Value::Object(fields), Value::Object(more)) => fields.extend(more),
        (1, Value::Object(fields), _) => fields.retain(|_, _| random.u8(..4) > 0),
        (0 | 1, Value::Array(items), gift) => items.push(items.first().cloned().unwrap_or(gift)),
        (0 | 1, Value::String(text), _) => {
            let (mut bytes, size) = (text.as_bytes().to_vec(), text.len());
            bytes.resize(size + 32, 0);
            let size = fuzzer_mutate(&mut bytes, size, size + 32);
            *text = String::from_utf8_lossy(&bytes[..size]).into_owned();
        }
        (2, _, gift) => *value = gift,
        _ => {
            let odd = json!([null, "", 0, 1, 2, -1, 0.5, u32::MAX, u64::MAX, [], {}, true]);
            *value = odd[random.usize(..12)].clone();
        }
    }
}
