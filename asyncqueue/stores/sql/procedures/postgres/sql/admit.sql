-- Admits a batch of the inbox, and of the staged entries. Answers whether more is left.
CREATE PROCEDURE @admit({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    q @queue;
BEGIN
    CALL @begin();
    q := @lock_queue(in_key, in_name, in_floor, true);
    answer := to_jsonb(q.inbox_pending);
    CALL @commit(NULL, q, notices);
END $$;
