-- Limits are stored as six numbers, with 0 for none: the queue's three, then each group's.
--
-- Rates are sliding windows of starts. K.windows maps a group, or '' for the queue, to (time, count)
-- pairs. Starts within a fiftieth of a period share a pair, dated at the last of them, so a window
-- stays small at any rate and errs only on the safe side. K.window_ends says when each may go.

-- Returns the queue's limit and each group's. The helpers are inside, because a script pays on
-- every run for each function that it defines, and most queues have no limits.
local function read_limits(stored)
  local PAIR, PAIR_SIZE = '>dI4', 12

  local function open_window(group, count, period)
    local span = period + math.min(math.ceil(period / 50), 50)
    local window = {group = group, span = span, slice = period / 50, room = count}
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

  -- When a full window next has room.
  local function reopens_at(window)
    local room = window.room
    for _, pair in ipairs(window) do
      room = room + pair.starts
      if room > 0 then return pair.time + window.span end
    end
  end

  local function spend(window, starts)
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

  -- How many starts a limit allows now, and its rate's window.
  local function allowance(limit, group, running)
    local room = limit.concurrency > 0 and limit.concurrency - running or math.huge
    if limit.count == 0 then return room, nil end
    local window = open_window(group, limit.count, limit.period)
    window.spend, window.reopens_at = spend, reopens_at
    return math.min(room, window.room), window
  end

  local numbers = {}
  for number in string.gmatch(string.match(stored, '^[%d ]*'), '%d+') do
    numbers[#numbers + 1] = tonumber(number)
  end
  local function limit(concurrency, count, period)
    return concurrency + count > 0
      and {concurrency = concurrency, count = count, period = period, allowance = allowance}
  end
  return limit(unpack(numbers, 1, 3)), limit(unpack(numbers, 4, 6))
end
