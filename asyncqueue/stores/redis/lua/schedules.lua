#!lua flags=no-writes
-- Reads schedules, until the reply is large. K.schedules maps an id to "revision due_at data";
-- K.ticks orders the ids by due time, and K.schedule_ids by name.
--
-- In:  'ids' and some ids; 'due'; or 'after' and an id
-- Out: now, {id}, {for each of the first ids, the schedule or nil}

local mode, ids = ARGV[1], nil
if mode == 'ids' then
  ids = {unpack(ARGV, 2)}
elseif mode == 'due' then
  ids = Index.due(K.ticks)
else
  ids = redis.call('ZRANGEBYLEX', K.schedule_ids, '(' .. ARGV[2], '+', 'LIMIT', '0', Contract.BATCH)
end

local schedules, total = {}, 0
for i, id in ipairs(ids) do
  schedules[i] = redis.call('HGET', K.schedules, id)
  total = total + #(schedules[i] or '')
  if total >= Contract.BATCH_BYTES then break end
end
return {now, ids, schedules}
