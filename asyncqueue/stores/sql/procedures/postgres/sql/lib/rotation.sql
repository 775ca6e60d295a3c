-- One pass of a claim over a ring of lanes.

-- How many jobs each lane gives, if the ring is gone round until `wanted` jobs are found.
CREATE FUNCTION @shares_of(ring @ring_lane[], wanted int8) RETURNS int8[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    shares int8[] := array_fill(0, ARRAY[cardinality(ring)]);
    before int8;
BEGIN
    IF cardinality(ring) = 1 THEN
        RETURN ARRAY[LEAST(wanted, (ring[1]).room)];
    END IF;
    FOR round IN 1 .. wanted LOOP
        before := wanted;
        FOR place IN 1 .. cardinality(ring) LOOP
            CONTINUE WHEN wanted = 0 OR (ring[place]).room < round;
            shares[place] := round;
            wanted := wanted - 1;
        END LOOP;
        EXIT WHEN wanted IN (0, before);
    END LOOP;
    RETURN shares;
END $$;

-- Takes jobs up to the first `obstacle`: a job that is 'locked', 'expired' or 'requeued'.
CREATE FUNCTION @serve_ring(
    INOUT q @queue, ring @ring_lane[], wanted int8, locked_rows tid[],
    OUT obstacle text, OUT tid tid, OUT id text, OUT dry_lanes text[], OUT has_more bool
) LANGUAGE plpgsql AS $$
DECLARE
    shares int8[] := @shares_of(ring, wanted);
    counts int8[] := array_fill(0, ARRAY[cardinality(ring)]);
    heads int8[];
    last_taken int8[];
    tids tid[];
    bytes int8 := q.claimed_bytes;
    is_cut_short bool := false;
    lane @ring_lane;
    j record;
BEGIN
    FOR j IN
        SELECT front.*, ring_lane.ordinality::int AS place
        FROM unnest(ring) WITH ORDINALITY AS ring_lane, LATERAL (
            SELECT stored.ctid AS tid, stored.id, pos, start_by, requeued_by, passed_at,
                COALESCE(octet_length(payload), 0) AS bytes,
                row_number() OVER (ORDER BY pos ROWS UNBOUNDED PRECEDING) AS round,
                (SELECT true FROM {jobs} WHERE ctid = stored.ctid FOR UPDATE SKIP LOCKED) AS is_free
            FROM {jobs} AS stored
            WHERE queue_key = q.queue_key AND state = 'waiting' AND stored.tier = ring_lane.tier
                AND stored.grp = ring_lane.grp AND pos >= ring_lane.head
                AND stored.ctid <> ALL(locked_rows)
            ORDER BY pos LIMIT shares[ring_lane.ordinality]
        ) AS front
        ORDER BY front.round, place
    LOOP
        IF j.is_free IS NULL OR j.start_by <= q.now OR j.requeued_by = q.worker
            OR bytes >= {CLAIM_BYTES}
        THEN
            obstacle := CASE WHEN bytes >= {CLAIM_BYTES} THEN NULL
                WHEN j.is_free IS NULL THEN 'locked'
                WHEN j.requeued_by = q.worker AND @passes_over(q, j.passed_at) THEN 'requeued'
                WHEN j.start_by <= q.now THEN 'expired' END;
            is_cut_short := obstacle IS NOT NULL OR bytes >= {CLAIM_BYTES};
            tid := j.tid;
            id := j.id;
            EXIT WHEN is_cut_short;
        END IF;
        tids := array_append(tids, j.tid);
        bytes := bytes + j.bytes;
        counts[j.place] := j.round;
        heads[j.place] := j.pos + 1;
        last_taken[j.place] := cardinality(tids);
    END LOOP;

    IF tids IS NOT NULL THEN
        -- A lane's head can't pass a job that was left in it.
        PERFORM @advance_lanes(
            q, ring, counts, CASE WHEN cardinality(locked_rows) = 0 THEN heads END, last_taken
        );
        q.claimed_bytes := bytes;
        q := @take(q, tids, false);
    END IF;
    has_more := false;
    FOR place IN 1 .. cardinality(ring) LOOP
        lane := ring[place];
        IF q.group_rate_count IS NOT NULL THEN
            PERFORM @count_group_starts(q, lane.grp, counts[place]);
        END IF;
        IF counts[place] < shares[place] AND NOT is_cut_short THEN
            q := @recount_lane(q, lane, lane.size - counts[place]);
            dry_lanes := array_append(dry_lanes, lane.tier || ' ' || lane.grp);
        ELSE
            has_more := has_more OR counts[place] < lane.size;
        END IF;
    END LOOP;
END $$;

-- Whether the worker passes over a job that it has requeued.
CREATE FUNCTION @passes_over(q @queue, since int8) RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
    RETURN COALESCE(since, q.now) + {PASS_OVER_TIME} > q.now AND EXISTS (
        SELECT FROM {workers}
        WHERE queue_key = q.queue_key AND live_until > q.now AND id <> q.worker
    );
END $$;

-- Sends the lanes that gave jobs to the back of the rotation, in the order of their last jobs.
CREATE FUNCTION @advance_lanes(
    q @queue, ring @ring_lane[], counts int8[], heads int8[], last_taken int8[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lane @ring_lane;
    emptied text[];
    served text[];
BEGIN
    FOR place IN 1 .. cardinality(ring) LOOP
        lane := ring[place];
        served[place] := CASE WHEN counts[place] BETWEEN 1 AND lane.size - 1 THEN lane.grp END;
        IF counts[place] >= lane.size THEN
            emptied := array_append(emptied, lane.grp);
        END IF;
    END LOOP;
    IF emptied IS NOT NULL THEN
        DELETE FROM {lanes}
        WHERE grp = ANY(emptied) AND queue_key = q.queue_key AND tier = lane.tier;
    END IF;
    IF COALESCE(cardinality(emptied), 0) < cardinality(ring) THEN
        -- A lane with no other to take turns with keeps its turn, and so its index entry.
        UPDATE {lanes} AS stored SET (size, head, turn, blocked_until) = (
            SELECT stored.size - counts[place], COALESCE(heads[place], stored.head),
                CASE WHEN stored.size = q.waiting THEN stored.turn
                    ELSE q.tick + last_taken[place] * {STRIDE} END,
                CASE WHEN counts[place] >= (ring[place]).slots THEN {NEVER} END
            FROM array_position(served, stored.grp) AS place
        )
        WHERE grp = ANY(served) AND queue_key = q.queue_key AND tier = lane.tier;
    END IF;
END $$;

-- A lane has fewer jobs than it should: somebody else has locked or deleted its rows.
CREATE FUNCTION @recount_lane(q @queue, lane @ring_lane, expected int8) RETURNS @queue
LANGUAGE plpgsql AS $$
DECLARE
    stored int8 := (
        SELECT count(*) FROM {jobs} WHERE queue_key = q.queue_key AND state = 'waiting'
            AND tier = lane.tier AND grp = lane.grp AND pos >= lane.head
    );
BEGIN
    PERFORM @shrink_lane(q.queue_key, lane.tier, lane.grp, expected - stored);
    q.waiting := GREATEST(0, q.waiting - (expected - stored));
    IF stored > 0 THEN
        q.look_again_at := LEAST(q.look_again_at, q.now + {LOCKED_ROW_RETRY});
    END IF;
    RETURN q;
END $$;
