CREATE TABLE agentkit_schema (
    version integer PRIMARY KEY
);

-- Ids and data are bytea, because text and jsonb cannot hold U+0000.
CREATE TABLE agentkit_sessions (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    agent_id    bytea NOT NULL,
    session_id  bytea NOT NULL,
    epoch       bigint NOT NULL,
    sequence    bigint NOT NULL,
    log_len     bigint NOT NULL,
    journal_len bigint NOT NULL,
    updated_at  timestamptz NOT NULL,
    UNIQUE (agent_id, session_id)
);

CREATE INDEX agentkit_sessions_by_time ON agentkit_sessions (agent_id, updated_at, session_id);

CREATE TABLE agentkit_entries (
    session  bigint NOT NULL REFERENCES agentkit_sessions ON DELETE CASCADE,
    lane     smallint NOT NULL, -- 0 is the log, 1 the journal
    position bigint NOT NULL,
    kind     bytea NOT NULL,
    version  bigint NOT NULL,
    required boolean NOT NULL,
    checksum bigint NOT NULL,
    data     bytea NOT NULL,
    PRIMARY KEY (session, lane, position)
);
