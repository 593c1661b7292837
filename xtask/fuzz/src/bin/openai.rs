#![no_main]

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    agentkit_fuzz::check(agentkit_openai::decoder(), stream);
});

libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], size: usize, limit: usize, seed: u32| {
    agentkit_fuzz::mutate(buffer, size, limit, seed)
});
