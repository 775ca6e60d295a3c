#!lua flags=no-writes
-- Reads the names of the tasks that have stats; see add_task_stats.lua.

local first = math.floor(now / 60000) - Contract.HISTORY_MINUTES + 1
return redis.call('ZRANGEBYSCORE', K.task_names, first, '+inf', 'LIMIT', '0', Contract.BATCH)
