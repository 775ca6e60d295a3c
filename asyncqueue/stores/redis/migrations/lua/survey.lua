#!lua flags=no-writes
-- Reads how far the store has got. Formats 1 and 2 list their queues in the set K.old_queues, and
-- format 1 has no K.format.
--
-- Out: 'old' (or empty), 'migrating' or 'current'; {queues listed by older code}; {the others}

local current, migrating = unpack(redis.call('HMGET', K.format, 'current', 'migrating'))
if (tonumber(current) or 0) > tonumber(Build.FORMAT) then
  return redis.error_reply('STOREFORMAT ' .. current)
end
local stage = current ~= Build.FORMAT and 'old' or migrating and 'migrating' or 'current'
local old_queues = redis.pcall('SMEMBERS', K.old_queues)
return {stage, old_queues.err and {} or old_queues, redis.call('SMEMBERS', K.queues)}
