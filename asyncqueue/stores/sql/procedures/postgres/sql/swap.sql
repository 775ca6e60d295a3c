-- Writes the blob to the register `name` and `grp`, if that has the revision `expect`. Answers the
-- register as it then is. The queue is the register's topic.
CREATE PROCEDURE @swap({VERB}, INOUT out_data bytea DEFAULT NULL) LANGUAGE plpgsql AS $$
DECLARE
    in_register text := request ->> 'name';
    in_group text := request ->> 'grp';
    clock int8;
    stored record;
    is_written bool;
BEGIN
    CALL @begin();
    -- A placeholder has lapsed, so it counts as absent. Its lock makes writers take turns.
    INSERT INTO {registers} AS register (name, grp, revision, keep_until)
    VALUES (in_register, in_group, '', 1)
    ON CONFLICT (name, grp) DO UPDATE SET revision = '' WHERE false;
    clock := {now};
    UPDATE {registers} SET revision = request ->> 'revision', written_at = clock,
        keep_until = clock + (request ->> 'keep')::int8, data = blobs[1]
    WHERE name = in_register AND grp = in_group
        AND request ->> 'expect' = CASE WHEN keep_until > clock THEN revision ELSE '' END;
    is_written := FOUND;
    -- COALESCE keeps the planner off the index of times.
    SELECT revision, written_at, data INTO stored FROM {registers}
    WHERE name = in_register AND grp = in_group AND COALESCE(keep_until, 0) > clock;
    answer := jsonb_build_array(clock, stored.revision, stored.written_at);
    out_data := stored.data;
    IF is_written THEN
        DELETE FROM {registers} WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM {registers} WHERE keep_until <= clock
            ORDER BY keep_until LIMIT {RECLAIMED_REGISTERS} FOR UPDATE SKIP LOCKED
        ));
        IF request ? 'notify' THEN
            PERFORM @log_change(in_key, ARRAY[in_group]);
        END IF;
    END IF;
    -- Also if nothing was written now: an earlier try's write may not be durable yet.
    CALL @flush(level);
    IF is_written AND request ? 'notify' THEN
        CALL @notify_watchers(in_key, ARRAY[in_group], notices);
    END IF;
END $$;
