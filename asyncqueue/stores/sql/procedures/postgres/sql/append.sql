-- Makes the `writes` to journals, after adding the `starts` that some have. Answers for each.
--
-- If all come from the holders of their jobs' locks, it takes no lock on the queue.
CREATE PROCEDURE @append({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    writes jsonb := request -> 'writes';
    q @queue;
    written record;
    woken record;
    added record;
    conflicts int8[] := '{}';
BEGIN
    CALL @begin();
    IF request ? 'holders' THEN
        -- Waiting for one job's row while holding another's could deadlock with an exchange.
        PERFORM @set_nowait(true), @check_format((SELECT MAX(version) FROM {format}));
        -- Entries that an attempt has staged must go in first.
        IF NOT EXISTS (
            SELECT FROM {jobs}
            WHERE id = ANY(@texts_in(request -> 'holders')) AND queue_key = in_key
                AND tx_lock IS NOT NULL
        ) THEN
            written := @write_journals(in_key, writes, blobs, false, false);
            answer := to_jsonb(written.answers);
            IF written.watched_ids IS NOT NULL THEN
                PERFORM @log_change(in_key, written.watched_ids);
            END IF;
            CALL @flush(level);
            IF written.watched_ids IS NOT NULL THEN
                CALL @notify_watchers(in_key, written.watched_ids, notices);
            END IF;
            RETURN;
        END IF;
        PERFORM @set_nowait(false);
    END IF;

    q := @lock_queue(in_key, in_name, in_floor, request ? 'starts');
    IF request ? 'starts' THEN
        added := @add_locked(q, request -> 'starts', blobs);
        q := added.q;
        -- A write whose start meets another task's job is sent to no job, and answered below.
        SELECT jsonb_agg(CASE WHEN is_conflict THEN write - 'job' ELSE write END),
            array_agg(place) FILTER (WHERE is_conflict)
        INTO writes, conflicts
        FROM jsonb_array_elements(writes) WITH ORDINALITY AS given (write, place), LATERAL (
            SELECT jsonb_typeof(added.answers -> (write ->> 'start')::int) = 'object' AS is_conflict
        ) AS judged;
    END IF;
    woken := @write_and_wake(q, writes, blobs);
    SELECT jsonb_agg(CASE WHEN place = ANY(conflicts) THEN 'conflict' ELSE word END) INTO answer
    FROM unnest(woken.answers) WITH ORDINALITY AS given (word, place);
    CALL @commit(level, woken.q, notices);
END $$;
