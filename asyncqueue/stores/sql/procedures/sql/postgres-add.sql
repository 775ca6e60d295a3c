-- Puts jobs in a queue's inbox, and wakes a worker. The arrays have an item for each job.
(
    in_key int8, in_floor int8, in_queue text,
    -- The fields of `NewRow`.
    in_ids text[], in_tasks text[], in_tiers int8[], in_groups text[], in_metas bytea[],
    in_payloads bytea[], in_extras bytea[], in_delays int8[], in_times int8[],
    -- The names of the jobs' keys; null if none has one.
    in_keys text[],
    INOUT out_added bool DEFAULT false
) LANGUAGE plpgsql AS $procedure$
DECLARE
    clock int8 := {now};
    inserted int8;
    told int8;
BEGIN
    -- An id that an open transaction holds is waited for by the client, between tries.
    {BEGIN_NOWAIT};
    INSERT INTO {jobs} (
        queue_key, queue, state, attempts, enqueued_at, ready_at,
        id, task, tier, grp, meta, payload, extras
    )
    SELECT in_key, in_queue, 'new', 0, clock, GREATEST(clock + job.delay, job.at),
        job.id, job.task, job.tier, job.grp, job.meta, job.payload, job.extras
    FROM unnest(
        in_ids, in_tasks, in_tiers, in_groups, in_metas, in_payloads, in_extras, in_delays, in_times
    ) AS job (id, task, tier, grp, meta, payload, extras, delay, at)
    WHERE (SELECT MAX(version) FROM {format}) <= {FORMAT}
        -- The portable verb empties a crowded inbox.
        AND (SELECT true FROM {jobs} WHERE state = 'new' AND queue_key = in_key
            AND {INBOX_KEY} >= in_floor ORDER BY {INBOX_KEY} LIMIT 1 OFFSET {CROWD}) IS NULL
    ON CONFLICT (id, queue_key) DO NOTHING;
    GET DIAGNOSTICS inserted = ROW_COUNT;
    out_added := inserted = cardinality(in_ids);
    IF out_added AND in_keys IS NOT NULL THEN
        INSERT INTO {keys} (queue_key, task, name, pending)
        SELECT in_key, job.task, job.name, job.id
        FROM unnest(in_tasks, in_keys, in_ids) AS job (task, name, id)
        -- An id that has a receipt may belong to an enqueue that was absorbed, and is now resent.
        WHERE job.name IS NOT NULL
            AND NOT EXISTS (SELECT FROM {receipts} WHERE id = ANY(in_ids) AND queue_key = in_key)
        ON CONFLICT DO NOTHING;
        GET DIAGNOSTICS inserted = ROW_COUNT;
        out_added := inserted = cardinality(array_remove(in_keys, NULL));
    END IF;

    IF out_added THEN
        -- Commits that notify take turns on one lock for the whole server. This one holds it only
        -- for a moment, and the worker wakes while the disk is still being written.
        PERFORM set_config('lock_timeout', '{LOCK_WAIT_MS}', true);
        {WAKE} INTO told;
        COMMIT;
    ELSE
        ROLLBACK;
    END IF;
    -- After a rollback too: the job that has the same id may not have reached the disk yet.
    {FLUSH};
END
$procedure$
