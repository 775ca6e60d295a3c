-- Does the `action` to those of `ids` that it fits, and answers how many those were. The request
-- has the arguments of `Store.change`.
CREATE PROCEDURE @change({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    ids text[] := @without_repeats(@texts_in(request -> 'ids'));
    q @queue;
    chosen record;
BEGIN
    CALL @begin();
    q := @lock_queue(in_key, in_name, in_floor, false);
    -- A job that is far back in the inbox has to be admitted first.
    WHILE q.inbox_pending AND 'new' IN (SELECT state FROM unnest(@find_jobs(in_key, ids))) LOOP
        CALL @commit(NULL, q, notices);
        CALL @begin();
        q := @lock_queue(in_key, in_name, in_floor, false);
    END LOOP;
    answer := CASE WHEN q.queue_key IS NULL THEN '0' ELSE @answer_to(q, request ->> 'request') END;
    IF answer IS NULL THEN
        chosen := @choose(q, ids, request);
        q := @act(chosen.q, chosen.ids, request, blobs);
        answer := cardinality(chosen.ids);
        IF request ? 'request' THEN
            PERFORM @write_receipt(q, 'request', request ->> 'request', answer::text);
        END IF;
    END IF;
    CALL @commit(level, q, notices);
END $$;

CREATE FUNCTION @choose(INOUT q @queue, INOUT ids text[], request jsonb) LANGUAGE plpgsql AS $$
DECLARE
    action text := request ->> 'action';
    jobs @job[] := @find_jobs(q.queue_key, ids);
    j @job;
    concluded record;
    undecided text[];
    used_keys text[] := '{}';
BEGIN
    IF EXISTS (SELECT FROM unnest(jobs) WHERE tx_lock IS NOT NULL OR state = 'new') THEN
        -- A job may have come into the inbox since the queue was locked.
        q := @admit_batch(q);
        FOREACH j IN ARRAY jobs LOOP
            CONTINUE WHEN j.tx_lock IS NULL;
            j.still_running := true;
            concluded := @conclude(q, j);
            q := concluded.q;
            undecided :=
                array_append(undecided, CASE WHEN concluded.verdict = 'open' THEN j.id END);
        END LOOP;
        q := @follow_through(q);
        jobs := @find_jobs(q.queue_key, ids);
    END IF;
    ids := '{}';
    FOREACH j IN ARRAY jobs LOOP
        CONTINUE WHEN j.seq IS NULL OR j.state = 'new' OR j.state <> request ->> 'only'
            OR COALESCE(j.owner, '') <> request ->> 'owner'
            OR COALESCE(j.task, '') <> request ->> 'task'
            OR j.since > (request ->> 'before')::int8
            OR NOT CASE action
                WHEN 'cancel' THEN j.state NOT IN ({FINISHED})
                WHEN 'skip' THEN j.state = 'failed' AND j.turn IS NOT NULL
                WHEN 'retry' THEN j.state IN ('failed', 'cancelled')
                    OR (j.state = 'scheduled' AND j.old_behind IS NULL)
                    OR (j.state = 'completed' AND request ? 'only')
                ELSE true END;
        IF j.id = ANY(undecided) THEN
            RAISE lock_not_available USING MESSAGE = 'an open transaction may yet complete the job';
        END IF;
        IF action = 'retry' AND j.key_name IS NOT NULL AND j.state <> 'scheduled' THEN
            -- It would become its key's pending job, and a key has only one.
            CONTINUE WHEN j.sequence_id = ANY(used_keys)
                OR ((@key_jobs(q, j.sequence_id)).pending).seq IS NOT NULL;
            used_keys := array_append(used_keys, j.sequence_id);
        END IF;
        ids := array_append(ids, j.id);
    END LOOP;
END $$;

CREATE FUNCTION @act(q @queue, ids text[], request jsonb, blobs bytea[]) RETURNS @queue
LANGUAGE plpgsql AS $$
DECLARE
    action text := request ->> 'action';
    j @job;
    jobs @job[];
BEGIN
    IF cardinality(ids) = 0 THEN
        RETURN q;
    ELSIF request ? 'journal' THEN
        q := (@write_and_wake(q, (
            SELECT COALESCE(jsonb_agg(write), '[]')
            FROM jsonb_array_elements(request -> 'journal') AS write
            WHERE write ->> 'job' = ANY(ids)
        ), blobs)).q;
    END IF;
    IF action = 'skip' THEN
        RETURN @skip(q, ids);
    ELSIF action = 'retry' THEN
        RETURN @retry(q, ids);
    END IF;
    FOREACH j IN ARRAY @find_jobs(q.queue_key, ids) LOOP
        j.state := CASE action WHEN 'cancel' THEN 'cancelled' ELSE 'deleted' END;
        j.keep := request ->> 'keep';
        j.still_running := true;
        j.requeued_by := NULL;
        j.passed_at := NULL;
        jobs := array_append(jobs, j);
    END LOOP;
    RETURN @save(q, jobs);
END $$;

CREATE FUNCTION @retry(q @queue, ids text[]) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    j @job;
    jobs @job[];
BEGIN
    UPDATE {jobs} SET progress = NULL, note = NULL, result = NULL, started_at = NULL, attempts = 0,
        superseded_by = NULL, start_by = NULL, keep_later = NULL
    WHERE id = ANY(ids) AND queue_key = q.queue_key AND state IN ({FINISHED});
    FOREACH j IN ARRAY @find_jobs(q.queue_key, ids) LOOP
        j.ready_at := q.now;
        jobs := array_append(jobs, j);
    END LOOP;
    RETURN @place(q, jobs);
END $$;

CREATE FUNCTION @skip(q @queue, ids text[]) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    jobs @job[] := @find_jobs(q.queue_key, ids);
    j @job;
    leaving @member[];
BEGIN
    FOREACH j IN ARRAY jobs LOOP
        q := @set_blocked(q, j, NULL);
        leaving := array_append(leaving, @member_of(j));
    END LOOP;
    UPDATE {jobs} SET keep_until = q.now + NULLIF(keep_later, {NEVER}), keep_later = NULL,
        turn = NULL
    WHERE id = ANY(ids) AND queue_key = q.queue_key;
    RETURN @leave_sequences(q, leaving);
END $$;
