-- The function for triggers and other languages. Its name stays the same in every release, so it
-- uses none of a release's own routines.

CREATE OR REPLACE FUNCTION {enqueue}(
    task text, args jsonb DEFAULT '{}', queue text DEFAULT NULL, id text DEFAULT NULL,
    key text DEFAULT NULL, sequence text DEFAULT NULL, group_name text DEFAULT NULL,
    priority int8 DEFAULT NULL, run_at timestamptz DEFAULT NULL
) RETURNS text LANGUAGE plpgsql SECURITY INVOKER AS $$
#variable_conflict use_column
DECLARE
    in_task CONSTANT text := task;
    in_name CONSTANT text := COALESCE(queue, 'default');
    in_id CONSTANT text := COALESCE(id, {NEW_ID});
    in_worker CONSTANT text := '';
    in_payload CONSTANT bytea := convert_to(args::text, 'UTF8');
    -- The nonce tells this enqueue from another with the same id.
    in_meta CONSTANT bytea := convert_to(
        CASE WHEN id IS NULL THEN '' ELSE format('{"nonce":"%s"}', {NEW_ID}) END, 'UTF8'
    );
    clock CONSTANT int8 := {now};
    in_key int8;
    problem text;
    existing record;
    told int8;
BEGIN
    -- No message repeats the arguments, which may be secret.
    SELECT format('%s must be 1 to {MAX_NAME} characters of printable text', what) INTO problem
    FROM unnest(
        ARRAY['task', 'queue', 'id', 'key', 'sequence', 'group_name'],
        ARRAY[COALESCE(in_task, ''), in_name, in_id, key, sequence, group_name]
    ) AS given (what, value)
    WHERE length(value) NOT BETWEEN 1 AND {MAX_NAME} OR value ~ {UNPRINTABLE} LIMIT 1;
    problem := COALESCE(problem, CASE
        WHEN jsonb_typeof(args) IS DISTINCT FROM 'object'
            THEN 'args must be a JSON object, with the names of the task''s parameters'
        WHEN octet_length(in_payload) > {MAX_PAYLOAD}
            THEN 'args is over the limit of {MAX_PAYLOAD} bytes; pass a reference to the data'
        WHEN key IS NOT NULL AND id IS NOT NULL THEN 'give either id or key, not both'
        WHEN key IS NOT NULL AND sequence IS NOT NULL THEN 'give either sequence or key, not both'
        WHEN priority NOT BETWEEN -{MAX_PRIORITY} AND {MAX_PRIORITY}
            THEN 'priority must be from -{MAX_PRIORITY} to {MAX_PRIORITY}'
        WHEN run_at >= '9999-01-01 00:00+00' THEN 'run_at must be before the year 9999' END);
    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'cannot enqueue the job: ' || problem;
    ELSIF (SELECT MAX(version) FROM {format}) > {FORMAT} THEN
        RAISE 'the asyncqueue tables are newer than this function; run: asyncqueue migrate';
    END IF;

    in_key := COALESCE(
        (SELECT queue_key FROM {queuestate} WHERE name = in_name LIMIT 1), {queuekey}(in_name)
    );
    INSERT INTO {jobs} (
        queue_key, queue, state, attempts, enqueued_at, ready_at, id, task, tier, grp, meta,
        payload,
        arrival, key_name, sequence_name
    )
    VALUES (
        in_key, in_name, 'new', 0, clock,
        GREATEST(clock, ceil(round((date_part('epoch', GREATEST(run_at, 'epoch')) * 1e6)) / 1000)),
        in_id, in_task, -COALESCE(priority, 0), COALESCE(group_name, ''), in_meta, in_payload,
        {FROM_CALLER}, key, sequence
    )
    ON CONFLICT (id, queue_key) DO NOTHING;
    IF FOUND THEN
        {WAKE} INTO told;
        RETURN in_id;
    END IF;

    SELECT task, keep_until INTO existing FROM {jobs} WHERE id = in_id AND queue_key = in_key;
    IF NOT FOUND OR existing.keep_until <= clock THEN
        -- Deleting that job takes the queue's lock, which this transaction would keep to its end.
        RAISE serialization_failure USING MESSAGE = format(
            'the id %L is that of a finished job which is about to be pruned; try again', in_id
        );
    ELSIF existing.task <> in_task THEN
        RAISE unique_violation USING MESSAGE = format(
            'the id %L belongs to a job of the task %L; choose another', in_id, existing.task
        );
    END IF;
    {WRITE_TO_THE_LOG};
    RETURN in_id;
END $$;
