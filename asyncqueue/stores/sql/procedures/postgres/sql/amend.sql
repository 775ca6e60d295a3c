-- Applies each of the `amendments` whose token holds its job's lock, and answers which did.
CREATE PROCEDURE @amend({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    q @queue;
    given record;
BEGIN
    CALL @begin();
    answer := '[]';
    q := @lock_queue(in_key, in_name, in_floor, false);
    FOR given IN
        SELECT * FROM jsonb_to_recordset(request -> 'amendments')
            AS amendment (id text, token text, note text, attempts int8, payload int, spent text[])
    LOOP
        UPDATE {jobs} SET note = COALESCE(convert_to(given.note, 'UTF8'), note),
            attempts = COALESCE(given.attempts, attempts),
            payload = COALESCE(blobs[given.payload], payload),
            callbacks = CASE WHEN given.spent IS NULL THEN callbacks ELSE (
                SELECT convert_to(json_agg(callback)::text, 'UTF8')
                FROM unnest(@callbacks_in(callbacks)) AS callback WHERE callback <> ALL(given.spent)
            ) END
        WHERE id = given.id AND queue_key = in_key AND locked_by = given.token;
        answer := answer || to_jsonb(FOUND);
    END LOOP;
    CALL @commit(level, q, notices);
END $$;
