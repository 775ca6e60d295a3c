-- Callbacks, which a job keeps as a JSON array of strings, and their endings.

CREATE FUNCTION @callbacks_in(packed bytea) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT jsonb_array_elements_text(convert_from(packed, 'UTF8')::jsonb));
END $$;

CREATE FUNCTION @with_callbacks(packed bytea, added text[]) RETURNS bytea LANGUAGE plpgsql AS $$
BEGIN
    RETURN convert_to(to_json(@without_repeats(@callbacks_in(packed) || added))::text, 'UTF8');
END $$;

-- Gives each job its callback. One that has finished or gone gets an ending at once.
CREATE FUNCTION @give_callbacks(q @queue, ids text[], added text[]) RETURNS @queue
LANGUAGE plpgsql AS $$
DECLARE
    unfinished text[];
    ended record;
BEGIN
    WITH given AS (
        UPDATE {jobs} AS stored SET callbacks = @with_callbacks(callbacks, ARRAY(
            SELECT added[place] FROM unnest(array_positions(ids, stored.id)) AS place
        ))
        WHERE id = ANY(ids) AND queue_key = q.queue_key RETURNING id, state
    )
    SELECT ARRAY(SELECT id FROM given WHERE state NOT IN ({FINISHED})) INTO unfinished;
    q.has_callbacks := 1;
    SELECT array_agg(id) AS ids, array_agg(callback) AS callbacks INTO ended
    FROM unnest(ids, added) AS pair (id, callback) WHERE id <> ALL(unfinished);
    RETURN CASE WHEN ended.ids IS NULL THEN q ELSE @post_endings(q, ended.ids, ended.callbacks) END;
END $$;

CREATE FUNCTION @post_endings_of(q @queue, jobs @job[]) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    owed record;
BEGIN
    SELECT array_agg(id) AS ids, array_agg(callback) AS callbacks INTO owed
    FROM unnest(jobs),
        jsonb_array_elements_text(convert_from(callbacks, 'UTF8')::jsonb) AS callback;
    RETURN CASE WHEN owed.ids IS NULL THEN q ELSE @post_endings(q, owed.ids, owed.callbacks) END;
END $$;

-- Posts an ending for each job and callback, from the job as it is stored now.
CREATE FUNCTION @post_endings(q @queue, ids text[], owed text[]) RETURNS @queue
LANGUAGE plpgsql AS $$
BEGIN
    -- The tick alone would start again in a queue that was removed.
    INSERT INTO {outbox} (queue_key, id, state, job, error, callback, result)
    SELECT q.queue_key,
        lpad(to_hex(q.now), 12, '0') || lpad(to_hex(q.tick + pair.place * {STRIDE}), 16, '0'),
        COALESCE(stored.state, 'deleted'), pair.id,
        CASE WHEN stored.state IN ('failed', 'cancelled') THEN @last_failure(stored.errors) END,
        convert_to(pair.callback, 'UTF8'),
        COALESCE(CASE WHEN stored.state = 'completed' THEN stored.result END, '')
    FROM unnest(ids, owed) WITH ORDINALITY AS pair (id, callback, place)
    LEFT JOIN LATERAL (
        SELECT state, errors, result FROM {jobs}
        WHERE id = pair.id AND queue_key = q.queue_key LIMIT 1
    ) AS stored ON true;
    q.tick := q.tick + cardinality(ids) * {STRIDE};
    q.has_callbacks := 1;
    q.outbox := 1;
    q.posted := true;
    RETURN q;
END $$;
