-- Reading sorted sets.

-- The members whose time has come, a batch at most.
function Index.due(key, most)
  return redis.call('ZRANGEBYSCORE', key, '-inf', NOW, 'LIMIT', '0', most or Contract.BATCH)
end

function Index.earliest(key)
  return tonumber(redis.call('ZRANGE', key, '0', '0', 'WITHSCORES')[2]) or math.huge
end

-- The first members that start with `name` and a NUL, in a set whose scores are all 0.
function Index.under(key, name, count, skip)
  return redis.call(
    'ZRANGEBYLEX', key, '[' .. name .. '\0', '(' .. name .. '\1', 'LIMIT', skip or '0', count)
end

-- Lua's own < follows the server's locale, and a sorted set goes by bytes.
local function precedes(a, b)
  for i = 1, math.min(#a, #b) do
    local x, y = string.byte(a, i), string.byte(b, i)
    if x ~= y then return x < y end
  end
  return #a < #b
end

-- How many members come before this one, which needn't be there. The ranks from `low` up to `high`
-- hold all that have its score.
function Index.rank(key, member, low, high)
  while low < high do
    local middle = math.floor((low + high) / 2)
    if precedes(redis.call('ZRANGE', key, middle, middle)[1], member) then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

-- How many members start with `name` and a NUL. Most such ranges are short, and need no search.
function Index.count_under(key, name)
  local SHORT = 16
  local count = #Index.under(key, name, SHORT)
  if count < SHORT then return count end
  local size = redis.call('ZCARD', key)
  return Index.rank(key, name .. '\1', 0, size) - Index.rank(key, name .. '\0', 0, size)
end
