-- The endings that the queue owes to followers.
--
--   K.outbox   receipts, scored by their order
--   K.endings  receipt -> follower NUL job NUL state NUL the latest error's line NUL result

function Outbox.ending(follower, id, state, error_line, result)
  return follower .. '\0' .. id .. '\0' .. state .. '\0' .. (error_line or '') .. '\0'
    .. (result or '')
end

function Outbox.post(endings)
  if not endings[1] then return end
  local before, order, fields = Lanes.reserve(#endings), {}, {}
  for i, ending in ipairs(endings) do
    -- The numbers start again if the queue is removed, and the time keeps a late receipt apart.
    local number = Util.text(before + i)
    local receipt = NOW .. '-' .. number
    order[2 * i - 1], order[2 * i] = number, receipt
    fields[2 * i - 1], fields[2 * i] = receipt, ending
  end
  Util.bulk('HSET', K.endings, fields)
  Util.bulk('ZADD', K.outbox, order)
  Signals.work_added()
end
