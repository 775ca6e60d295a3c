#!lua flags=no-writes
-- Reads one task's stats; see add_task_stats.lua.
--
-- In:  task, how many minutes
-- Out: the first minute, {for it and each one since, the stats or nil}

local task, count = ARGV[1], math.min(ARGV[2], Contract.HISTORY_MINUTES)

local first, names = math.floor(now / 60000) - count + 1, {}
for i = 1, count do names[i] = task .. '\0' .. Util.text(first + i - 1) end
return {first, names[1] and redis.call('HMGET', K.task_stats, unpack(names)) or {}}
