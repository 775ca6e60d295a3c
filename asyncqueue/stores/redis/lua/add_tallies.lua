#!lua flags=allow-oom
-- Adds to the tasks' history, and drops what is too old.
--
--   K.tallies        task NUL minute -> five doubles: completed, failed, retried, ran, longest
--   K.tally_minutes  the same names, scored by minute
--   K.tallied_tasks  tasks, scored by their latest minutes
--
-- In:  for each tally: task, minute, its five doubles

local TALLY, MOST_DROPPED = '>ddddd', 2000
local last_dropped = math.floor(now / 60000) - Contract.HISTORY_MINUTES

local function sum(tally, other)
  local completed, failed, retried, ran, longest = struct.unpack(TALLY, tally)
  local more_completed, more_failed, more_retried, more_ran, other_longest =
    struct.unpack(TALLY, other)
  return struct.pack(TALLY, completed + more_completed, failed + more_failed,
    retried + more_retried, ran + more_ran, math.max(longest, other_longest))
end

for at = 1, #ARGV, 3 do
  local task, minute, tally = unpack(ARGV, at, at + 2)
  local name = task .. '\0' .. minute
  local old = redis.call('HGET', K.tallies, name)
  redis.call('HSET', K.tallies, name, old and sum(old, tally) or tally)
  redis.call('ZADD', K.tally_minutes, minute, name)
  redis.call('ZADD', K.tallied_tasks, 'GT', minute, task)
end

local function drop_old(key)
  local names = redis.call('ZRANGEBYSCORE', key, '-inf', last_dropped, 'LIMIT', '0', MOST_DROPPED)
  Util.bulk('ZREM', key, names)
  return names
end

Util.bulk('HDEL', K.tallies, drop_old(K.tally_minutes))
drop_old(K.tallied_tasks)
