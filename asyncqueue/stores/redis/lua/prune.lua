#!lua flags=allow-oom
-- Deletes jobs that outlived their retention, and spent rate windows.
--
-- In:  the most to delete
-- Out: how many jobs it deleted

--#include erase
--#include finished

local limit = ARGV[1]

local ids = redis.call('ZRANGEBYSCORE', K.expiry, '-inf', NOW, 'LIMIT', '0', limit)
local records, expired = records_of(ids), {}
for i, id in ipairs(ids) do
  local job = parse(id, records[i])
  if not job or FINISHED[job.state] then
    expired[#expired + 1] = id
  else -- its record was lost, and the id now belongs to a pending job
    redis.call('ZREM', K.expiry, id)
  end
end
erase(expired)

local groups = redis.call('ZRANGEBYSCORE', K.window_ends, '-inf', NOW, 'LIMIT', '0', '2000')
bulk('HDEL', K.windows, groups)
bulk('ZREM', K.window_ends, groups)
return #expired
