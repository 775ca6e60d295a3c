-- Applies each of the `writes` whose expectation holds, and adds its jobs. Answers for each whether
-- the schedule is now as it asked.
CREATE PROCEDURE @write_schedules({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    q @queue;
    write record;
    stored text;
    jobs jsonb := '[]';
BEGIN
    CALL @begin();
    q := @lock_queue(in_key, in_name, in_floor, true);
    answer := '[]';
    FOR write IN
        SELECT * FROM jsonb_to_recordset(request -> 'writes')
            AS given (id text, expect text, revision text, due_at int8, data int, jobs_to_add jsonb)
    LOOP
        SELECT revision INTO stored FROM {schedules} WHERE queue_key = in_key AND id = write.id;
        IF stored IS NOT DISTINCT FROM write.expect THEN
            DELETE FROM {schedules} WHERE queue_key = in_key AND id = write.id;
            INSERT INTO {schedules} (queue_key, id, revision, due_at, data)
            SELECT in_key, write.id, write.revision, write.due_at, blobs[write.data]
            WHERE write.revision IS NOT NULL;
            stored := write.revision;
            jobs := jobs || write.jobs_to_add;
            q.wake := true;
        END IF;
        answer := answer || to_jsonb(stored IS NOT DISTINCT FROM write.revision);
    END LOOP;
    IF jobs <> '[]' THEN
        q := (@add_locked(q, jobs, blobs)).q;
    END IF;
    CALL @commit(level, q, notices);
END $$;
