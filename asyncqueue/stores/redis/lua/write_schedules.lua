#!lua
-- Replaces or removes schedules, each with its tick's jobs, where nobody has written since.
--
-- In:  for each: id, the revision expected (or empty), the new one (empty removes it), due time,
--      data, and its jobs in one string; see lib/insert.lua
-- Out: for each, whether it is now as asked

local done = {}
for at = 1, #ARGV, 6 do
  local id, expected, revision, due_at, data, jobs = unpack(ARGV, at, at + 5)
  local current = string.match(redis.call('HGET', K.schedules, id) or '', '^%w*')
  if current == expected then
    Insert.jobs(Util.unframe(jobs))
    if revision == '' then
      redis.call('HDEL', K.schedules, id)
      redis.call('ZREM', K.ticks, id)
      redis.call('ZREM', K.schedule_ids, id)
    else
      redis.call('HSET', K.schedules, id, revision .. ' ' .. due_at .. ' ' .. data)
      redis.call('ZADD', K.ticks, due_at, id)
      redis.call('ZADD', K.schedule_ids, '0', id)
      Deadline.lower(tonumber(due_at))
    end
  end
  done[#done + 1] = current == expected or current == revision
end
Notifications.work_added()
Notifications.send()
return done
