-- Pauses a queue, perhaps for a `duration`, or resumes it unless `paused` is set.
CREATE PROCEDURE @set_paused({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    q @queue;
BEGIN
    CALL @begin();
    q := @lock_queue(in_key, in_name, in_floor, true);
    q.paused := (request ? 'paused' AND NOT request ? 'duration')::int;
    q.paused_until := COALESCE(q.now + (request ->> 'duration')::int8, 0);
    IF NOT request ? 'paused' THEN
        q.held_until := 0;
    END IF;
    q.wake := true;
    CALL @commit(level, q, notices);
END $$;
