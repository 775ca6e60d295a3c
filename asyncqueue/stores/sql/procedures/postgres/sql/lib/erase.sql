-- Deleting the rows of jobs, and their journals.

-- The caller sees to counts, lanes, sequences and callbacks.
CREATE FUNCTION @erase(q @queue, seqs int8[]) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    gone record;
BEGIN
    WITH deleted AS (
        DELETE FROM {jobs} WHERE seq = ANY(seqs) RETURNING seq, id, watched, last_order
    )
    SELECT array_agg(id) FILTER (WHERE watched IS NOT NULL) AS watched,
        array_agg(seq) FILTER (WHERE last_order IS NOT NULL) AS journals
    INTO gone FROM deleted;
    q.changed_ids := q.changed_ids || gone.watched;
    IF gone.journals IS NOT NULL THEN
        PERFORM @drop_journals(q.queue_key, gone.journals);
    END IF;
    RETURN q;
END $$;

-- Deletes those of these jobs that have outlived their retention. Callbacks aren't told.
CREATE FUNCTION @erase_outlived(q @queue, ids text[]) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    outlived record;
BEGIN
    ids := array_remove(ids, NULL);
    IF cardinality(ids) = 0 THEN
        RETURN q;
    END IF;
    SELECT array_agg(seq) AS seqs, count(*) FILTER (WHERE state = 'completed') AS completed,
        count(*) FILTER (WHERE state = 'failed') AS failed,
        count(*) FILTER (WHERE state = 'cancelled') AS cancelled
    INTO outlived FROM {jobs}
    WHERE id = ANY(ids) AND queue_key = q.queue_key AND COALESCE(keep_until, {NEVER}) <= q.now;
    q.completed := GREATEST(0, q.completed - outlived.completed);
    q.failed := GREATEST(0, q.failed - outlived.failed);
    q.cancelled := GREATEST(0, q.cancelled - outlived.cancelled);
    RETURN @erase(q, outlived.seqs);
END $$;

-- Short journals go at once. The entries of the others are left to `reclaim_entries`.
CREATE FUNCTION @drop_journals(in_key int8, seqs int8[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    short int8[] := ARRAY(
        SELECT job_seq FROM (
            SELECT job_seq, MAX(reclaim_in) AS reclaim_in,
                sum(sum(last_number - trimmed)) OVER (ORDER BY sum(last_number - trimmed), job_seq)
                    AS so_far
            FROM {topics} WHERE job_seq = ANY(seqs) GROUP BY job_seq
        ) AS sizes
        WHERE reclaim_in IS NULL AND so_far <= {AT_ONCE}
    );
BEGIN
    DELETE FROM {entries} WHERE job_seq = ANY(short) AND number IS NOT NULL;
    DELETE FROM {topics} WHERE job_seq = ANY(short);
    UPDATE {topics} SET base = last_number, trimmed = last_number, added_at = 0, reclaim_in = in_key
    WHERE job_seq = ANY(seqs);
END $$;

-- Deletes a batch of dead entries, and says whether there were any. It needs no queue's lock.
CREATE FUNCTION @reclaim_entries(in_key int8) RETURNS bool LANGUAGE plpgsql AS $$
DECLARE
    dead record;
    room int8 := {AT_ONCE};
    deleted int8;
BEGIN
    FOR dead IN
        SELECT job_seq, topic, trimmed, base = last_number AS is_removed FROM {topics}
        WHERE reclaim_in = in_key ORDER BY reclaim_in LIMIT {BATCH} FOR UPDATE SKIP LOCKED
    LOOP
        DELETE FROM {entries} WHERE seq = ANY(ARRAY(
            SELECT seq FROM {entries} WHERE job_seq = dead.job_seq AND topic = dead.topic
                AND number <= dead.trimmed ORDER BY number LIMIT room
        ));
        GET DIAGNOSTICS deleted = ROW_COUNT;
        room := room - deleted;
        EXIT WHEN room = 0;
        IF dead.is_removed THEN
            DELETE FROM {topics} WHERE job_seq = dead.job_seq AND topic = dead.topic;
        ELSE
            UPDATE {topics} SET reclaim_in = NULL
            WHERE job_seq = dead.job_seq AND topic = dead.topic;
        END IF;
    END LOOP;
    RETURN FOUND;
END $$;
