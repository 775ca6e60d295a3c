-- Locking a queue, and saving it. Whoever changes a job's state holds this lock.

-- Locks the queue and admits its inbox. If the queue is unknown and `creates` is false, it stays
-- unknown, and the answer has no `queue_key`.
CREATE FUNCTION @lock_queue(in_key int8, in_name text, in_floor int8, creates bool)
RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    q @queue;
    seen record;
BEGIN
    -- Each commit wakes every session that waits for the row. An advisory lock wakes only one.
    PERFORM pg_advisory_xact_lock({QUEUE_LOCK}, (in_key >> 32)::int4);
    LOOP
        SELECT {QUEUE_COLUMNS}, {now}, in_floor, false, false, false, false INTO q
        FROM {queuestate} WHERE queue_key = in_key FOR UPDATE;
        EXIT WHEN FOUND;
        IF NOT creates
            AND NOT EXISTS (SELECT FROM {jobs} WHERE state = 'new' AND queue_key = in_key)
            AND NOT EXISTS (SELECT FROM {queuestate} WHERE queue_key = in_key)
        THEN
            RETURN q;
        END IF;
        INSERT INTO {queuestate} ({QUEUE_COLUMNS}) VALUES (in_key, in_name, {QUEUE_DEFAULTS})
        ON CONFLICT DO NOTHING;
    END LOOP;
    q.now := {now};
    IF COALESCE(q.override_limits, q.declared_limits) IS NOT NULL THEN
        q := @read_limits(q);
    END IF;

    SELECT (SELECT MAX(version) FROM {format}) AS version,
        (SELECT true FROM {jobs} WHERE state = 'new' AND queue_key = in_key
            AND {INBOX_KEY} >= in_floor ORDER BY {INBOX_KEY} LIMIT 1) AS has_inbox,
        (SELECT true FROM {staged} WHERE queue_key = in_key ORDER BY seq LIMIT 1) AS has_staged
    INTO seen;
    IF seen.version > {FORMAT} THEN
        PERFORM @check_format(seen.version);
    END IF;
    IF seen.has_inbox THEN
        q := @admit_batch(q);
    END IF;
    IF seen.has_staged THEN
        q := @apply_staged(q, false);
    END IF;
    RETURN q;
END $$;

-- Lets go the jobs that waited for others, and hands on the slots that were freed.
CREATE FUNCTION @follow_through(q @queue) RETURNS @queue LANGUAGE plpgsql AS $$
BEGIN
    IF q.released_ids IS NOT NULL THEN
        q := @let_go(q);
    END IF;
    IF q.freed_groups IS NOT NULL AND q.waiting > 0 THEN
        IF q.group_max_active IS NOT NULL THEN
            -- COALESCE keeps the planner off the index of all blocked lanes.
            UPDATE {lanes} SET blocked_until = NULL
            WHERE grp = ANY(q.freed_groups) AND queue_key = q.queue_key
                AND COALESCE(blocked_until, 0) = {NEVER};
            q.offered := q.offered OR FOUND;
        END IF;
        q.offered := q.offered OR q.max_active IS NOT NULL;
    END IF;
    q.freed_groups := NULL;
    RETURN q;
END $$;

CREATE FUNCTION @save_queue(q @queue) RETURNS @queue LANGUAGE plpgsql AS $$
BEGIN
    IF q.released_ids IS NOT NULL OR q.freed_groups IS NOT NULL THEN
        q := @follow_through(q);
    END IF;
    -- A worker learns of endings from the answer to its own exchange.
    q.wake := q.wake OR q.inbox_pending OR (q.posted AND q.worker IS NULL);
    q.added := q.added + (q.wake OR q.offered)::int;
    IF q.losing_workers IS NOT NULL THEN
        q.revoked := q.revoked + 1;
        q.losing_workers := @without_repeats(q.losing_workers);
    END IF;
    IF q.changed_ids IS NOT NULL THEN
        q.changed_ids := @without_repeats(q.changed_ids);
        PERFORM @log_change(q.queue_key, q.changed_ids);
    END IF;
    UPDATE {queuestate} SET ({QUEUE_STATE}) = ({QUEUE_STATE_OF_Q}) WHERE queue_key = q.queue_key;
    RETURN q;
END $$;

CREATE FUNCTION @without_repeats(names text[]) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT name FROM unnest(names) WITH ORDINALITY AS given (name, place)
        GROUP BY name ORDER BY MIN(place)
    );
END $$;

CREATE FUNCTION @texts_in(items jsonb) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT jsonb_array_elements_text(items));
END $$;
