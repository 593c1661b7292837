//! SQLite and PostgreSQL session stores for agentkit.
