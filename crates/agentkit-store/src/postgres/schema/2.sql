-- From version 1 to 2. The store has filled agentkit_lineage with a row for each agent_id.

ALTER TABLE agentkit_sessions
    ADD COLUMN root_agent  bytea,
    ADD COLUMN owner       bytea,
    -- An index that named journal_len would make each append to a journal update every index.
    ADD COLUMN has_journal boolean,
    ADD COLUMN due_at      timestamptz;

DROP INDEX agentkit_sessions_by_time;

-- The trigger agentkit_delete_entries takes its place.
ALTER TABLE agentkit_entries DROP CONSTRAINT agentkit_entries_session_fkey;

UPDATE agentkit_sessions s
SET root_agent = l.root_agent, owner = l.owner, has_journal = journal_len > 0,
    due_at = CASE WHEN journal_len > 0 THEN timestamptz 'epoch' END
FROM agentkit_lineage l WHERE l.agent_id = s.agent_id;

DROP TABLE agentkit_lineage;

-- This also refuses the writes of an earlier release, which does not lock what this one locks.
ALTER TABLE agentkit_sessions
    ALTER root_agent SET NOT NULL, ALTER owner SET NOT NULL, ALTER has_journal SET NOT NULL;

-- The first two conditions hold for every row. They hide their indexes from a lookup by key, whose
-- plan may be cached while the table is empty and every index looks as good as the right one.
CREATE INDEX agentkit_sessions_by_time
    ON agentkit_sessions (agent_id, updated_at, session_id) WHERE updated_at > '-infinity';
CREATE INDEX agentkit_sessions_by_owner
    ON agentkit_sessions (root_agent, owner, agent_id, session_id) WHERE owner >= '';
CREATE INDEX agentkit_sessions_with_journal
    ON agentkit_sessions (root_agent, agent_id, session_id) WHERE has_journal;
CREATE INDEX agentkit_sessions_due
    ON agentkit_sessions (root_agent, due_at) WHERE due_at IS NOT NULL;

-- Transactions whose client got no answer, and which must not begin any more.
CREATE TABLE agentkit_fences (
    token     bigint PRIMARY KEY,
    fenced_at timestamptz NOT NULL
);
