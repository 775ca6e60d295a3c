-- Records that the unfinished jobs among `ids` are watched, at `level` at least.
CREATE PROCEDURE @watch({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    q @queue;
BEGIN
    CALL @begin();
    q := @lock_queue(in_key, in_name, in_floor, false);
    PERFORM @mark_watched(in_key, @texts_in(request -> 'ids'), (request ->> 'level')::int8);
    -- This needn't reach the disk: after a restart, every watcher reads its jobs again.
    CALL @commit(NULL, q, notices);
END $$;

-- The queue's lock keeps an exchange from missing this.
CREATE FUNCTION @mark_watched(in_key int8, ids text[], watch int8) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE {jobs} SET watched = watch
    WHERE id = ANY(ids) AND queue_key = in_key AND COALESCE(watched, 0) < watch
        AND state NOT IN ({FINISHED});
END $$;
