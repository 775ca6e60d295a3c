#!lua flags=allow-oom
-- Renews locks.
--
-- In:  lease, then id, token, id, token...
-- Out: the numbers, from 1, of the locks that are lost

local ids, tokens = {}, {}
for at = 2, #ARGV, 2 do
  ids[at / 2], tokens[at / 2] = ARGV[at], ARGV[at + 1]
end
local _, lost = Locks.renew(ids, tokens, ARGV[1])
return lost
