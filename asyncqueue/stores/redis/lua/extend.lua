#!lua flags=allow-oom
-- Renews locks, revoked ones too.
--
-- In:  lease, then id, token, id, token...
-- Out: the numbers, from 1, of the locks that are lost or revoked

local ids, tokens = {}, {}
for at = 2, #ARGV, 2 do
  ids[at / 2], tokens[at / 2] = ARGV[at], ARGV[at + 1]
end
local _, lost = Locks.renew(ids, tokens, ARGV[1])
for _, i in ipairs(lost) do
  local lock = Revoked.find(ids[i], tokens[i])
  if lock then
    redis.call('ZADD', K.active, Util.text(now + ARGV[1]), lock.entry)
    Deadline.lower(now + ARGV[1])
  end
end
return lost
