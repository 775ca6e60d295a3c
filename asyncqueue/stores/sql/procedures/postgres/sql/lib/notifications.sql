-- Telling workers and watchers. notifications/channels.py explains the channels.
--
-- A routine also answers with its `notices`, for listeners in the client's process that poll.

-- Tells a worker of new work, and a second to stand by.
CREATE FUNCTION @wake_one(in_key int8, in_worker text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    told int8;
BEGIN
    {WAKE} INTO told;
END $$;

CREATE FUNCTION @notify_workers(q @queue) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    in_key int8 := q.queue_key;
    in_worker text := COALESCE(q.worker, '');
    notices jsonb := '{}';
    told int8;
BEGIN
    IF q.wake OR (q.offered AND q.worker IS NULL) THEN
        PERFORM @wake_one(in_key, in_worker);
    ELSIF q.offered THEN
        {OFFER} INTO told;
    ELSIF q.more THEN
        {PASS_ON} INTO told;
    END IF;
    IF q.wake OR q.offered THEN
        notices := jsonb_build_object('added', array_remove(ARRAY[q.worker], NULL));
    END IF;
    IF q.losing_workers IS NOT NULL THEN
        PERFORM @notify_all('{WORKERS}' || to_hex(in_key), 'revoked', q.losing_workers);
        notices := notices || jsonb_build_object('revoked', q.losing_workers);
    END IF;
    RETURN notices;
END $$;

-- Call it after the commit of the change, which `log_change` was a part of.
CREATE PROCEDURE @notify_watchers(in_key int8, names text[], INOUT notices jsonb)
LANGUAGE plpgsql AS $$
BEGIN
    CALL @begin();
    PERFORM @notify_all('{WATCHERS}' || to_hex(in_key), 'changed', names);
    notices := COALESCE(notices, '{}') || jsonb_build_object('changed', names);
    COMMIT;
END $$;

CREATE FUNCTION @notify_all(channel text, kind text, names text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- A part may run over by one name, which has up to 1,020 bytes.
    PERFORM pg_notify(channel, kind || ' '
        || translate(encode(convert_to(string_agg(name, E'\n'), 'UTF8'), 'base64'), E'\n', ''))
    FROM (
        SELECT name, sum(octet_length(name) + 1) OVER (ROWS UNBOUNDED PRECEDING)
            / ({MAX_NAMES} - 1024) AS part
        FROM unnest(names) AS name
    ) AS parts
    GROUP BY part ORDER BY part;
END $$;

-- For watchers that poll.
CREATE FUNCTION @log_change(in_key int8, changed text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO {changes} (queue_key, noted_at, names)
    VALUES (in_key, {now}, convert_to(array_to_string(changed, E'\n'), 'UTF8'));
END $$;
