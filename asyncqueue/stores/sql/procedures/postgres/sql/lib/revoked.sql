-- Revoked locks: those of jobs that were stopped while their handlers may still be running.

CREATE FUNCTION @revoke_lock(q @queue, j @job) RETURNS @queue LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO {revoked} (queue_key, id, locked_by, grp, sequence_id, in_batch, locked_until)
    VALUES (q.queue_key, j.id, j.locked_by, j.grp, j.sequence_id, j.in_batch, j.locked_until)
    ON CONFLICT DO NOTHING;
    q.revoked_locks := q.revoked_locks + FOUND::int;
    q.next_expiry := LEAST(q.next_expiry, j.locked_until);
    q.losing_workers := array_append(q.losing_workers, split_part(j.locked_by, ':', 1));
    RETURN q;
END $$;

-- Ends a revoked lock, if there is one, and releases the jobs that waited for it.
CREATE FUNCTION @end_revoked_lock(q @queue, in_id text, in_token text) RETURNS @queue
LANGUAGE plpgsql AS $$
DECLARE
    ended record;
    j @job;
BEGIN
    DELETE FROM {revoked} WHERE queue_key = q.queue_key AND id = in_id AND locked_by = in_token
    RETURNING grp, sequence_id INTO ended;
    IF NOT FOUND THEN
        RETURN q;
    END IF;
    q.revoked_locks := GREATEST(0, q.revoked_locks - 1);
    q.freed_groups := array_append(q.freed_groups, ended.grp);
    j := @find_job(q.queue_key, in_id);
    q.released_ids := q.released_ids || ARRAY(
        SELECT job FROM {sequences}
        WHERE id = ANY(ARRAY[ended.sequence_id, j.sequence_id]) AND queue_key = q.queue_key
        UNION SELECT j.id WHERE j.turn IS NULL
    );
    RETURN q;
END $$;

-- What a revoked lock shares with this job, if that keeps the job from starting.
CREATE FUNCTION @revoked_in_the_way(in_key int8, j @job) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT CASE WHEN j.turn IS NOT NULL AND bool_or(sequence_id = j.sequence_id)
            THEN CASE WHEN j.key_name IS NULL THEN 'sequence' ELSE 'key' END
            WHEN bool_or(id = j.id) THEN 'id' END
        FROM {revoked} WHERE queue_key = in_key
    );
END $$;
