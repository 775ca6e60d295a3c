#!lua
-- Replaces or removes schedules, each with its tick's jobs, where nobody has written since.
--
-- In:  for each: id, the revision expected (or empty), the new one (empty removes it), due time,
--      data, how many jobs, and then the jobs; see lib/insert.lua
-- Out: for each, 1 if it is now as asked

--#include insert
--#include signals

stamp_format()
local done, at = {}, 1
while at <= #ARGV do
  local id, expected, revision, due_at, data, jobs = unpack(ARGV, at, at + 5)
  local first_job = at + 6
  at = first_job + 2 * jobs

  local current = string.match(redis.call('HGET', K.schedules, id) or '', '^%w*')
  if current == expected then
    insert(first_job, at - 1)
    if revision == '' then
      redis.call('HDEL', K.schedules, id)
      redis.call('ZREM', K.ticks, id)
      redis.call('ZREM', K.schedule_ids, id)
    else
      redis.call('HSET', K.schedules, id, revision .. ' ' .. due_at .. ' ' .. data)
      redis.call('ZADD', K.ticks, due_at, id)
      redis.call('ZADD', K.schedule_ids, '0', id)
    end
  end
  done[#done + 1] = (current == expected or current == revision) and 1 or 0
end
wake_one()
return done
