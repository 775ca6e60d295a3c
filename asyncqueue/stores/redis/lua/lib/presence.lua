-- Who serves the queue. K.workers is scored by the end of each heartbeat, and K.badges holds
-- "seen_at info". K.receipts holds each worker's last exchange, for its replay.

-- A worker whose event loop is blocked sends no heartbeat, yet may need its receipt.
local FORGET_AFTER = 3600000

local function forget(workers)
  bulk('ZREM', K.workers, workers)
  bulk('ZREM', K.idle, workers)
  bulk('HDEL', K.badges, workers)
  bulk('HDEL', K.receipts, workers)
end

-- Returns whether the worker is new, and how many are live.
local function heartbeat(worker, ttl, info)
  local was_live = tonumber(redis.call('ZSCORE', K.workers, worker) or 0) > now
  redis.call('ZADD', K.workers, now + ttl, worker)
  redis.call('HSET', K.badges, worker, NOW .. ' ' .. info)
  forget(redis.call('ZRANGEBYSCORE', K.workers, '-inf', now - FORGET_AFTER, 'LIMIT', '0', '100'))
  return not was_live, redis.call('ZCOUNT', K.workers, '(' .. NOW, '+inf')
end
