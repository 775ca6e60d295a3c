#!lua flags=no-writes
-- Reads a page of one state's index, after an entry that needn't be there any more.
--
-- In:  state, limit, reverse, the last entry's score and member (both empty for the first page)
-- Out: member, score, member, score...

local INDEXES = {
  waiting = K.waiting, scheduled = K.scheduled,
  completed = K.completed, failed = K.failed, cancelled = K.cancelled,
}
local key, limit, reverse = INDEXES[ARGV[1]], tonumber(ARGV[2]), ARGV[3] == '1'
local score, member = ARGV[4], ARGV[5]

-- Lua's own < follows the server's locale, and a sorted set goes by bytes.
local function precedes(a, b)
  for i = 1, math.min(#a, #b) do
    local x, y = string.byte(a, i), string.byte(b, i)
    if x ~= y then return x < y end
  end
  return #a < #b
end

-- How many entries come before the cursor's, or up to it. Any number may share its score.
local function rank(inclusive)
  local low = redis.call('ZCOUNT', key, '-inf', '(' .. score)
  local high = redis.call('ZCOUNT', key, '-inf', score)
  while low < high do
    local middle = math.floor((low + high) / 2)
    local other = redis.call('ZRANGE', key, middle, middle)[1]
    if precedes(other, member) or (inclusive and other == member) then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

local first = 0
if score ~= '' then first = reverse and redis.call('ZCARD', key) - rank(false) or rank(true) end
return redis.call(reverse and 'ZREVRANGE' or 'ZRANGE', key, first, first + limit - 1, 'WITHSCORES')
