-- Adds `jobs`, which lib/insert.sql explains with the answers. No answer means that all are new.
--
-- Unless one `is_ordered` by a key or a sequence, new jobs only go into the inbox, with no lock.
CREATE PROCEDURE @add({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    jobs jsonb := request -> 'jobs';
    seen record;
    added record;
BEGIN
    CALL @begin();
    IF NOT request ? 'is_ordered' THEN
        SELECT @set_nowait(true), @check_format((SELECT MAX(version) FROM {format})),
            jsonb_array_length(jobs) > {CROWD} OR (
                SELECT true FROM {jobs} WHERE state = 'new' AND queue_key = in_key
                    AND {INBOX_KEY} >= in_floor ORDER BY {INBOX_KEY} LIMIT 1 OFFSET {CROWD}
            ) AS is_crowded
        INTO seen;
        IF @insert_jobs(in_key, in_name, {now}, jobs, blobs) = jsonb_array_length(jobs) THEN
            -- The worker wakes while the disk is still being written.
            PERFORM @set_nowait(false), @wake_one(in_key, '');
            IF seen.is_crowded THEN
                COMMIT;
                CALL @begin();
                CALL @commit(level, @lock_queue(in_key, in_name, in_floor, true), notices);
            ELSE
                CALL @flush(level);
            END IF;
            notices := COALESCE(notices, '{}') || '{"added": []}';
            RETURN;
        END IF;
        ROLLBACK;
        CALL @begin();
    END IF;
    added := @add_locked(@lock_queue(in_key, in_name, in_floor, true), jobs, blobs);
    answer := added.answers;
    CALL @commit(level, added.q, notices);
END $$;
