#!lua flags=allow-oom
-- Stops all work on a queue that isn't in the current format, and converts its settings.
--
-- Out: whether the queue is closed

if queue.format == Build.FORMAT or queue.format == CLOSED then return queue.format == CLOSED end

local RENAMED = {followers = 'callbacks', riders = 'batches', keys = 'keys lines', shared = ''}
local features = string.gsub(queue.uses or '', '%S+', RENAMED)
if queue.format == '1' then
  -- The code of format 1 keeps no list of features.
  local declared, override = unpack(redis.call('HMGET', K.meta, 'declared', 'override'))
  local is_limited = declared or override or redis.call('EXISTS', K.parked) == 1
  features = features .. (is_limited and ' requeue limits' or ' requeue')
end
queue.uses = false
Features.add(features)
redis.call('HSET', K.meta, 'format', CLOSED, 'deadline', '0')
return true
