-- What time alone does to jobs: locks and unstarted jobs expire, and scheduled jobs fall due.

-- Sends jobs to the backs of their lanes. They keep their `ready_at` unless one is given.
CREATE FUNCTION @to_back(q @queue, ids text[], new_ready_at int8) RETURNS @queue
LANGUAGE plpgsql AS $$
DECLARE
    j @job;
    jobs @job[];
BEGIN
    FOREACH j IN ARRAY @find_jobs(q.queue_key, ids) LOOP
        j.state := 'waiting';
        j.ready_at := COALESCE(new_ready_at, j.ready_at);
        jobs := array_append(jobs, j);
    END LOOP;
    RETURN @save(q, jobs);
END $$;

-- Cancels jobs that have not started in time.
CREATE FUNCTION @expire(q @queue, ids text[]) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    j @job;
    jobs @job[];
BEGIN
    FOREACH j IN ARRAY @find_jobs(q.queue_key, ids) LOOP
        j.state := 'cancelled';
        j.keep := {EXPIRED_KEEP};
        jobs := array_append(jobs, @add_error(j, q.now, {EXPIRED}));
    END LOOP;
    RETURN @save(q, jobs);
END $$;

-- Cancels a batch of expired jobs, and perhaps takes over expired `locks`.
CREATE FUNCTION @expire_batch(INOUT q @queue, locks bool, OUT is_full bool) LANGUAGE plpgsql AS $$
DECLARE
    expired record;
    concluded record;
    j @job;
    abandoned @job[];
BEGIN
    -- A row that is locked is having its lease renewed.
    SELECT count(*) AS jobs, array_agg(id) FILTER (WHERE state <> 'active') AS unstarted,
        array_agg(id ORDER BY pos DESC) FILTER (WHERE state = 'active') AS active
    INTO expired
    FROM (
        SELECT id, state, pos FROM {jobs}
        WHERE queue_key = q.queue_key AND locked_until BETWEEN q.next_expiry AND q.now
            AND (locks OR state <> 'active')
        ORDER BY locked_until LIMIT {BATCH} FOR UPDATE SKIP LOCKED
    ) AS oldest;
    is_full := expired.jobs = {BATCH};
    q := @expire(q, expired.unstarted);
    FOREACH j IN ARRAY @find_jobs(q.queue_key, expired.active) LOOP
        IF j.tx_lock IS NOT NULL THEN
            concluded := @conclude(q, j);
            q := concluded.q;
            IF concluded.verdict = 'open' THEN
                UPDATE {jobs} SET locked_until = q.now + {LOCKED_ROW_RETRY} WHERE seq = j.seq;
            END IF;
            CONTINUE WHEN concluded.verdict IS NOT NULL;
        END IF;
        j.ready_at := q.now;
        j.start_by := NULL;
        q.losing_workers := array_append(q.losing_workers, split_part(j.locked_by, ':', 1));
        abandoned := array_append(abandoned, @add_error(j, q.now, {LOCK_EXPIRED}));
    END LOOP;
    IF abandoned IS NOT NULL THEN
        q := @to_front(q, abandoned);
    END IF;
END $$;

CREATE FUNCTION @promote(INOUT q @queue, OUT more_expired bool) LANGUAGE plpgsql AS $$
DECLARE
    lock record;
    expired record;
    due record;
BEGIN
    IF q.next_reopening <= q.now THEN
        PERFORM @reopen_lanes(q, q.now);
    END IF;
    IF q.next_expiry <= q.now THEN
        FOR lock IN
            SELECT id, locked_by FROM {revoked}
            WHERE queue_key = q.queue_key AND locked_until <= q.now FOR UPDATE SKIP LOCKED
        LOOP
            q := @end_revoked_lock(q, lock.id, lock.locked_by);
        END LOOP;
        expired := @expire_batch(q, true);
        more_expired := expired.is_full;
        q := @follow_through(expired.q);
    END IF;
    IF q.next_due <= q.now THEN
        SELECT array_agg(id) AS ids, array_agg(tid) AS tids, array_agg(tier) AS tiers,
            bool_and(wants IS NULL AND watched IS DISTINCT FROM 2) AS is_plain
        INTO due FROM (
            SELECT ctid AS tid, id, tier, wants, watched FROM {jobs}
            WHERE queue_key = q.queue_key AND state = 'scheduled'
                AND state_at BETWEEN q.next_due AND q.now
            ORDER BY state_at, pos LIMIT {BATCH}
        ) AS earliest;
        IF due.is_plain THEN
            q.scheduled := GREATEST(0, q.scheduled - cardinality(due.tids));
            q := @line_up(q, due.tids);
        ELSE
            q := @to_back(q, due.ids, NULL);
        END IF;
        IF cardinality(due.ids) = {BATCH} THEN
            q := @look_ahead(q, due.tiers);
        ELSE
            q.lookahead := NULL;
        END IF;
    END IF;
END $$;

-- Promotes due jobs of a higher priority than is usual in `tiers`, which would otherwise wait for
-- all that fell due earlier. Each exchange goes on where the last one stopped.
CREATE FUNCTION @look_ahead(q @queue, tiers int8[]) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    usual int8 := (
        SELECT tier FROM unnest(tiers) AS tier GROUP BY tier
        ORDER BY count(*) <= {FEW}, tier LIMIT 1
    );
    -- The tier that was searched for, and the due time and position that the search has reached.
    reached int8[] := translate(encode(q.lookahead, 'escape'), '[]', '{}');
    ahead record;
BEGIN
    IF reached IS NULL OR usual > reached[1] THEN
        reached := ARRAY[usual, 0, 0];
    END IF;
    WITH stretch AS MATERIALIZED (
        SELECT id, tier, state_at, pos FROM {jobs}
        WHERE queue_key = q.queue_key AND state = 'scheduled'
            AND state_at BETWEEN GREATEST(reached[2], q.next_due) AND q.now
            AND (state_at, pos) > (reached[2], reached[3])
        ORDER BY state_at, pos LIMIT {LOOKAHEAD}
    )
    SELECT ARRAY(
            SELECT id FROM stretch WHERE tier < usual ORDER BY tier, state_at, pos LIMIT {BATCH}
        ) AS ids,
        (SELECT ARRAY[state_at, pos] FROM stretch LIMIT 1 OFFSET {LOOKAHEAD} - 1) AS last
    INTO ahead;
    reached := usual || CASE WHEN cardinality(ahead.ids) = {BATCH} THEN reached[2:3]
        ELSE COALESCE(ahead.last, ARRAY[q.now + 1, 0]) END;
    q.lookahead := decode(translate(reached::text, '{}', '[]'), 'escape');
    RETURN @to_back(q, ahead.ids, NULL);
END $$;
