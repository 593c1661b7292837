-- The store's calls, as part of schema version 2. The server caches a routine's plans for each of
-- its own connections, so they outlive a transaction even behind a pooler.
--
-- Each procedure commits by itself. Otherwise its locks would last until the client's next message,
-- which a frozen client never sends.

-- Begins every transaction that writes. `attempt` is the token that agentkit_settle takes.
CREATE PROCEDURE agentkit_begin(attempt bigint, lock_wait_ms bigint) LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    -- Where one session fills most of a table, the planner would scan all of it to find another.
    PERFORM set_config('enable_seqscan', 'off', true),
        set_config('jit', 'off', true),
        set_config('plan_cache_mode', 'force_generic_plan', true),
        set_config('lock_timeout', lock_wait_ms::text, true),
        CASE current_setting('synchronous_commit')
            WHEN 'off' THEN set_config('synchronous_commit', 'on', true)
        END,
        pg_advisory_xact_lock(attempt);
    IF EXISTS (SELECT FROM agentkit_fences WHERE token = attempt) THEN
        RAISE 'the write arrived after its client had given it up';
    END IF;
END $$;

-- Waits for the transaction `attempt` if it is running, and refuses it if it is still on its way.
CREATE PROCEDURE agentkit_settle(attempt bigint, lock_wait_ms bigint) LANGUAGE plpgsql AS $$
BEGIN
    CALL agentkit_begin(NULL, lock_wait_ms);
    PERFORM pg_advisory_xact_lock(attempt);
    INSERT INTO agentkit_fences VALUES (attempt, now()) ON CONFLICT DO NOTHING;
    DELETE FROM agentkit_fences WHERE fenced_at < now() - interval '1 day';
    COMMIT;
END $$;

-- An entry's CRC-32 at the position `place`, which its writer may not know, from that at position 0.
-- A CRC is linear, so each bit of the position flips a pattern of its own. `pattern` is that of bit
-- 7, the last one hashed, and one step of the CRC's register gives that of the bit hashed before it.
CREATE FUNCTION agentkit_checksum(checksum bigint, pattern bigint, place bigint) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    FOR step IN 0..63 LOOP
        EXIT WHEN place >> (step / 8 * 8) = 0;
        checksum := checksum # (pattern * ((place >> (step # 7)) & 1));
        pattern := (pattern >> 1) # (3988292384 * (pattern & 1));
    END LOOP;
    RETURN checksum;
END $$;

-- Applies writes to different sessions, in the order of their keys. The arrays of each group of
-- parameters are the columns of a table.
CREATE PROCEDURE agentkit_write(
    attempt bigint, lock_wait_ms bigint, commits boolean,
    -- The writes. One that expects no revision has nulls for it.
    agent_ids bytea[], session_ids bytea[], root_agents bytea[], owners bytea[],
    may_create boolean[], may_update boolean[],
    at_epochs bigint[], at_sequences bigint[], at_log_lens bigint[], new_epochs bigint[],
    changes_log boolean[], clears_log boolean[], added_to_log bigint[],
    clears_journal boolean[], added_to_journal bigint[],
    keeps_due boolean[], due_times timestamptz[],
    -- Their entries, each with its write's number from 1 and its distance from its lane's new end.
    writes integer[], lanes smallint[], distances bigint[], kinds bytea[], versions bigint[],
    are_required boolean[], checksums bigint[], patterns bigint[], contents bytea[],
    -- Each session's row afterwards. The id is null if the write was refused.
    INOUT ids bigint[] DEFAULT '{}', INOUT epochs bigint[] DEFAULT '{}',
    INOUT sequences bigint[] DEFAULT '{}', INOUT log_lens bigint[] DEFAULT '{}',
    INOUT journal_lens bigint[] DEFAULT '{}'
) LANGUAGE plpgsql AS $$
DECLARE
    w record;
    head record;
BEGIN
    CALL agentkit_begin(attempt, lock_wait_ms);
    FOR w IN
        SELECT * FROM unnest(
            agent_ids, session_ids, root_agents, owners, may_create, may_update,
            at_epochs, at_sequences, at_log_lens, new_epochs, changes_log, clears_log, added_to_log,
            clears_journal, added_to_journal, keeps_due, due_times
        ) AS given (
            agent_id, session_id, root_agent, owner, may_create, may_update,
            epoch, sequence, log_len, new_epoch, changes_log, clears_log, added_to_log,
            clears_journal, added_to_journal, keeps_due, due_at
        )
    LOOP
        -- This is `Write::next_revision` and `Due::applied_to`.
        UPDATE agentkit_sessions SET
            epoch = CASE WHEN w.clears_log THEN w.new_epoch ELSE epoch END,
            sequence = CASE WHEN w.clears_log THEN 0 ELSE sequence END + 1,
            log_len = CASE WHEN w.clears_log THEN 0 ELSE log_len END + w.added_to_log,
            journal_len = CASE WHEN w.clears_journal THEN 0 ELSE journal_len END + w.added_to_journal,
            has_journal = w.added_to_journal > 0 OR has_journal AND NOT w.clears_journal,
            updated_at = CASE WHEN w.changes_log THEN clock_timestamp() ELSE updated_at END,
            due_at = least(CASE WHEN w.keeps_due THEN due_at END, w.due_at)
        WHERE agent_id = w.agent_id AND session_id = w.session_id AND w.may_update
            AND (w.epoch IS NULL OR (epoch, sequence, log_len) = (w.epoch, w.sequence, w.log_len))
        RETURNING id, epoch, sequence, log_len, journal_len INTO head;
        IF FOUND THEN
            IF w.clears_log THEN
                DELETE FROM agentkit_entries WHERE session = head.id AND lane = 0;
            END IF;
            IF w.clears_journal THEN
                DELETE FROM agentkit_entries WHERE session = head.id AND lane = 1;
            END IF;
        ELSIF w.may_create THEN
            INSERT INTO agentkit_sessions (
                agent_id, session_id, root_agent, owner, epoch, sequence,
                log_len, journal_len, has_journal, updated_at, due_at
            ) VALUES (
                w.agent_id, w.session_id, w.root_agent, w.owner, w.new_epoch, 1,
                w.added_to_log, w.added_to_journal, w.added_to_journal > 0, clock_timestamp(), w.due_at
            ) ON CONFLICT (agent_id, session_id) DO NOTHING
            RETURNING id, epoch, sequence, log_len, journal_len INTO head;
        END IF;
        IF head.id IS NULL THEN
            SELECT NULL::bigint AS id, epoch, sequence, log_len, journal_len INTO head
            FROM agentkit_sessions WHERE agent_id = w.agent_id AND session_id = w.session_id;
        END IF;
        ids := ids || head.id;
        epochs := epochs || head.epoch;
        sequences := sequences || head.sequence;
        log_lens := log_lens || head.log_len;
        journal_lens := journal_lens || head.journal_len;
    END LOOP;

    INSERT INTO agentkit_entries
    SELECT ids[write], lane, place, kind, version, required,
        agentkit_checksum(checksum, pattern, place), data
    FROM unnest(writes, lanes, distances, kinds, versions, are_required, checksums, patterns, contents)
            AS given (write, lane, distance, kind, version, required, checksum, pattern, data),
        LATERAL (
            SELECT CASE lane WHEN 0 THEN log_lens[write] ELSE journal_lens[write] END - distance
        ) AS placed (place)
    WHERE ids[write] IS NOT NULL;
    IF commits THEN
        COMMIT;
    END IF;
END $$;

-- Reads sessions at one moment, each since a revision. Rows name their read by its number from 1.
CREATE FUNCTION agentkit_read(
    agent_ids bytea[], session_ids bytea[], since_epochs bigint[], since_log_lens bigint[]
) RETURNS TABLE (
    id bigint, epoch bigint, sequence bigint, log_len bigint, journal_len bigint, lane smallint,
    "position" bigint, kind bytea, version bigint, required boolean, checksum bigint, data bytea,
    number bigint
) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
BEGIN
    -- OFFSET keeps the lookup by key from becoming a join. The CASE is `Revision::log_start`. Each
    -- arm of the union is one range of the index, so that a read costs what is new.
    RETURN QUERY
    SELECT s.id, s.epoch, s.sequence, s.log_len, s.journal_len,
        lane, position, kind, version, required, checksum, data, number
    FROM unnest(agent_ids, session_ids, since_epochs, since_log_lens)
        WITH ORDINALITY AS given (agent_id, session_id, epoch, log_len, number)
    CROSS JOIN LATERAL (
        SELECT id, epoch, sequence, log_len, journal_len,
            CASE WHEN epoch = given.epoch AND log_len >= given.log_len THEN given.log_len ELSE 0 END
                AS log_start
        FROM agentkit_sessions WHERE agent_id = given.agent_id AND session_id = given.session_id
        OFFSET 0
    ) s
    LEFT JOIN LATERAL (
        SELECT * FROM agentkit_entries WHERE session = s.id AND lane = 0 AND position >= s.log_start
        UNION ALL
        SELECT * FROM agentkit_entries WHERE session = s.id AND lane = 1
    ) e ON true;
END $$;

CREATE PROCEDURE agentkit_delete(attempt bigint, lock_wait_ms bigint, agent bytea, name bytea)
LANGUAGE plpgsql AS $$
BEGIN
    CALL agentkit_begin(attempt, lock_wait_ms);
    DELETE FROM agentkit_sessions WHERE agent_id = agent AND session_id = name;
    COMMIT;
END $$;

CREATE PROCEDURE agentkit_claim_due(
    lock_wait_ms bigint, agent bytea, due_by timestamptz, held_until timestamptz, most bigint,
    except_owners bytea[], INOUT agent_ids bytea[] DEFAULT '{}', INOUT session_ids bytea[] DEFAULT '{}'
) LANGUAGE plpgsql AS $$
DECLARE
    due record;
BEGIN
    CALL agentkit_begin(NULL, lock_wait_ms);
    -- A plan that sorts would read every due record to take a few.
    PERFORM set_config('enable_sort', 'off', true);
    FOR due IN
        SELECT id, agent_id, session_id FROM agentkit_sessions
        WHERE root_agent = agent AND due_at <= due_by AND owner <> ALL (except_owners)
        ORDER BY due_at LIMIT most FOR UPDATE SKIP LOCKED
    LOOP
        UPDATE agentkit_sessions SET due_at = held_until WHERE id = due.id;
        agent_ids := agent_ids || due.agent_id;
        session_ids := session_ids || due.session_id;
    END LOOP;
    COMMIT;
END $$;
