-- Lanes, and the places of jobs in them. A lane has a row while it has a job.

-- For `save`, which has given the jobs their positions.
CREATE FUNCTION @join_lanes(q @queue, jobs @job[]) RETURNS @queue LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO {lanes} AS lane (grp, queue_key, tier, size, head, turn)
    SELECT grp, q.queue_key, tier, count(*), MIN(pos), q.tick + MIN(ordinality) * {STRIDE}
    FROM unnest(jobs) WITH ORDINALITY GROUP BY tier, grp
    ON CONFLICT (grp, queue_key, tier)
    DO UPDATE SET size = lane.size + excluded.size, head = LEAST(lane.head, excluded.head);
    q.tick := q.tick + cardinality(jobs) * {STRIDE};
    q.offered := true;
    RETURN q;
END $$;

-- What `save` would do, for jobs that only have to go to the backs of their lanes: from the inbox,
-- after a delay, or at their turn in a sequence. The caller counts them out of their old state.
CREATE FUNCTION @line_up(q @queue, tids tid[]) RETURNS @queue LANGUAGE plpgsql AS $$
BEGIN
    WITH placed AS (
        UPDATE {jobs} SET state = 'waiting', pos = q.tick + array_position(tids, ctid) * {STRIDE},
            behind = NULL, state_at = NULL,
            ready_at = CASE WHEN behind IS NULL THEN ready_at ELSE q.now END,
            entered_at = CASE WHEN state = 'new' THEN entered_at ELSE q.now END
        WHERE ctid = ANY(tids) RETURNING tier, grp, pos
    )
    INSERT INTO {lanes} AS lane (grp, queue_key, tier, size, head, turn)
    SELECT grp, q.queue_key, tier, count(*), MIN(pos), MIN(pos) FROM placed GROUP BY tier, grp
    ON CONFLICT (grp, queue_key, tier) DO UPDATE SET size = lane.size + excluded.size;
    q.tick := q.tick + cardinality(tids) * {STRIDE};
    q.waiting := q.waiting + cardinality(tids);
    q.offered := true;
    RETURN q;
END $$;

CREATE FUNCTION @leave_lanes(in_key int8, jobs @job[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @shrink_lane(in_key, old_tier, grp, count(*)) FROM unnest(jobs) GROUP BY old_tier, grp;
END $$;

CREATE FUNCTION @shrink_lane(in_key int8, in_tier int8, in_group text, fewer int8) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE {lanes} SET size = size - fewer
    WHERE grp = in_group AND queue_key = in_key AND tier = in_tier AND size > fewer;
    IF NOT FOUND THEN
        DELETE FROM {lanes} WHERE grp = in_group AND queue_key = in_key AND tier = in_tier;
    END IF;
END $$;

-- Puts each job at the front of its lane, so the last of them ends up first.
CREATE FUNCTION @to_front(q @queue, jobs @job[]) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    j @job;
BEGIN
    FOR n IN 1 .. cardinality(jobs) LOOP
        j := jobs[n];
        j.state := 'waiting';
        j.pos := COALESCE(
            (SELECT head FROM {lanes}
                WHERE grp = j.grp AND queue_key = q.queue_key AND tier = j.tier),
            q.tick
        ) - n * {STRIDE};
        jobs[n] := j;
    END LOOP;
    RETURN @save(q, jobs);
END $$;

-- Puts a job behind the first `requeue_offset + 1` of its lane, or else at the back.
CREATE FUNCTION @requeue(q @queue, j @job) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    lane record;
    pair int8[];
BEGIN
    j.state := 'waiting';
    SELECT size, head INTO lane FROM {lanes}
    WHERE grp = j.grp AND queue_key = q.queue_key AND tier = j.tier;
    IF j.requeue_offset > 0 AND j.requeue_offset < lane.size - 1 THEN
        pair := ARRAY(
            SELECT pos FROM {jobs} WHERE queue_key = q.queue_key AND state = 'waiting'
                AND tier = j.tier AND grp = j.grp AND pos >= lane.head
            ORDER BY pos LIMIT 2 OFFSET j.requeue_offset
        );
    END IF;
    IF pair[2] - pair[1] < 2 THEN
        UPDATE {jobs} SET pos = pos - {STRIDE} WHERE queue_key = q.queue_key AND state = 'waiting'
            AND tier = j.tier AND grp = j.grp AND pos BETWEEN lane.head AND pair[1];
        UPDATE {lanes} SET head = head - {STRIDE}
        WHERE grp = j.grp AND queue_key = q.queue_key AND tier = j.tier;
        pair[1] := pair[1] - {STRIDE};
    END IF;
    j.pos := pair[1] + (pair[2] - pair[1]) / 2;
    RETURN @save(q, ARRAY[j]);
END $$;

-- Takes a lane out of the rotation until its group has room again.
CREATE FUNCTION @block_lane(q @queue, in_tier int8, in_group text, until int8) RETURNS @queue
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE {lanes} SET blocked_until = until
    WHERE grp = in_group AND queue_key = q.queue_key AND tier = in_tier;
    IF until < q.next_reopening THEN
        q.next_reopening := until;
        q.wake := true;
    END IF;
    RETURN q;
END $$;

CREATE FUNCTION @reopen_lanes(q @queue, until int8) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE {lanes} SET blocked_until = NULL
    WHERE queue_key = q.queue_key AND blocked_until BETWEEN q.next_reopening AND until;
END $$;
