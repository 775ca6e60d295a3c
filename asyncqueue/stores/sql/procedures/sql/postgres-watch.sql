-- Marks unfinished jobs as watched. The queue's lock keeps an exchange from missing the mark.
(in_key int8, in_ids text[], in_level int8, INOUT out_marked bool DEFAULT false)
LANGUAGE plpgsql AS $procedure$
BEGIN
    -- The marks needn't reach the disk: after a restart, every watcher reads its jobs again.
    {BEGIN};
    PERFORM FROM {queues} WHERE queue_key = in_key FOR UPDATE;
    out_marked := FOUND;
    IF out_marked THEN
        UPDATE {jobs} SET watched = in_level
        WHERE id = ANY(in_ids) AND queue_key = in_key AND COALESCE(watched, 0) < in_level
            AND state NOT IN ('completed', 'failed', 'cancelled');
    END IF;
    COMMIT;
END
$procedure$
