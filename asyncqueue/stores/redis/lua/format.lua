#!lua flags=allow-oom
-- Reads the store's format, and records it if asked. A store that has queues and no record was
-- written by the code of format 1, which may still be running.
--
-- In:  'read', 'record' or 'finish'
-- Out: the current format, the oldest one whose code may work on the store

local mode = ARGV[1]

local current, oldest = unpack(redis.call('HMGET', K.format, 'current', 'oldest'))
if not current then
  current = redis.call('EXISTS', K.queues) == 1 and '1' or '2'
  oldest = current
end
if mode ~= 'read' then
  current = math.max(current, 2)
  if mode == 'finish' then oldest = math.max(oldest, 2) end
  redis.call('HSET', K.format, 'current', current, 'oldest', oldest)
end
return {tonumber(current), tonumber(oldest)}
