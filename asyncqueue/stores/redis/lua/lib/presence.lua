-- Who serves the queue.
--
--   K.workers      workers, scored by the end of their heartbeats
--   K.worker_info  worker -> "seen_at info"
--   K.receipts     worker -> its last exchange; see exchange.lua

-- A worker whose event loop is blocked sends no heartbeat, yet may need its receipt.
local FORGET_AFTER = 3600000

function Presence.forget(workers)
  Util.bulk('ZREM', K.workers, workers)
  Util.bulk('ZREM', K.idle, workers)
  Util.bulk('HDEL', K.worker_info, workers)
  Util.bulk('HDEL', K.receipts, workers)
end

-- Returns whether the worker is new, and how many are live.
function Presence.heartbeat(worker, ttl, info)
  local was_live = tonumber(redis.call('ZSCORE', K.workers, worker) or 0) > now
  redis.call('ZADD', K.workers, Util.text(now + ttl), worker)
  redis.call('HSET', K.worker_info, worker, NOW .. ' ' .. info)
  local long_ago = Util.text(now - FORGET_AFTER)
  Presence.forget(redis.call('ZRANGEBYSCORE', K.workers, '-inf', long_ago, 'LIMIT', '0', '100'))
  return not was_live, redis.call('ZCOUNT', K.workers, '(' .. NOW, '+inf')
end
