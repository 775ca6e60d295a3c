-- Records the blob as the progress of the job `id`, and answers whether `token` holds its lock.
CREATE PROCEDURE @progress({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY[request ->> 'id'];
    watch int8;
BEGIN
    CALL @begin();
    UPDATE {jobs} SET progress = blobs[1]
    WHERE id = names[1] AND queue_key = in_key AND locked_by = request ->> 'token'
    RETURNING watched INTO watch;
    answer := to_jsonb(FOUND);
    IF watch = 2 THEN
        PERFORM @log_change(in_key, names);
    END IF;
    CALL @flush(level);
    IF watch = 2 THEN
        CALL @notify_watchers(in_key, names, notices);
    END IF;
END $$;
