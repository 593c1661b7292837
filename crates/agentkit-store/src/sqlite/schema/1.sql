CREATE TABLE agentkit_sessions (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    agent_id    BLOB NOT NULL,
    session_id  BLOB NOT NULL,
    epoch       INTEGER NOT NULL,
    sequence    INTEGER NOT NULL,
    log_len     INTEGER NOT NULL,
    journal_len INTEGER NOT NULL,
    updated_at  INTEGER NOT NULL, -- microseconds since 1970
    UNIQUE (agent_id, session_id)
) STRICT;

CREATE INDEX agentkit_sessions_by_time ON agentkit_sessions (agent_id, updated_at, session_id);

CREATE TABLE agentkit_entries (
    session  INTEGER NOT NULL,
    lane     INTEGER NOT NULL, -- 0 is the log, 1 the journal
    position INTEGER NOT NULL,
    kind     BLOB NOT NULL,
    version  INTEGER NOT NULL,
    required INTEGER NOT NULL,
    checksum INTEGER NOT NULL,
    data     BLOB NOT NULL,
    PRIMARY KEY (session, lane, position)
) STRICT;

-- Unlike a foreign key, a trigger also works in programs that leave foreign keys off.
CREATE TRIGGER agentkit_delete_entries AFTER DELETE ON agentkit_sessions BEGIN
    DELETE FROM agentkit_entries WHERE session = old.id;
END;
