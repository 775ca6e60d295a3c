#!lua flags=no-writes
-- Reads the oldest endings in the outbox, until the reply is large.
--
-- Out: id, ending, id...; see lib/outbox.lua

local found, total = {}, 0
for _, id in ipairs(redis.call('ZRANGE', K.outbox, 0, Contract.BATCH - 1)) do
  local ending = redis.call('HGET', K.endings, id)
  Util.append_pair(found, id, ending)
  total = total + #ending
  if total >= Contract.BATCH_BYTES then break end
end
return found
