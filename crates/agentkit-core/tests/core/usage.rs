use crate::support::*;

fn usage(json: Value) -> Usage {
    serde_json::from_value(json).unwrap()
}

#[test]
fn merge_takes_the_later_count_and_accumulate_adds() {
    let first =
        usage(json!({"input_tokens": 10, "output_tokens": 1, "reasoning_tokens": u64::MAX}));
    let second =
        usage(json!({"output_tokens": 40, "cache_read_input_tokens": 0, "reasoning_tokens": 5}));
    let (mut merged, mut summed) = (first, first);
    merged.merge(second);
    summed.accumulate(second);
    let expected = |output: u64, reasoning: u64| json!({"input_tokens": 10, "output_tokens": output, "cache_read_input_tokens": 0, "reasoning_tokens": reasoning});
    assert_eq!((json!(merged), json!(summed)), (expected(40, 5), expected(41, u64::MAX)));
}

#[test]
fn normalize_fills_only_a_total_that_follows_from_reported_counts() {
    for (reported, total) in [
        (json!({"input_tokens": 3, "output_tokens": 4}), Some(7)),
        (json!({"input_tokens": 3, "output_tokens": 4, "total_tokens": 9}), Some(9)),
        (json!({"input_tokens": 3}), None),
    ] {
        let mut usage = usage(reported);
        for _ in 0..2 {
            usage.normalize();
            assert_eq!(usage.total_tokens, total);
        }
    }
}

#[test]
fn a_reported_zero_is_no_cache_use() {
    let zeros = usage(json!({"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}));
    assert!(zeros.is_zero() && !zeros.has_cache_read() && !zeros.has_cache_creation());
    let written = usage(json!({"cache_creation_input_tokens": 1}));
    assert!(!written.is_zero() && !written.has_cache_read() && written.has_cache_creation());
}

#[tokio::test]
async fn what_a_provider_does_not_report_stays_unknown() {
    let session = builder(&script([Say::text("hi")])).build().unwrap().default_session();
    assert_eq!(session.stream("go").finish().await.unwrap().usage, Usage::default());
    assert_eq!(session.info().await.unwrap().total_usage.usage, Usage::default());
}
