-- Taking jobs from the lanes in turn.
--
-- Each pass reads a ring of lanes of one priority, and takes from them in rounds, up to the first
-- job that can't be taken. That job is dealt with, and the next pass goes on from there.

-- Takes up to `wanted` jobs, and sets `more` and `look_again_at`.
CREATE FUNCTION @claim(q @queue, wanted int8) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    enough int8 := cardinality(q.claimed_seqs) + wanted;
    has_group_limits bool :=
        COALESCE(q.group_max_active, q.group_rate_count) IS NOT NULL OR q.groups_held_until > q.now;
    room @room;
    lane record;
    ring @ring_lane[];
    blocked int8 := 0;
    served record;
    dry_lanes text[] := '{}';   -- those that have fewer jobs to give than their size says
    locked_rows tid[] := '{}';  -- those that another transaction has locked
    passed @job[] := '{}';
    passed_anew bool := false;
    j @job;
BEGIN
    WHILE q.waiting > 0 LOOP
        wanted := enough - cardinality(q.claimed_seqs);
        IF COALESCE(q.max_active, q.rate_count) IS NOT NULL THEN
            room := @queue_room(q);
            IF room.size <= 0 THEN
                q.look_again_at := LEAST(q.look_again_at, room.reopens_at);
                EXIT;
            END IF;
            wanted := LEAST(wanted, room.size);
        END IF;

        ring := '{}';
        room := ROW({NEVER}, {NEVER}, false, NULL);
        FOR lane IN
            SELECT tier, grp, size, head FROM {lanes}
            WHERE queue_key = q.queue_key AND blocked_until IS NULL ORDER BY tier, turn
        LOOP
            EXIT WHEN lane.tier <> (ring[1]).tier;
            CONTINUE WHEN lane.tier || ' ' || lane.grp = ANY(dry_lanes);
            IF has_group_limits THEN
                room := @group_room(q, lane.grp);
                IF room.size <= 0 THEN
                    q := @block_lane(q, lane.tier, lane.grp, room.reopens_at);
                    blocked := blocked + 1;
                    q.more := blocked > {MOST_BLOCKED};
                    EXIT WHEN q.more;
                    CONTINUE;
                END IF;
            END IF;
            q.more := wanted <= 0 OR @is_exhausted(q);
            EXIT WHEN q.more;
            ring := array_append(ring, ROW(
                lane.tier, lane.grp, lane.size, lane.head, LEAST(room.size, lane.size), room.slots
            )::@ring_lane);
            EXIT WHEN cardinality(ring) = wanted OR lane.size = q.waiting;
        END LOOP;
        EXIT WHEN q.more OR cardinality(ring) = 0;
        IF cardinality(passed) = {PASS_OVER_COUNT} THEN
            -- Another claim would only meet these same jobs, unless some were new to this one.
            q.more := passed_anew;
            EXIT;
        END IF;

        served := @serve_ring(q, ring, wanted, locked_rows);
        q := served.q;
        dry_lanes := dry_lanes || served.dry_lanes;
        CASE served.obstacle
        WHEN 'locked' THEN
            locked_rows := array_append(locked_rows, served.tid);
        WHEN 'expired' THEN
            q := @expire(q, ARRAY[served.id]);
            q.expired_in_claim := q.expired_in_claim + 1;
        WHEN 'requeued' THEN
            j := @set_aside(q, served.id);
            q.waiting := q.waiting - 1;
            passed_anew := passed_anew OR j.passed_at IS NULL;
            j.passed_at := COALESCE(j.passed_at, q.now);
            q.look_again_at := LEAST(q.look_again_at, j.passed_at + {PASS_OVER_TIME});
            passed := array_append(passed, j);
        ELSE
            -- The usual case needs no further pass to tell that there is more.
            q.more := served.has_more AND cardinality(q.claimed_seqs) = enough
                AND NOT has_group_limits AND COALESCE(q.max_active, q.rate_count) IS NULL;
            EXIT WHEN q.more;
        END CASE;
    END LOOP;

    -- Two workers must not keep waking each other over jobs that both have seen.
    q.offered := q.offered AND (q.more OR q.look_again_at IS NOT NULL);
    IF cardinality(passed) > 0 THEN
        DECLARE
            offered bool := q.offered;
        BEGIN
            FOREACH j IN ARRAY passed LOOP
                q := @requeue(q, j);
            END LOOP;
            q.offered := offered;
            q.wake := q.wake OR passed_anew;
        END;
    END IF;
    RETURN q;
END $$;

-- Takes a job that is passed over out of its lane, until the claim puts it back.
CREATE FUNCTION @set_aside(q @queue, in_id text) RETURNS @job LANGUAGE plpgsql AS $$
DECLARE
    j @job := @find_job(q.queue_key, in_id);
BEGIN
    -- Without a position it isn't counted among the jobs that others are put back behind.
    UPDATE {jobs} SET pos = NULL WHERE seq = j.seq;
    PERFORM @shrink_lane(q.queue_key, j.tier, j.grp, 1);
    j.old_state := 'new';
    RETURN j;
END $$;
