-- Applying the entries and completions that were written in callers' transactions.
-- verbs/staged.py explains the protocol.

-- Moves a batch of committed entries to their journals, or else `all_of_them`.
CREATE FUNCTION @apply_staged(q @queue, all_of_them bool) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    batch record;
    written record;
    has_more bool;
BEGIN
    LOOP
        SELECT array_agg(seq) AS seqs, array_agg(data) AS blobs, jsonb_agg(jsonb_build_object(
            'job', job, 'topic', topic, 'id', id, 'blob', place, 'token', locked_by, 'most', most,
            'finished_too', finished_too <> 0, 'unless', unless_topic, 'at', staged_at
        )) AS writes
        INTO batch
        FROM (
            SELECT *, row_number() OVER earlier AS place,
                sum(octet_length(data)) OVER earlier - octet_length(data) AS bytes_before
            FROM {staged} WHERE queue_key = q.queue_key
            WINDOW earlier AS (ORDER BY seq ROWS UNBOUNDED PRECEDING) ORDER BY seq LIMIT {BATCH}
        ) AS oldest
        WHERE bytes_before < {BATCH_BYTES};
        EXIT WHEN batch.seqs IS NULL;
        written := @write_and_wake(q, batch.writes, batch.blobs);
        q := written.q;
        DELETE FROM {staged} WHERE seq = ANY(batch.seqs);
        FOR n IN 1 .. cardinality(batch.seqs) LOOP
            IF written.answers[n] IN ('missing', 'full')
                AND batch.writes -> n - 1 ->> 'token' IS NULL THEN
                q := @keep_undelivered(
                    q, batch.writes -> n - 1 ->> 'job', batch.blobs[n], written.answers[n]
                );
            END IF;
        END LOOP;
        has_more := EXISTS (SELECT FROM {staged} WHERE queue_key = q.queue_key);
        EXIT WHEN NOT (all_of_them AND has_more);
    END LOOP;
    q.inbox_pending := q.inbox_pending OR COALESCE(has_more, false);
    RETURN q;
END $$;

-- Keeps an entry that was refused after its commit as a failed job, until someone deletes it.
CREATE FUNCTION @keep_undelivered(q @queue, target text, data bytea, refusal text) RETURNS @queue
LANGUAGE plpgsql AS $$
DECLARE
    name text := @new_id();
    reason jsonb := {UNDELIVERED_REASONS}::jsonb -> refusal;
    j @job;
BEGIN
    INSERT INTO {jobs} (
        queue_key, queue, state, id, task, tier, grp, attempts, enqueued_at, ready_at, payload
    )
    VALUES (q.queue_key, q.name, 'new', name, {UNDELIVERED_TASK}, 0, '', 0, q.now, q.now, data);
    j := @add_error(@find_job(q.queue_key, name), q.now, jsonb_build_array(
        reason -> 0,
        format('a signal that was sent with tx= to job %L is refused: %s', target, reason ->> 1), ''
    )::text);
    j.state := 'failed';
    RETURN @save(q, ARRAY[j]);
END $$;

CREATE FUNCTION @new_id() RETURNS text LANGUAGE sql AS $$ SELECT {NEW_ID} $$;

-- Applies what an attempt with a `tx_lock` has committed, before its job loses the lock. The
-- verdict is 'open' while the transaction is, and the job must then stay as it is; 'completed' if
-- the job now is; and otherwise null.
CREATE FUNCTION @conclude(INOUT q @queue, j @job, OUT verdict text) LANGUAGE plpgsql AS $$
DECLARE
    completion record;
BEGIN
    IF NOT pg_try_advisory_xact_lock(j.tx_lock) THEN
        verdict := 'open';
        RETURN;
    END IF;
    -- A transaction may have committed since this one began.
    q := @apply_staged(q, true);
    UPDATE {jobs} SET tx_lock = NULL WHERE seq = j.seq;
    DELETE FROM {staged} WHERE tx_lock = j.tx_lock AND topic = '' AND id = ''
    RETURNING data, keep, waited INTO completion;
    IF FOUND THEN
        j.state := 'completed';
        j.result := completion.data;
        j.keep := completion.keep;
        j.note := '';
        q := @save(@count_attempts(q, 1, 0, 0, completion.waited), ARRAY[j]);
        verdict := 'completed';
    END IF;
END $$;
