-- Giving the jobs in a queue's inbox their places.

CREATE FUNCTION @admit_batch(q @queue) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    inbox record;
    lane record;
    room @room;
    before @queue := q;
BEGIN
    SELECT array_agg(tid) AS tids, array_agg(id) AS ids, bool_and(is_plain) AS is_plain INTO inbox
    FROM (
        SELECT ctid AS tid, id, arrival IS NULL AND ready_at <= enqueued_at AS is_plain FROM {jobs}
        WHERE state = 'new' AND queue_key = q.queue_key AND {INBOX_KEY} >= q.inbox_floor
        ORDER BY {INBOX_KEY}, seq LIMIT {ADMIT}
    ) AS oldest;
    q.inbox_pending := COALESCE(cardinality(inbox.ids) = {ADMIT}, false);
    IF inbox.ids IS NULL THEN
        RETURN q;
    ELSIF inbox.is_plain AND q.revoked_locks = 0 THEN
        q := @line_up(q, inbox.tids);
    ELSE
        q := @admit_carefully(q, @find_jobs(q.queue_key, inbox.ids));
    END IF;

    IF q.group_rate_count IS NOT NULL THEN
        -- Block the lanes whose groups have no room now, so that no claim has to.
        FOR lane IN
            SELECT DISTINCT tier, grp FROM {jobs}
            WHERE id = ANY(inbox.ids) AND queue_key = q.queue_key
        LOOP
            room := @group_room(q, lane.grp);
            -- Only a claim waits for a slot: one may be freed later in this transaction.
            IF room.size <= 0 AND room.slots > 0 THEN
                q := @block_lane(q, lane.tier, lane.grp, room.reopens_at);
            END IF;
        END LOOP;
    END IF;
    -- The producers have woken a worker. Only a listener that polls may have missed the inbox.
    q.wake := before.wake;
    q.offered := before.offered;
    q.added := q.added + 1;
    RETURN CASE WHEN q.released_ids IS NULL THEN q ELSE @follow_through(q) END;
END $$;

-- Jobs are placed together, apart from those that meet another job under their key.
CREATE FUNCTION @admit_carefully(q @queue, jobs @job[]) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    j @job;
    ids text[];
    used_keys text[];
    unplaced @job[];
BEGIN
    ids := ARRAY(SELECT sequence_id FROM unnest(jobs) WHERE sequence_id IS NOT NULL);
    IF cardinality(ids) > 0 THEN
        q := @repair_sequences(q, ids);
        used_keys := ARRAY(
            SELECT id FROM {sequences}
            WHERE id = ANY(ids) AND queue_key = q.queue_key AND name IS NULL
        );
    END IF;
    FOREACH j IN ARRAY jobs LOOP
        -- A producer may have read the clock after this verb did. Its job is due all the same.
        IF j.enqueued_at > q.now AND j.ready_at + COALESCE(j.debounce, 0) <= j.enqueued_at THEN
            j.enqueued_at := q.now;
            j.ready_at := q.now;
        END IF;
        IF j.callbacks IS NOT NULL THEN
            q.has_callbacks := 1;
        END IF;
        IF j.key_name IS NOT NULL THEN
            IF j.sequence_id = ANY(used_keys) OR @merged_into(q, j.id) IS NOT NULL THEN
                q := @admit_keyed(@place(q, unplaced), j);
                unplaced := NULL;
                used_keys := array_append(used_keys, j.sequence_id);
                CONTINUE;
            END IF;
            used_keys := array_append(used_keys, j.sequence_id);
            j.ready_at := @due_by_key(j, j, NULL);
        END IF;
        unplaced := array_append(unplaced, j);
    END LOOP;
    RETURN @place(q, unplaced);
END $$;
