#!lua flags=no-writes
-- Reads the groups that are held.
--
-- Out: for each of a batch: {group, the end of its hold, how many of its jobs are active}

local held = redis.call(
  'ZRANGEBYSCORE', K.holds, '(' .. NOW, '+inf', 'WITHSCORES', 'LIMIT', '0', Contract.BATCH)
local holds, _, revoked = {}, Revoked.count()
for at = 1, #held, 2 do
  local group = held[at]
  holds[#holds + 1] = {group, tonumber(held[at + 1]), Locks.active_in(group, revoked)}
end
return holds
