#!lua flags=allow-oom
-- Adds the jobs of a move across slots, unless it has been here before; see lib/moves.lua.
--
-- In:  source, the move's number, its copies
-- Out: the ids that were taken here, with NUL between them; or nil, if a later move has arrived

local source, number, copies = ARGV[1], ARGV[2], ARGV[3]

if not queue.exists then return redis.error_reply('QUEUEUSES') end

local latest, taken = string.match(redis.call('HGET', K.arrivals, source) or '0\0', '^(%d+)%z(.*)')
if tonumber(number) < tonumber(latest) then return false end
if number ~= latest then
  local ids = {}
  for _, copy in ipairs(cmsgpack.unpack(copies)) do
    if not Copies.add(copy) then ids[#ids + 1] = copy.id end
  end
  taken = table.concat(ids, '\0')
  Notifications.send()
end
-- A repeat writes too, because WAIT covers only what came before its connection's last write.
redis.call('HSET', K.arrivals, source, number .. '\0' .. taken)
return taken
