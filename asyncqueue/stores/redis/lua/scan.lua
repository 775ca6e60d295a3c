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

local first = 0
if score ~= '' then
  local low = redis.call('ZCOUNT', key, '-inf', '(' .. score)
  local high = redis.call('ZCOUNT', key, '-inf', score)
  if reverse then
    first = redis.call('ZCARD', key) - Index.rank(key, member, low, high)
  else -- nothing sorts between a member and itself with a NUL
    first = Index.rank(key, member .. '\0', low, high)
  end
end
return redis.call(reverse and 'ZREVRANGE' or 'ZRANGE', key, first, first + limit - 1, 'WITHSCORES')
