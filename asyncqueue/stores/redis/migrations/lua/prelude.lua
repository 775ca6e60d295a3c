-- A migration's scripts on a queue start here, and not with prelude/queue.lua, which refuses every
-- format but the current one. While a queue is being migrated its format is CLOSED, which the code
-- of every release refuses.

local CLOSED = Build.FORMAT .. '-migrating'

local queue
do
  local format, uses = unpack(redis.call('HMGET', K.meta, 'format', 'uses'))
  queue = {format = format, exists = true, uses = uses, deadline = 0}
  if (tonumber(string.match(format or '', '^%d+')) or 0) > tonumber(Build.FORMAT) then
    return redis.error_reply('QUEUEFORMAT ' .. format)
  end
end
