-- Deletes up to `limit` jobs that outlived their retention, and stale bookkeeping. Answers how many
-- jobs those were.
CREATE PROCEDURE @prune({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    q @queue;
    ids text[] := '{}';
BEGIN
    CALL @begin();
    q := @lock_queue(in_key, in_name, in_floor, false);
    IF q.queue_key IS NOT NULL THEN
        ids := ARRAY(
            SELECT id FROM {jobs} WHERE queue_key = in_key AND keep_until <= q.now
            ORDER BY keep_until LIMIT (request ->> 'limit')::int8
        );
        q := @erase_outlived(q, ids);
        IF q.next_expiry <= q.now THEN
            q := (@expire_batch(q, false)).q;
        END IF;
        PERFORM @prune_bookkeeping(q), @forget_workers(q);
    END IF;
    answer := cardinality(ids);
    CALL @commit(level, q, notices);
    FOR round IN 1 .. {RECLAIM_ROUNDS} LOOP
        CALL @begin();
        EXIT WHEN NOT @reclaim_entries(in_key);
        COMMIT;
    END LOOP;
    COMMIT;
END $$;

-- Several batches of each kind, because callers come back at once only while there are jobs to
-- prune.
CREATE FUNCTION @prune_bookkeeping(q @queue) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lapsed tid[];
BEGIN
    DELETE FROM {groups} WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM {groups} WHERE queue_key = q.queue_key AND keep_until <= q.now
        ORDER BY keep_until LIMIT {MOST_LAPSED}
    ));
    DELETE FROM {sequences} WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM {sequences} WHERE queue_key = q.queue_key AND keep_until <= q.now
        ORDER BY keep_until LIMIT {MOST_LAPSED}
    ));
    lapsed := ARRAY(
        SELECT ctid FROM {receipts} WHERE queue_key = q.queue_key AND keep_until <= q.now
        ORDER BY keep_until LIMIT {MOST_LAPSED}
    );
    -- An alias lasts for as long as the job that it leads to.
    UPDATE {receipts} AS receipt SET keep_until = q.now + {RENEWAL}
    WHERE ctid = ANY(lapsed) AND kind = 'alias'
        AND (SELECT true FROM {jobs} WHERE id = receipt.answer AND queue_key = q.queue_key);
    DELETE FROM {receipts} WHERE ctid = ANY(lapsed) AND COALESCE(keep_until, 0) <= q.now;
END $$;

CREATE FUNCTION @needs_pruning(q @queue) RETURNS bool LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM {jobs} WHERE queue_key = q.queue_key AND keep_until <= q.now)
        OR EXISTS (SELECT FROM {groups} WHERE queue_key = q.queue_key AND keep_until <= q.now)
        OR EXISTS (SELECT FROM {sequences} WHERE queue_key = q.queue_key AND keep_until <= q.now)
        OR EXISTS (SELECT FROM {receipts} WHERE queue_key = q.queue_key AND keep_until <= q.now)
        OR EXISTS (SELECT FROM {topics} WHERE reclaim_in = q.queue_key);
END $$;
