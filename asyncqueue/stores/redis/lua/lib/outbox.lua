-- The endings that the queue owes to callbacks.
--
--   K.outbox   the ids of endings, scored by their order
--   K.endings  id -> callback NUL job NUL state NUL the latest error's line NUL result

function Outbox.ending(callback, id, state, error_line, result)
  return callback .. '\0' .. id .. '\0' .. state .. '\0' .. (error_line or '') .. '\0'
    .. (result or '')
end

function Outbox.post(endings)
  if not endings[1] then return end
  local before, order, fields = Lanes.reserve(#endings), {}, {}
  for i, ending in ipairs(endings) do
    -- The numbers start again if the queue is removed, and the time keeps a late id apart.
    local number = Util.text(before + i)
    local id = NOW .. '-' .. number
    order[2 * i - 1], order[2 * i] = number, id
    fields[2 * i - 1], fields[2 * i] = id, ending
  end
  Util.bulk('HSET', K.endings, fields)
  Util.bulk('ZADD', K.outbox, order)
  Notifications.work_added()
end
