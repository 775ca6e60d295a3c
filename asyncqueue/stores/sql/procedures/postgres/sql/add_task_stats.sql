-- Adds the `minutes` to their tasks' history, and drops what is too old.
CREATE PROCEDURE @add_task_stats({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    oldest int8 := {now} / 60000 - {HISTORY_MINUTES} + 1;
BEGIN
    CALL @begin();
    -- Workers write their rows in the same order, so they can't deadlock.
    INSERT INTO {stats} AS stored (
        queue_key, at_minute, task, completed, failed, retried, ran, longest
    )
    SELECT in_key, minute, task, sum(completed), sum(failed), sum(retried), sum(ran), MAX(longest)
    FROM jsonb_to_recordset(request -> 'minutes') AS given (
        task text, minute int8, completed int8, failed int8, retried int8, ran int8, longest int8
    )
    WHERE minute >= oldest AND task <> '' GROUP BY minute, task ORDER BY minute, task COLLATE "C"
    ON CONFLICT (queue_key, at_minute, task) DO UPDATE SET
        completed = stored.completed + excluded.completed, failed = stored.failed + excluded.failed,
        retried = stored.retried + excluded.retried, ran = stored.ran + excluded.ran,
        longest = GREATEST(stored.longest, excluded.longest);
    COMMIT;
    CALL @begin();
    DELETE FROM {stats} WHERE queue_key = in_key AND at_minute < oldest AND task <> '';
    COMMIT;
END $$;
