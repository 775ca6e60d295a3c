-- Renews the locks with these `ids` and `tokens` for `lease`, without waiting for anyone.
--
-- Answers for each: 'held'; 'lost'; or, if its row was locked, 'busy' or 'lost and busy'.
CREATE PROCEDURE @extend({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    ids text[] := @texts_in(request -> 'ids');
    tokens text[] := @texts_in(request -> 'tokens');
    until int8 := {now} + (request ->> 'lease')::int8;
    q @queue;
    leases record;
    renewed int8[];
BEGIN
    CALL @begin();
    SELECT array_agg(job.seq) AS seqs, array_agg(revoked.tid) AS revoked_tids,
        MAX(COALESCE(job.locked_until, revoked.locked_until)) AS latest
    INTO leases
    FROM unnest(ids, tokens) AS lock (id, token)
    LEFT JOIN LATERAL (
        SELECT seq, locked_until FROM {jobs}
        WHERE id = lock.id AND queue_key = in_key AND locked_by = lock.token LIMIT 1
    ) AS job ON true
    LEFT JOIN LATERAL (
        SELECT ctid AS tid, locked_until FROM {revoked} WHERE job.seq IS NULL
            AND queue_key = in_key AND id = lock.id AND locked_by = lock.token LIMIT 1
    ) AS revoked ON true;
    IF leases.latest > until THEN
        -- Bringing an expiry forward changes the queue's deadline, so it takes the queue's lock.
        q := @lock_queue(in_key, in_name, in_floor, true);
        until := q.now + (request ->> 'lease')::int8;
        q.next_expiry := LEAST(q.next_expiry, until);
    END IF;

    -- Without that lock, a renewal that a later one has overtaken must not shorten its lease.
    WITH won AS (
        UPDATE {jobs}
        SET locked_until = GREATEST(until, CASE WHEN q.queue_key IS NULL THEN locked_until END)
        WHERE seq = ANY(ARRAY(
            SELECT seq FROM {jobs} WHERE seq = ANY(leases.seqs)
                AND locked_by = tokens[array_position(leases.seqs, seq)] FOR UPDATE SKIP LOCKED
        ))
        RETURNING seq
    )
    SELECT ARRAY(TABLE won) INTO renewed;
    answer := '[]';
    FOR n IN 1 .. cardinality(ids) LOOP
        IF leases.revoked_tids[n] IS NOT NULL THEN
            UPDATE {revoked}
            SET locked_until = GREATEST(until, CASE WHEN q.queue_key IS NULL THEN locked_until END)
            WHERE ctid = (
                SELECT ctid FROM {revoked}
                WHERE ctid = leases.revoked_tids[n] FOR UPDATE SKIP LOCKED
            );
        END IF;
        answer := answer || to_jsonb(CASE WHEN leases.seqs[n] = ANY(renewed) THEN 'held'
            WHEN leases.seqs[n] IS NOT NULL THEN 'busy'
            WHEN leases.revoked_tids[n] IS NOT NULL AND NOT FOUND THEN 'lost and busy'
            ELSE 'lost' END);
    END LOOP;
    IF q.queue_key IS NULL THEN
        CALL @flush(level);
    ELSE
        CALL @commit(level, q, notices);
    END IF;
END $$;
