#!lua flags=allow-oom
-- Sets or clears one of a queue's settings.
--
-- In:  'paused', 'declared' or 'override'; the value, or empty to clear it

--#include signals

local setting, value = ARGV[1], ARGV[2]

stamp_format()
if value == '' then
  redis.call('HDEL', K.meta, setting)
else
  redis.call('HSET', K.meta, setting, value)
end
if setting ~= 'paused' then redis.call('HSET', K.meta, 'rescan', '0') end
wake_one()
return 1
