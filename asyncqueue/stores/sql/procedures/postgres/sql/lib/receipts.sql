-- What requests were answered, so that a repeat gets the same answer. See verbs/receipts.py.
--
-- COALESCE keeps the planner off the index of times.

CREATE FUNCTION @write_receipt(q @queue, in_kind text, in_id text, in_answer text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO {receipts} (id, queue_key, kind, answer, keep_until)
    VALUES (in_id, q.queue_key, in_kind, in_answer, q.now + {REPEAT_TIME})
    ON CONFLICT (id, queue_key, kind)
    DO UPDATE SET answer = excluded.answer, keep_until = excluded.keep_until;
END $$;

CREATE FUNCTION @merged_into(q @queue, in_id text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT answer FROM {receipts} WHERE id = in_id AND queue_key = q.queue_key
            AND (kind = 'alias' OR (kind = 'merged' AND COALESCE(keep_until, 0) > q.now))
        LIMIT 1
    );
END $$;

CREATE FUNCTION @answer_to(q @queue, request text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT answer FROM {receipts} WHERE id = request AND queue_key = q.queue_key
            AND kind = 'request' AND COALESCE(keep_until, 0) > q.now
    );
END $$;
