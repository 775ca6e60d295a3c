-- Small facts that are remembered for a time.
--
--   K.recent       name -> ends_at NUL value
--   K.recent_ends  the same names, scored by ends_at
--
-- A name starts with its kind.

-- A merged job's id -> the id of the job that it was merged into.
Recent.MERGED = 'a'
-- The line of a key that has a throttle -> when a job of it last made its first start.
Recent.STARTED = 's'
-- The request of a `change` -> how many jobs it changed.
Recent.CHANGED = 'c'
-- The request of a `move` -> its answers so far; see moves.lua.
Recent.MOVED = 'm'

function Recent.get(name)
  local fact = redis.call('HGET', K.recent, name)
  if not fact then return nil end
  local ends_at, value_at = struct.unpack('s', fact)
  return tonumber(ends_at) > now and string.sub(fact, value_at) or nil
end

function Recent.set(name, value, keep)
  local ends_at = Util.text(now + keep)
  redis.call('HSET', K.recent, name, ends_at .. '\0' .. value)
  redis.call('ZADD', K.recent_ends, ends_at, name)
end

-- Returns how many it deleted.
function Recent.prune(most)
  local names = Index.due(K.recent_ends, most)
  Util.bulk('HDEL', K.recent, names)
  Util.bulk('ZREM', K.recent_ends, names)
  return #names
end

-- Remembers the answer to a request. A queue without workers is never pruned, so each answer clears
-- away a few older facts.
function Recent.answer(name, value)
  Recent.prune(4)
  Recent.set(name, value, Contract.REPEAT_TIME)
end
