//! The facade and all three providers, over real HTTP, against the strict server.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, unreachable_pub)]

/// Makes three tests, one for each protocol, of each `async fn(Protocol)`.
macro_rules! on_each_protocol {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use agentkit_mock::Protocol;

            #[tokio::test]
            async fn claude() {
                super::$test(Protocol::Claude).await;
            }

            #[tokio::test]
            async fn responses() {
                super::$test(Protocol::Responses).await;
            }

            #[tokio::test]
            async fn chat() {
                super::$test(Protocol::Chat).await;
            }
        }
    )+};
}

mod attachments;
#[cfg(feature = "batch")]
mod batch;
mod caching;
mod commit;
mod connection;
mod dialects;
mod faults;
#[path = "../../../agentkit-core/tests/support/faulty_store.rs"]
mod faulty_store;
mod framing;
mod histories;
mod hooked_requests;
mod hosted;
mod limits;
mod long_runs;
mod mutations;
mod network;
mod never_stuck;
mod options;
mod reasoning;
mod recovery;
mod replicas;
mod retries;
mod rig;
mod secrets;
mod tool_loop;
mod typed;
