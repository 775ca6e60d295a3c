#!lua flags=allow-oom
-- Pauses or resumes a queue.
--
-- In:  whether to pause, and for how long (or empty)

local paused, duration = ARGV[1] == '1', tonumber(ARGV[2])

redis.call('HDEL', K.meta, 'paused', 'paused_until')
if not paused then
  redis.call('HDEL', K.meta, 'held_until')
elseif duration then
  redis.call('HSET', K.meta, 'paused_until', Util.text(now + duration))
else
  redis.call('HSET', K.meta, 'paused', '1')
end
Notifications.wake_one()
