-- Sets one `layer` of limits to the blob, or clears it if there is none.
CREATE PROCEDURE @set_limits({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    before @queue;
    q @queue;
BEGIN
    CALL @begin();
    before := @lock_queue(in_key, in_name, in_floor, true);
    q := @follow_through(before);
    IF request ->> 'layer' = 'declared' THEN
        q.declared_limits := blobs[1];
    ELSE
        q.override_limits := blobs[1];
    END IF;
    q := @read_limits(q);
    IF (q.group_max_active, q.group_rate_count, q.group_rate_period) IS DISTINCT FROM
        (before.group_max_active, before.group_rate_count, before.group_rate_period)
    THEN
        PERFORM @reopen_lanes(q, {NEVER});
    END IF;
    q.wake := true;
    CALL @commit(level, q, notices);
END $$;
