-- Adding jobs. Each is a JSON object that encoding.py has made; its `meta` is the request's blob
-- with the number `blob`, and its payload the next one.

-- Puts in the inbox the first job of each id that is new, and returns how many those are.
CREATE FUNCTION @insert_jobs(in_key int8, in_name text, clock int8, jobs jsonb, blobs bytea[])
RETURNS int8 LANGUAGE plpgsql AS $$
DECLARE
    inserted int8;
BEGIN
    INSERT INTO {jobs} (
        queue_key, queue, state, attempts, enqueued_at, ready_at, id, task, tier, grp, meta,
        payload,
        arrival, start_by, key_name, debounce, max_wait, throttle, sequence_name, owner, callbacks
    )
    SELECT in_key, in_name, 'new', 0, clock, GREATEST(clock + COALESCE(delay, 0), at),
        id, task, COALESCE(tier, 0), COALESCE(grp, ''), blobs[blob], blobs[blob + 1],
        CASE WHEN num_nonnulls(key, sequence, callback, expires_in, expires_at) > 0
            THEN {WITH_FEATURES} END,
        COALESCE(clock + expires_in, expires_at), key, debounce, max_wait, throttle, sequence,
        owner,
        convert_to('[' || to_json(callback) || ']', 'UTF8')
    FROM jsonb_to_recordset(jobs) AS j (
        id text, task text, blob int, tier int8, grp text, delay int8, at int8, expires_in int8,
        expires_at int8, key text, debounce int8, max_wait int8, throttle int8, sequence text,
        owner text, callback text
    )
    ON CONFLICT (id, queue_key) DO NOTHING;
    GET DIAGNOSTICS inserted = ROW_COUNT;
    RETURN inserted;
END $$;

-- Adds and admits jobs. Each answer is true, false, {"task": ...} if the id is another task's, or
-- the id of the job that this one was merged into.
CREATE FUNCTION @add_locked(INOUT q @queue, jobs jsonb, blobs bytea[], OUT answers jsonb)
LANGUAGE plpgsql AS $$
DECLARE
    inserted int8;
    has_keys bool := jsonb_path_exists(jobs, '$[*].key');
    is_ordered bool := has_keys OR jsonb_path_exists(jobs, '$[*].sequence');
BEGIN
    q := @follow_through(q);
    -- A job that has outlived its retention counts as absent, unless this is its replay.
    q := @erase_outlived(q, ARRAY(
        SELECT (
            SELECT id FROM {jobs} WHERE id = j.id AND queue_key = q.queue_key
                AND COALESCE(keep_until, {NEVER}) <= q.now
                AND (task <> j.task OR COALESCE(first_meta, meta, '') <> blobs[j.blob])
        )
        FROM (
            SELECT DISTINCT ON (id) * FROM jsonb_to_recordset(jobs)
                AS j (id text, task text, blob int)
            ORDER BY id, blob
        ) AS j
    ));
    -- Waiting for a caller's open transaction, with the queue locked, would stop its workers.
    PERFORM @set_nowait(true);
    inserted := @insert_jobs(q.queue_key, q.name, q.now, jobs, blobs);
    PERFORM @set_nowait(false);
    IF inserted = jsonb_array_length(jobs) THEN
        answers := to_jsonb(array_fill(true, ARRAY[inserted::int]));
    ELSE
        DECLARE
            met record := @meet_existing(q, jobs, blobs);
        BEGIN
            q := met.q;
            answers := met.answers;
        END;
    END IF;
    q.wake := q.wake OR inserted > 0;
    -- Admitting a keyed job tells whether it is merged. Admitting a job of a sequence puts it
    -- before those of callers' transactions that are still open.
    LOOP
        q := @admit_batch(q);
        EXIT WHEN NOT (is_ordered AND q.inbox_pending);
    END LOOP;
    IF has_keys THEN
        SELECT jsonb_agg(COALESCE(
            CASE WHEN j ? 'key' AND jsonb_typeof(answer) = 'boolean' AND (
                SELECT true FROM {jobs} WHERE id = j ->> 'id' AND queue_key = q.queue_key
            ) IS NULL THEN to_jsonb(@merged_into(q, j ->> 'id')) END,
            answer
        )) INTO answers
        FROM ROWS FROM (jsonb_array_elements(jobs), jsonb_array_elements(answers))
            AS pair (j, answer);
    END IF;
END $$;

-- Compares each job with the one that has its id, which may be itself, and gives that its callback.
CREATE FUNCTION @meet_existing(INOUT q @queue, jobs jsonb, blobs bytea[], OUT answers jsonb)
LANGUAGE plpgsql AS $$
DECLARE
    met record;
BEGIN
    SELECT jsonb_agg(CASE WHEN stored.task <> j.task THEN jsonb_build_object('task', stored.task)
            ELSE to_jsonb(COALESCE(stored.meta = blobs[j.blob], false)) END) AS answers,
        array_agg(j.id) FILTER (WHERE stored.task = j.task AND j.callback IS NOT NULL) AS ids,
        array_agg(j.callback) FILTER (WHERE stored.task = j.task AND j.callback IS NOT NULL)
            AS callbacks,
        array_agg(j.id) FILTER (WHERE stored.task = j.task
            AND stored.owner <> COALESCE(j.owner, ''))
            AS shared
    INTO met
    FROM jsonb_to_recordset(jobs) AS j (id text, task text, blob int, owner text, callback text)
    LEFT JOIN LATERAL (
        SELECT task, COALESCE(first_meta, meta, '') AS meta, owner FROM {jobs}
        WHERE id = j.id AND queue_key = q.queue_key LIMIT 1
    ) AS stored ON true;
    answers := met.answers;
    q := @share(q, met.shared, met.ids, met.callbacks);
END $$;

-- Takes away the owners of the `shared` jobs, and gives each of `ids` its callback.
CREATE FUNCTION @share(q @queue, shared text[], ids text[], callbacks text[]) RETURNS @queue
LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(shared) > 0 THEN
        UPDATE {jobs} SET owner = NULL WHERE id = ANY(shared) AND queue_key = q.queue_key;
    END IF;
    RETURN CASE WHEN cardinality(ids) > 0 THEN @give_callbacks(q, ids, callbacks) ELSE q END;
END $$;
