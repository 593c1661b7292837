-- From version 1 to 2. The store has filled agentkit_lineage with a row for each agent_id.

ALTER TABLE agentkit_sessions ADD COLUMN root_agent BLOB;
ALTER TABLE agentkit_sessions ADD COLUMN owner BLOB;
ALTER TABLE agentkit_sessions ADD COLUMN due_at INTEGER; -- microseconds since 1970

UPDATE agentkit_sessions AS s
SET (root_agent, owner) =
        (SELECT root_agent, owner FROM agentkit_lineage WHERE agent_id = s.agent_id),
    due_at = CASE WHEN journal_len > 0 THEN 0 END;

DROP TABLE agentkit_lineage;

CREATE INDEX agentkit_sessions_by_owner
    ON agentkit_sessions (root_agent, owner, agent_id, session_id);
CREATE INDEX agentkit_sessions_with_journal
    ON agentkit_sessions (root_agent, agent_id, session_id) WHERE journal_len > 0;
CREATE INDEX agentkit_sessions_due
    ON agentkit_sessions (root_agent, due_at) WHERE due_at IS NOT NULL;

-- An earlier release that still has the file open would add sessions that no search finds.
CREATE TRIGGER agentkit_require_lineage BEFORE INSERT ON agentkit_sessions
WHEN new.root_agent IS NULL OR new.owner IS NULL BEGIN
    SELECT RAISE(ABORT, 'the schema has version 2; upgrade agentkit');
END;
