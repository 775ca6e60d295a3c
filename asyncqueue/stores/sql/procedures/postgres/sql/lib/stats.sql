-- The queue's latest minute is in its own row, as [minute, completed, failed, retried, waited].

CREATE FUNCTION @count_attempts(
    q @queue, completions int8, failures int8, retries int8, wait int8
) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    latest int8[] := translate(encode(q.stats, 'escape'), '[]', '{}');
    minute int8 := q.now / 60000;
BEGIN
    IF completions + failures + retries = 0 THEN
        RETURN q;
    ELSIF latest IS NULL OR latest[1] < minute THEN
        DELETE FROM {stats}
        WHERE queue_key = q.queue_key AND at_minute < minute - {HISTORY_MINUTES} AND task = '';
        INSERT INTO {stats} (queue_key, at_minute, task, completed, failed, retried, waited)
        SELECT q.queue_key, latest[1], '', latest[2], latest[3], latest[4], latest[5]
        WHERE latest[1] >= minute - {HISTORY_MINUTES}
        ON CONFLICT (queue_key, at_minute, task) DO UPDATE SET completed = excluded.completed,
            failed = excluded.failed, retried = excluded.retried, waited = excluded.waited;
        latest := ARRAY[minute, 0, 0, 0, 0];
    END IF;
    latest := ARRAY[
        latest[1], latest[2] + completions, latest[3] + failures, latest[4] + retries,
        latest[5] + COALESCE(wait, 0)
    ];
    q.stats := decode(translate(latest::text, '{}', '[]'), 'escape');
    RETURN q;
END $$;
