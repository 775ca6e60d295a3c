-- Keys. A key is a sequence whose job with the turn is its running job, if that has started. At
-- most one other job waits, and merging keeps it so.

CREATE FUNCTION @key_jobs(
    q @queue, key_id text, OUT running @job, OUT pending @job, OUT last_start int8
) LANGUAGE plpgsql AS $$
DECLARE
    stored record;
BEGIN
    SELECT job, turn, behind, started_at, keep_until INTO stored
    FROM {sequences} WHERE id = key_id AND queue_key = q.queue_key;
    last_start := CASE WHEN stored.keep_until <= q.now THEN NULL ELSE stored.started_at END;
    IF stored.job IS NULL THEN
        RETURN;
    END IF;
    pending := @find_job(q.queue_key, stored.job);
    IF pending.key_started_at IS NOT NULL THEN
        running := pending;
        last_start := running.key_started_at;
        pending := @find_job(q.queue_key, (
            SELECT job FROM {turns} WHERE sequence_id = key_id AND queue_key = q.queue_key
                AND turn > stored.turn ORDER BY turn LIMIT 1
        ));
    END IF;
END $$;

-- When a key's `pending` job is due, now that `j` has arrived. They may be the same job.
CREATE FUNCTION @due_by_key(j @job, pending @job, last_start int8) RETURNS int8
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN GREATEST(
        CASE WHEN j.debounce IS NULL THEN LEAST(j.ready_at, pending.ready_at) ELSE GREATEST(
            j.ready_at, LEAST(j.enqueued_at + j.debounce, pending.enqueued_at + j.max_wait)
        ) END,
        last_start + NULLIF(j.throttle, 0)
    );
END $$;

-- Admits a job whose key is in use, or whose id was merged before.
CREATE FUNCTION @admit_keyed(q @queue, j @job) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    earlier text := @merged_into(q, j.id);
    others record := @key_jobs(q, j.sequence_id);
    pending @job := others.pending;
    running @job := others.running;
BEGIN
    IF earlier IS NOT NULL THEN
        RETURN @drop_merged(q, j, earlier);
    ELSIF pending.start_by <= q.now THEN
        q := @expire(q, ARRAY[pending.id]);
    ELSIF pending.seq IS NOT NULL THEN
        q := @merge(q, j, pending, others.last_start, running.seq IS NOT NULL);
        PERFORM @write_receipt(
            q, CASE WHEN j.arrival = {FROM_CALLER} THEN 'alias' ELSE 'merged' END, j.id, pending.id
        );
        RETURN @drop_merged(q, j, pending.id);
    END IF;
    IF running.keep_later IS NOT NULL THEN
        q := @save(q, ARRAY[@supersede(q, running, j.id)]);
    END IF;
    j.ready_at := @due_by_key(j, j, others.last_start);
    q := @place(q, ARRAY[j]);
    -- The key's row went if the key had no job for a moment.
    UPDATE {sequences} SET started_at = others.last_start
    WHERE id = j.sequence_id AND queue_key = q.queue_key AND job = j.id
        AND started_at IS DISTINCT FROM others.last_start;
    RETURN q;
END $$;

CREATE FUNCTION @merge(q @queue, j @job, pending @job, last_start int8, is_behind bool)
RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    due int8 := @due_by_key(j, pending, last_start);
BEGIN
    -- No expiry is the latest.
    pending.start_by := CASE WHEN j.start_by + pending.start_by IS NOT NULL
        THEN GREATEST(j.start_by, pending.start_by) END;
    UPDATE {jobs} SET (meta, payload) = (SELECT meta, payload FROM {jobs} WHERE seq = j.seq),
        first_meta = COALESCE(first_meta, meta, ''),
        owner = CASE WHEN owner = j.owner THEN owner END,
        debounce = j.debounce, max_wait = j.max_wait, throttle = j.throttle,
        start_by = pending.start_by, locked_until = pending.start_by
    WHERE seq = pending.seq;
    IF pending.watched = 2 THEN
        q.changed_ids := array_append(q.changed_ids, pending.id);
    END IF;
    -- A job that is waiting, and is still due, keeps its place in the lane.
    IF j.tier < pending.tier
        OR (due <> pending.ready_at AND (pending.state <> 'waiting' OR due > q.now))
    THEN
        pending.tier := LEAST(j.tier, pending.tier);
        pending.ready_at := due;
        pending.behind := CASE WHEN is_behind THEN 'key' END;
        q := @place(q, ARRAY[pending]);
    END IF;
    RETURN q;
END $$;

CREATE FUNCTION @drop_merged(q @queue, j @job, target text) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    callbacks text[] := @callbacks_in(j.callbacks);
BEGIN
    q := @erase(q, ARRAY[j.seq]);
    IF j.callbacks IS NOT NULL THEN
        q := @give_callbacks(q, array_fill(target, ARRAY[cardinality(callbacks)]), callbacks);
    END IF;
    RETURN q;
END $$;

-- A key's running job, which is between attempts, as cancelled in favour of its pending one.
CREATE FUNCTION @supersede(q @queue, j @job, successor text) RETURNS @job LANGUAGE plpgsql AS $$
BEGIN
    IF j.callbacks IS NOT NULL THEN
        UPDATE {jobs} SET callbacks = @with_callbacks(callbacks, @callbacks_in(j.callbacks)),
            owner = CASE WHEN owner = j.owner THEN owner END
        WHERE id = successor AND queue_key = q.queue_key;
        UPDATE {jobs} SET callbacks = NULL WHERE seq = j.seq;
        j.callbacks := NULL;
    END IF;
    j.state := 'cancelled';
    j.keep := NULLIF(j.keep_later, {NEVER});
    j.superseded_by := successor;
    j.requeued_by := NULL;
    j.passed_at := NULL;
    RETURN @add_error(j, q.now, {SUPERSEDED});
END $$;
