#!lua flags=allow-oom
-- Adds to the tasks' stats, and drops what is too old.
--
--   K.task_stats    task NUL minute -> five doubles: completed, failed, retried, ran, longest
--   K.task_minutes  the same names, scored by minute
--   K.task_names    tasks, scored by their latest minutes
--
-- In:  for each minute of a task: task, minute, its five doubles

local STATS, MOST_DROPPED = '>ddddd', 2000
local last_dropped = math.floor(now / 60000) - Contract.HISTORY_MINUTES

local function sum(stats, other)
  local completed, failed, retried, ran, longest = struct.unpack(STATS, stats)
  local more_completed, more_failed, more_retried, more_ran, other_longest =
    struct.unpack(STATS, other)
  return struct.pack(STATS, completed + more_completed, failed + more_failed,
    retried + more_retried, ran + more_ran, math.max(longest, other_longest))
end

for at = 1, #ARGV, 3 do
  local task, minute, stats = unpack(ARGV, at, at + 2)
  local name = task .. '\0' .. minute
  local old = redis.call('HGET', K.task_stats, name)
  redis.call('HSET', K.task_stats, name, old and sum(old, stats) or stats)
  redis.call('ZADD', K.task_minutes, minute, name)
  redis.call('ZADD', K.task_names, 'GT', minute, task)
end

local function drop_old(key)
  local names = redis.call('ZRANGEBYSCORE', key, '-inf', last_dropped, 'LIMIT', '0', MOST_DROPPED)
  Util.bulk('ZREM', key, names)
  return names
end

Util.bulk('HDEL', K.task_stats, drop_old(K.task_minutes))
drop_old(K.task_names)
