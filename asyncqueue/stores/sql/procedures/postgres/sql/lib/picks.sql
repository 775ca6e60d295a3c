-- Locking the jobs that an exchange takes, and taking batch items and wanted jobs out of turn.

-- Whether this exchange has done all the work that one may.
CREATE FUNCTION @is_exhausted(q @queue) RETURNS bool LANGUAGE sql IMMUTABLE AS $$
    SELECT q.claimed_bytes >= {CLAIM_BYTES} OR q.expired_in_claim >= {BATCH}
$$;

-- Makes waiting jobs active, in this order. The caller has locked their rows, and sees to their
-- lanes and their groups' rates.
CREATE FUNCTION @take(q @queue, tids tid[], as_batch_items bool) RETURNS @queue
LANGUAGE plpgsql AS $$
DECLARE
    size int := cardinality(tids);
    watched_ids text[];
    seqs int8[];
BEGIN
    WITH taken AS (
        UPDATE {jobs} SET state = 'active', state_at = q.now, started_at = q.now,
            pos = q.tick + array_position(tids, ctid) * {STRIDE}, attempts = attempts + 1,
            locked_by = q.token, locked_until = q.now + q.lease,
            in_batch = CASE WHEN as_batch_items THEN 1 END,
            key_started_at =
                CASE WHEN key_name IS NOT NULL THEN COALESCE(key_started_at, q.now) END,
            keep_later = NULL, requeued_by = NULL, passed_at = NULL
        WHERE ctid = ANY(tids) RETURNING seq, id, pos, watched
    )
    SELECT array_agg(seq), array_agg(id) FILTER (WHERE watched = 2) INTO seqs, watched_ids
    FROM (SELECT * FROM taken ORDER BY pos) AS in_order;
    q.claimed_seqs := q.claimed_seqs || seqs;
    q.changed_ids := q.changed_ids || watched_ids;
    q.tick := q.tick + size * {STRIDE};
    q.waiting := GREATEST(0, q.waiting - size);
    q.active := q.active + size;
    q.next_expiry := LEAST(q.next_expiry, q.now + q.lease);
    IF as_batch_items THEN
        q.batch_items := q.batch_items + size;
    ELSIF q.rate_count IS NOT NULL THEN
        q.starts := @add_starts(q.starts, q.rate_period, q.now, size);
    END IF;
    RETURN q;
END $$;

-- Takes these jobs of one lane, whatever their places. Any that has expired is cancelled instead.
CREATE FUNCTION @take_out_of_turn(
    q @queue, in_tier int8, in_group text, seqs int8[], as_batch_items bool
) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    j record;
    tids tid[];
    expired text[];
BEGIN
    FOR j IN
        SELECT ctid AS tid, id, start_by, octet_length(payload) AS bytes FROM {jobs}
        WHERE seq = ANY(seqs) ORDER BY pos FOR UPDATE SKIP LOCKED
    LOOP
        EXIT WHEN @is_exhausted(q);
        IF j.start_by <= q.now THEN
            expired := array_append(expired, j.id);
            q.expired_in_claim := q.expired_in_claim + 1;
        ELSE
            tids := array_append(tids, j.tid);
            q.claimed_bytes := q.claimed_bytes + COALESCE(j.bytes, 0);
        END IF;
    END LOOP;
    IF tids IS NOT NULL THEN
        q := @take(q, tids, as_batch_items);
        PERFORM @shrink_lane(q.queue_key, in_tier, in_group, cardinality(tids));
        IF q.group_rate_count IS NOT NULL AND NOT as_batch_items THEN
            PERFORM @count_group_starts(q, in_group, cardinality(tids));
        END IF;
    END IF;
    RETURN CASE WHEN expired IS NULL THEN q ELSE @expire(q, expired) END;
END $$;

CREATE FUNCTION @fill_batches(q @queue, fills jsonb) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    fill record;
    enough int8;
    expired int8;
BEGIN
    FOR fill IN
        SELECT * FROM jsonb_to_recordset(fills)
            AS given (task text, tier int8, grp text, attempts int8, most int8)
    LOOP
        CONTINUE WHEN q.groups_held_until > q.now AND (@group_room(q, fill.grp)).is_held;
        enough := cardinality(q.claimed_seqs) + fill.most;
        -- Jobs that have expired are cancelled instead of taken, and then others are looked for.
        WHILE cardinality(q.claimed_seqs) < enough AND NOT @is_exhausted(q) LOOP
            expired := q.expired_in_claim;
            q := @take_out_of_turn(q, fill.tier, fill.grp, ARRAY(
                SELECT seq FROM (
                    SELECT seq, task, attempts FROM {jobs}
                    WHERE queue_key = q.queue_key AND state = 'waiting' AND tier = fill.tier
                        AND grp = fill.grp AND pos >= (
                            SELECT head FROM {lanes}
                            WHERE grp = fill.grp AND queue_key = q.queue_key AND tier = fill.tier
                        )
                    ORDER BY pos LIMIT {FILL_LOOKAHEAD}
                ) AS front
                WHERE task = fill.task AND attempts = fill.attempts
                LIMIT enough - cardinality(q.claimed_seqs)
            ), true);
            EXIT WHEN q.expired_in_claim = expired;
        END LOOP;
    END LOOP;
    RETURN q;
END $$;

CREATE FUNCTION @take_wanted(INOUT q @queue, ids text[], OUT held_back text[])
LANGUAGE plpgsql AS $$
DECLARE
    j @job;
    own @room;
    of_group @room;
BEGIN
    FOREACH j IN ARRAY @find_jobs(q.queue_key, @without_repeats(ids)) LOOP
        CONTINUE WHEN j.state IS DISTINCT FROM 'waiting';
        own := @queue_room(q);
        of_group := @group_room(q, j.grp);
        IF LEAST(own.slots, of_group.slots) <= 0 AND NOT of_group.is_held THEN
            held_back := array_append(held_back, j.id);
        ELSIF LEAST(own.size, of_group.size) > 0 THEN
            q := @take_out_of_turn(q, j.tier, j.grp, ARRAY[j.seq], false);
        END IF;
    END LOOP;
END $$;
