-- What the store does on its own connection while a caller's transaction stays open.
-- verbs/caller.py explains when.

-- Prunes those of `ids` that have outlived their retention.
CREATE PROCEDURE @free_ids({VERB}) LANGUAGE plpgsql AS $$
BEGIN
    CALL @begin();
    CALL @commit(level, @erase_outlived(
        @lock_queue(in_key, in_name, in_floor, true), @texts_in(request -> 'ids')
    ), notices);
END $$;

-- Takes away the owners of the `shared` jobs, and gives those of `ids` that exist their
-- `callbacks`. Answers which of all these jobs exist.
CREATE PROCEDURE @share_jobs({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    shared text[] := @texts_in(request -> 'shared');
    ids text[] := @texts_in(request -> 'ids');
    existing text[];
    given record;
    q @queue;
BEGIN
    CALL @begin();
    q := @lock_queue(in_key, in_name, in_floor, true);
    existing := ARRAY(SELECT id FROM {jobs} WHERE id = ANY(shared || ids) AND queue_key = in_key);
    SELECT array_agg(id) AS ids, array_agg(callback) AS callbacks INTO given
    FROM unnest(ids, @texts_in(request -> 'callbacks')) AS pair (id, callback)
    WHERE id = ANY(existing);
    answer := to_jsonb(existing);
    CALL @commit(level, @share(q, shared, given.ids, given.callbacks), notices);
END $$;

-- Answers what the one of `writes` would be answered. If it is allowed, its job gets the `tx_lock`.
CREATE PROCEDURE @allow_append({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    q @queue;
    word text;
BEGIN
    CALL @begin();
    q := @lock_queue(in_key, in_name, in_floor, false);
    IF q.inbox_pending THEN
        q := @apply_staged(q, true);
    END IF;
    word := (@write_journals(in_key, request -> 'writes', blobs, true, true)).answers[1];
    UPDATE {jobs} SET tx_lock = (request ->> 'tx_lock')::int8
    WHERE word = 'added' AND id = request #>> '{writes,0,job}' AND queue_key = in_key;
    answer := to_jsonb(word);
    CALL @commit(level, q, notices);
END $$;

-- Answers which of the `locks` are held, and has those last for as long as their transactions.
CREATE PROCEDURE @confirm_locks({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    q @queue;
    lock jsonb;
BEGIN
    CALL @begin();
    q := @lock_queue(in_key, in_name, in_floor, false);
    answer := '[]';
    FOR lock IN SELECT jsonb_array_elements(request -> 'locks') LOOP
        UPDATE {jobs} SET tx_lock = (lock ->> 2)::int8
        WHERE id = lock ->> 0 AND queue_key = in_key AND locked_by = lock ->> 1;
        answer := answer || to_jsonb(FOUND);
    END LOOP;
    CALL @commit(level, q, notices);
END $$;
