-- Small facts that are remembered for a time.
--
--   K.memos      name -> ends_at NUL value
--   K.memo_ends  the same names, scored by ends_at
--
-- A name starts with its kind.

-- An absorbed job's id -> the id of the job that absorbed it.
Memos.ABSORBED = 'a'
-- A key that has a throttle -> when a job of it last made its first start.
Memos.STARTED = 's'
-- The request of a `change` -> how many jobs it changed.
Memos.CHANGED = 'c'

function Memos.get(name)
  local memo = redis.call('HGET', K.memos, name)
  if not memo then return nil end
  local ends_at, value_at = struct.unpack('s', memo)
  return tonumber(ends_at) > now and string.sub(memo, value_at) or nil
end

function Memos.set(name, value, keep)
  local ends_at = Util.text(now + keep)
  redis.call('HSET', K.memos, name, ends_at .. '\0' .. value)
  redis.call('ZADD', K.memo_ends, ends_at, name)
end

-- Returns how many it deleted.
function Memos.prune(most)
  local names = Index.due(K.memo_ends, most)
  Util.bulk('HDEL', K.memos, names)
  Util.bulk('ZREM', K.memo_ends, names)
  return #names
end
