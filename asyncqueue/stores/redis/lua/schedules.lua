#!lua flags=no-writes
-- Reads schedules. K.schedules maps an id to "revision due_at data"; K.ticks orders the ids by
-- due time, and K.schedule_ids by name.
--
-- In:  'ids' and some ids; 'due' and a limit; or 'after', a limit and an id
-- Out: now, {id}, {schedule, or nil}

local mode, ids = ARGV[1], nil
if mode == 'ids' then
  ids = {unpack(ARGV, 2)}
elseif mode == 'due' then
  ids = redis.call('ZRANGEBYSCORE', K.ticks, '-inf', NOW, 'LIMIT', '0', ARGV[2])
else
  ids = redis.call('ZRANGEBYLEX', K.schedule_ids, '(' .. ARGV[3], '+', 'LIMIT', '0', ARGV[2])
end
return {now, ids, ids[1] and redis.call('HMGET', K.schedules, unpack(ids)) or {}}
