#!lua flags=allow-oom
-- Keeps older code from opening any queue, and takes over its lists.
--
-- The code of format 2 stops if K.format's `oldest` is above 2. The code of format 1 doesn't know
-- that key. But it adds each queue that it opens to K.old_queues, and stops if that isn't a set.
--
-- In:  queues to list besides
-- Out: whether this user was allowed to replace that set

if redis.call('HGET', K.format, 'current') ~= Build.FORMAT then
  redis.call('HSET', K.format, 'current', Build.FORMAT, 'oldest', Build.FORMAT, 'migrating', '1')
end
Util.bulk('SADD', K.queues, ARGV)

-- Returns whether the old set is gone.
local function take_over(old, new)
  local names = redis.pcall('SMEMBERS', old)
  if names.err or not names[1] then return true end
  Util.bulk('SADD', new, names)
  return redis.pcall('UNLINK', old) == 1
end

take_over(K.followed, K.queues_with_callbacks)
if not take_over(K.old_queues, K.queues) then return false end
redis.call('HSET', K.old_queues, 'format', Build.FORMAT)
return true
