#!lua flags=no-writes
-- Reads a queue's stats.
--
-- Out: now, {a minute's five doubles: the minute, completed, failed, retried, waited}

return {now, redis.call('HVALS', K.queue_stats)}
