-- Whose turn it is in each sequence. A key is a sequence too; see merge.sql.

-- The same as `JobRow.sequence_id`.
CREATE FUNCTION @sequence_id(task text, grp text, key_name text, sequence_name text) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT left(encode(sha256(convert_to(
        COALESCE(task || E'\n' || grp || E'\n' || key_name, sequence_name), 'UTF8'
    )), 'hex'), 32)
$$;

CREATE FUNCTION @member_of(j @job) RETURNS @member LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW(
        j.sequence_id, j.turn, j.key_started_at, j.throttle, j.old_behind IS NOT NULL
    )::@member
$$;

-- Places jobs that aren't running. Each joins its sequence if it hasn't yet, and then waits for
-- whatever is left of its turn, a revoked lock and its `ready_at`.
CREATE FUNCTION @place(q @queue, jobs @job[]) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    j @job;
    joining @job[];
    waiting_turns int8[];
BEGIN
    FOR n IN 1 .. COALESCE(cardinality(jobs), 0) LOOP
        j := jobs[n];
        IF j.sequence_id IS NOT NULL AND j.turn IS NULL THEN
            q.tick := q.tick + {STRIDE};
            j.turn := q.tick;
            jobs[n] := j;
            joining := array_append(joining, j);
        END IF;
    END LOOP;
    IF joining IS NOT NULL THEN
        waiting_turns := @join_sequences(q, joining);
    END IF;
    FOR n IN 1 .. COALESCE(cardinality(jobs), 0) LOOP
        j := jobs[n];
        IF j.turn = ANY(waiting_turns) THEN
            j.behind := CASE WHEN j.key_name IS NULL THEN 'sequence' ELSE 'key' END;
        ELSIF q.revoked_locks > 0 AND j.behind IS NULL THEN
            j.behind := @revoked_in_the_way(q.queue_key, j);
        END IF;
        -- A delayed job whose time came in the inbox still takes its place by that time.
        j.state := CASE WHEN j.behind IS NOT NULL OR j.ready_at > q.now
            OR (j.old_state = 'new' AND j.turn IS NULL AND j.ready_at > j.enqueued_at)
            THEN 'scheduled' ELSE 'waiting' END;
        jobs[n] := j;
    END LOOP;
    RETURN @save(q, jobs);
END $$;

-- Returns the turns of those jobs that have to wait.
CREATE FUNCTION @join_sequences(q @queue, jobs @job[]) RETURNS int8[] LANGUAGE plpgsql AS $$
DECLARE
    waiting_turns int8[];
BEGIN
    WITH joined AS (
        INSERT INTO {sequences} AS stored (id, queue_key, name, job, turn, behind)
        SELECT sequence_id, q.queue_key, MIN(sequence_name), (array_agg(id ORDER BY turn))[1],
            MIN(turn), count(*) - 1
        FROM unnest(jobs) GROUP BY sequence_id
        ON CONFLICT (id, queue_key) DO UPDATE SET job = COALESCE(stored.job, excluded.job),
            turn = CASE WHEN stored.job IS NULL THEN excluded.turn ELSE stored.turn END,
            behind = stored.behind + excluded.behind + (stored.job IS NOT NULL)::int,
            started_at = CASE WHEN stored.keep_until <= q.now THEN NULL ELSE stored.started_at END,
            keep_until = NULL
        RETURNING turn
    ), waiting AS (
        INSERT INTO {turns} (sequence_id, queue_key, turn, job)
        SELECT sequence_id, q.queue_key, turn, id FROM unnest(jobs) WHERE turn NOT IN (TABLE joined)
        RETURNING turn
    )
    SELECT array_agg(turn) INTO waiting_turns FROM waiting;
    RETURN waiting_turns;
END $$;

-- Takes jobs out of their sequences, and hands on the turns that they had.
CREATE FUNCTION @leave_sequences(q @queue, jobs @member[]) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    j @member;
    next_ids text[];
BEGIN
    FOREACH j IN ARRAY jobs LOOP
        IF j.was_behind THEN
            DELETE FROM {turns}
            WHERE sequence_id = j.sequence_id AND queue_key = q.queue_key AND turn = j.turn;
        END IF;
    END LOOP;
    -- Only the holder of the queue's lock writes these rows, so their ctids stay good.
    WITH affected AS MATERIALIZED (
        SELECT stored.tid, next.tid AS next_tid, next.job AS next_job,
            CASE WHEN stored.had_turn THEN next.job ELSE stored.job END AS job,
            COALESCE(next.turn, stored.turn) AS turn,
            GREATEST(0, stored.behind - cardinality(gone.turns) + stored.had_turn::int
                - (next.job IS NOT NULL)::int) AS behind,
            COALESCE(gone.started_at, stored.started_at) AS started_at,
            COALESCE(gone.started_at, stored.started_at) + gone.throttle AS throttled_until
        FROM (
            SELECT sequence_id, array_agg(turn) AS turns, MAX(key_started_at) AS started_at,
                MAX(throttle) AS throttle
            FROM unnest(jobs) GROUP BY sequence_id
        ) AS gone
        CROSS JOIN LATERAL (
            SELECT ctid AS tid, job, turn, behind, started_at, turn = ANY(gone.turns) AS had_turn
            FROM {sequences} WHERE id = gone.sequence_id AND queue_key = q.queue_key LIMIT 1
        ) AS stored
        LEFT JOIN LATERAL (
            SELECT ctid AS tid, turn, job FROM {turns}
            WHERE stored.had_turn AND stored.behind > 0
                AND sequence_id = gone.sequence_id AND queue_key = q.queue_key
                AND turn > stored.turn
            ORDER BY turn LIMIT 1
        ) AS next ON true
    ), served AS (
        DELETE FROM {turns} WHERE ctid = ANY(ARRAY(SELECT next_tid FROM affected))
    ), emptied AS (
        DELETE FROM {sequences} WHERE ctid = ANY(ARRAY(
            SELECT tid FROM affected WHERE job IS NULL AND COALESCE(throttled_until, 0) <= q.now
        ))
    ), advanced AS (
        UPDATE {sequences} AS stored SET job = affected.job, turn = affected.turn,
            behind = CASE WHEN affected.job IS NULL THEN 0 ELSE affected.behind END,
            started_at = affected.started_at,
            keep_until = CASE WHEN affected.job IS NULL THEN throttled_until END
        FROM affected
        WHERE stored.ctid = affected.tid AND (affected.job IS NOT NULL OR throttled_until > q.now)
    )
    SELECT array_agg(next_job) FILTER (WHERE next_job IS NOT NULL) INTO next_ids FROM affected;
    q.released_ids := q.released_ids || next_ids;
    RETURN q;
END $$;

-- Makes the released jobs due, in the order in which they began to wait.
CREATE FUNCTION @let_go(q @queue) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    ids text[] := q.released_ids;
    next record;
    j @job;
    released @job[];
BEGIN
    q.released_ids := NULL;
    SELECT array_agg(tid ORDER BY pos, seq) AS tids, bool_and(is_plain) AS is_plain INTO next
    FROM (
        SELECT ctid AS tid, pos, seq,
            behind = 'sequence' AND ready_at <= q.now AND watched IS DISTINCT FROM 2 AS is_plain
        FROM {jobs} WHERE id = ANY(ids) AND queue_key = q.queue_key AND behind IS NOT NULL
    ) AS held;
    IF next.is_plain AND q.revoked_locks = 0 THEN
        q.scheduled := GREATEST(0, q.scheduled - cardinality(next.tids));
        q.behind_sequence := GREATEST(0, q.behind_sequence - cardinality(next.tids));
        RETURN @line_up(q, next.tids);
    END IF;
    FOR j IN
        SELECT DISTINCT ON (old_pos, seq) * FROM unnest(@find_jobs(q.queue_key, ids))
        WHERE old_behind IS NOT NULL ORDER BY old_pos, seq
    LOOP
        j.ready_at := GREATEST(j.ready_at, q.now);
        released := array_append(released, j);
    END LOOP;
    RETURN @place(q, released);
END $$;

-- Records since when the job with the turn has been failed, or that it no longer is.
CREATE FUNCTION @set_blocked(q @queue, j @job, at int8) RETURNS @queue LANGUAGE plpgsql AS $$
BEGIN
    UPDATE {sequences} SET blocked_at = at
    WHERE id = j.sequence_id AND queue_key = q.queue_key AND turn = j.turn
        AND (COALESCE(blocked_at, -1) < 0) <> (at IS NULL);
    IF FOUND THEN
        q.blocked_sequences :=
            GREATEST(0, q.blocked_sequences + CASE WHEN at IS NULL THEN -1 ELSE 1 END);
    END IF;
    RETURN q;
END $$;

-- Hands on the turns of those jobs in these sequences whose rows somebody has deleted by hand.
CREATE FUNCTION @repair_sequences(q @queue, ids text[]) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    lost @job;
    is_whole bool := false;
BEGIN
    WHILE NOT is_whole LOOP
        is_whole := true;
        FOR lost.sequence_id, lost.turn IN
            SELECT id, turn FROM {sequences} AS stored
            WHERE id = ANY(ids) AND queue_key = q.queue_key AND job IS NOT NULL
                AND turn IS DISTINCT FROM
                    (SELECT turn FROM {jobs} WHERE id = stored.job AND queue_key = q.queue_key)
        LOOP
            q := @leave_sequences(@set_blocked(q, lost, NULL), ARRAY[@member_of(lost)]);
            is_whole := false;
        END LOOP;
    END LOOP;
    RETURN q;
END $$;
