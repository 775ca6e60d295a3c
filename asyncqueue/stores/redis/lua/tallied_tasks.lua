#!lua flags=no-writes
-- Reads the names of the tasks that have tallies; see add_tallies.lua.

local first = math.floor(now / 60000) - Contract.HISTORY_MINUTES + 1
return redis.call('ZRANGEBYSCORE', K.tallied_tasks, first, '+inf', 'LIMIT', '0', Contract.BATCH)
