-- Rates are sliding windows of starts.
--
--   K.windows      a group, or '' for the queue -> (time, starts) pairs
--   K.window_ends  the same names, scored by when each window may go
--
-- Starts within a fiftieth of a period share a pair, dated at the last of them, so a window stays
-- small at any rate and errs only on the safe side.

local PAIR = '>dI4'
local PAIR_SIZE = 12

function Windows.open(group, limit)
  local span = limit.period + math.min(math.ceil(limit.period / 50), 50)
  local window = {group = group, span = span, slice = limit.period / 50, room = limit.starts}
  local data = redis.call('HGET', K.windows, group) or ''
  for at = 1, #data, PAIR_SIZE do
    local time, starts = struct.unpack(PAIR, data, at)
    if time + span > now then
      window[#window + 1] = {time = time, starts = starts}
      window.room = window.room - starts
    end
  end
  return window
end

-- When a full window next has room; nil for one that isn't full.
function Windows.reopens_at(window)
  local room = window.room
  if room > 0 then return nil end
  for _, pair in ipairs(window) do
    room = room + pair.starts
    if room > 0 then return pair.time + window.span end
  end
end

function Windows.spend(window, starts)
  local last = window[#window]
  if last and math.floor(last.time / window.slice) >= math.floor(now / window.slice) then
    last.time, last.starts = math.max(last.time, now), last.starts + starts
  else
    window[#window + 1] = {time = now, starts = starts}
  end
  window.room = window.room - starts
  local data = {}
  for i, pair in ipairs(window) do
    data[i] = struct.pack(PAIR, pair.time, pair.starts)
  end
  redis.call('HSET', K.windows, window.group, table.concat(data))
  redis.call('ZADD', K.window_ends, now + window.span, window.group)
end
