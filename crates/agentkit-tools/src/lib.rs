//! Coding tools for agentkit: Read, Grep, Glob, Write, Edit and Bash.
