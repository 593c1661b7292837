//! One turn that uses hooks, waiting calls, steering and a sub-agent, and what kills do to it.

mod crash;
mod evidence;
mod scene;
mod witness;
