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
        -- A bitmap scan would lock rows in no fixed order.
        set_config('enable_bitmapscan', 'off', true),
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

-- Applies writes to different sessions, which come in the order of their keys. The arrays of each
-- group of parameters are the columns of a table.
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
    found_ids bigint[];
    head record;
    w integer;
BEGIN
    CALL agentkit_begin(attempt, lock_wait_ms);
    -- No statement here is a join, whose cached plan could walk the whole table.
    found_ids := ARRAY(
        SELECT (
            SELECT id FROM agentkit_sessions
            WHERE agent_id = given.agent_id AND session_id = given.session_id
        ) FROM unnest(agent_ids, session_ids) AS given (agent_id, session_id)
    );
    ids := array_fill(NULL::bigint, ARRAY[cardinality(agent_ids)]);
    epochs := ids;
    sequences := ids;
    log_lens := ids;
    journal_lens := ids;
    FOR head IN
        -- This is `Write::next_revision` and `Due::applied_to`.
        UPDATE agentkit_sessions
        SET (epoch, sequence, log_len, journal_len, has_journal, updated_at, due_at) = (
            SELECT CASE WHEN clears_log[n] THEN new_epochs[n] ELSE epoch END,
                CASE WHEN clears_log[n] THEN 0 ELSE sequence END + 1,
                CASE WHEN clears_log[n] THEN 0 ELSE log_len END + added_to_log[n],
                CASE WHEN clears_journal[n] THEN 0 ELSE journal_len END + added_to_journal[n],
                added_to_journal[n] > 0 OR has_journal AND NOT clears_journal[n],
                CASE WHEN changes_log[n] THEN clock_timestamp() ELSE updated_at END,
                least(CASE WHEN keeps_due[n] THEN due_at END, due_times[n])
            FROM array_position(found_ids, id) n
        )
        WHERE id = ANY (found_ids) AND (
            SELECT may_update[n] AND (at_epochs[n] IS NULL
                OR (epoch, sequence, log_len) = (at_epochs[n], at_sequences[n], at_log_lens[n]))
            FROM array_position(found_ids, id) n
        )
        RETURNING array_position(found_ids, id) AS n, id, epoch, sequence, log_len, journal_len
    LOOP
        ids[head.n] := head.id;
        epochs[head.n] := head.epoch;
        sequences[head.n] := head.sequence;
        log_lens[head.n] := head.log_len;
        journal_lens[head.n] := head.journal_len;
    END LOOP;
    IF true = ANY (clears_log) THEN
        DELETE FROM agentkit_entries WHERE lane = 0 AND session = ANY (ARRAY(
            SELECT id FROM unnest(ids, clears_log) AS given (id, clears) WHERE clears
        ));
    END IF;
    IF true = ANY (clears_journal) THEN
        DELETE FROM agentkit_entries WHERE lane = 1 AND session = ANY (ARRAY(
            SELECT id FROM unnest(ids, clears_journal) AS given (id, clears) WHERE clears
        ));
    END IF;

    -- Each other write creates its session, or is refused.
    FOREACH w IN ARRAY array_positions(ids, NULL) LOOP
        INSERT INTO agentkit_sessions (
            agent_id, session_id, root_agent, owner, epoch, sequence,
            log_len, journal_len, has_journal, updated_at, due_at
        )
        SELECT agent_ids[w], session_ids[w], root_agents[w], owners[w], new_epochs[w], 1,
            added_to_log[w], added_to_journal[w], added_to_journal[w] > 0, clock_timestamp(), due_times[w]
        WHERE may_create[w] AND found_ids[w] IS NULL
        ON CONFLICT (agent_id, session_id) DO NOTHING
        RETURNING id, epoch, sequence, log_len, journal_len INTO head;
        IF NOT FOUND THEN
            SELECT NULL::bigint AS id, epoch, sequence, log_len, journal_len INTO head
            FROM agentkit_sessions WHERE agent_id = agent_ids[w] AND session_id = session_ids[w];
        END IF;
        ids[w] := head.id;
        epochs[w] := head.epoch;
        sequences[w] := head.sequence;
        log_lens[w] := head.log_len;
        journal_lens[w] := head.journal_len;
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
    agent_ids bytea[], session_ids bytea[], since_epochs bigint[], since_log_lens bigint[],
    journal_starts bigint[]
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
    FROM unnest(agent_ids, session_ids, since_epochs, since_log_lens, journal_starts)
        WITH ORDINALITY AS given (agent_id, session_id, epoch, log_len, journal_start, number)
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
        SELECT * FROM agentkit_entries WHERE session = s.id AND lane = 1 AND position >= journal_start
    ) e ON true;
END $$;

-- With a `revision`, it deletes the session only if that is its own.
CREATE PROCEDURE agentkit_delete(
    attempt bigint, lock_wait_ms bigint, agent bytea, name bytea, revision bigint[],
    INOUT deleted boolean DEFAULT false
) LANGUAGE plpgsql AS $$
BEGIN
    CALL agentkit_begin(attempt, lock_wait_ms);
    DELETE FROM agentkit_sessions WHERE agent_id = agent AND session_id = name
        AND (revision IS NULL OR revision = ARRAY[epoch, sequence, log_len]);
    deleted := FOUND;
    COMMIT;
END $$;

-- This stands in for a foreign key, which would look up and lock the session again for each new entry.
CREATE FUNCTION agentkit_delete_entries() RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    EXECUTE format('DELETE FROM %I.agentkit_entries WHERE $1 OR session = $2', TG_TABLE_SCHEMA)
        USING TG_OP = 'TRUNCATE', OLD.id;
    RETURN NULL;
END $$;

CREATE TRIGGER agentkit_delete_entries AFTER DELETE ON agentkit_sessions
    FOR EACH ROW EXECUTE FUNCTION agentkit_delete_entries();
CREATE TRIGGER agentkit_delete_all_entries AFTER TRUNCATE ON agentkit_sessions
    EXECUTE FUNCTION agentkit_delete_entries();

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
