//! Protocols for chat front ends.
