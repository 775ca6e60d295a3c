-- How a routine's transaction begins and ends.
--
-- The work commits without waiting for the disk, so the queue is free for the next worker at once.
-- A second transaction, which locks nothing that others need, then waits until the log is durable.

-- A session of the store's own has these settings already. One behind a pooler doesn't.
CREATE PROCEDURE @begin() LANGUAGE plpgsql AS $$
DECLARE
    ignored text;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    ignored := set_config('synchronous_commit', 'off', true);
    IF current_setting('enable_sort') = 'on' THEN
        PERFORM {SETTINGS};
    END IF;
END $$;

-- Sets whether a locked row is an error at once. The client waits for such a row between tries.
CREATE FUNCTION @set_nowait(nowait bool) RETURNS text LANGUAGE sql AS $$
    SELECT set_config(
        'lock_timeout', CASE WHEN nowait THEN '{NOWAIT_MS}' ELSE '{WAIT_MS}' END, true
    )
$$;

CREATE FUNCTION @check_format(stored int8) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF stored > {FORMAT} THEN
        RAISE '%', stored USING ERRCODE = '{NEWER_FORMAT}';
    END IF;
END $$;

-- Commits, and returns once that and all that came before it is durable.
CREATE PROCEDURE @flush(level text) LANGUAGE plpgsql AS $$
DECLARE
    ignored text;
BEGIN
    COMMIT;
    CALL @begin();
    ignored := set_config('synchronous_commit', level, true);
    -- Only a commit that has written to the log waits for it. Locking a row of this session's own
    -- does that, and leaves no dead row. Listeners never read a negative `seq`.
    INSERT INTO {changes} (seq, noted_at) OVERRIDING SYSTEM VALUE
    VALUES (-1 - pg_backend_pid() % 4096, 0)
    ON CONFLICT (seq) DO UPDATE SET noted_at = 0 WHERE false;
    COMMIT;
END $$;

-- Saves a locked queue, commits, and notifies. With no `level`, it doesn't wait for the disk.
CREATE PROCEDURE @commit(level text, q @queue, INOUT notices jsonb) LANGUAGE plpgsql AS $$
BEGIN
    IF q.queue_key IS NULL THEN
        COMMIT;
        RETURN;
    END IF;
    q := @save_queue(q);
    -- Commits that notify take turns on one lock for the whole server, so they come apart.
    -- Workers that are busy come for more by themselves.
    IF q.wake OR q.losing_workers IS NOT NULL OR (q.more AND q.idlest >= {FULL})
        OR (q.offered AND q.idlest IS DISTINCT FROM {BUSY})
    THEN
        COMMIT;
        CALL @begin();
        notices := @notify_workers(q);
    END IF;
    IF level IS NULL THEN
        COMMIT;
    ELSE
        CALL @flush(level);
    END IF;
    IF q.changed_ids IS NOT NULL THEN
        CALL @notify_watchers(q.queue_key, q.changed_ids, notices);
    END IF;
END $$;
