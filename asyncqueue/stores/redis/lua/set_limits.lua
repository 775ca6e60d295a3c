#!lua flags=allow-oom
-- Sets or clears one layer of a queue's limits.
--
-- In:  'declared' or 'override'; the limits (see lib/limits.lua), or empty to clear them

local layer, limits = ARGV[1], ARGV[2]

if limits == '' then
  redis.call('HDEL', K.meta, layer)
else
  redis.call('HSET', K.meta, layer, limits)
end
if redis.call('EXISTS', K.limited) == 1 then
  redis.call('HSET', K.meta, 'rescan', '0')
  Deadline.lower(now)
end
Notifications.wake_one()
