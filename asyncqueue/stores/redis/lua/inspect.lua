#!lua flags=no-writes
-- Reads a queue's counts, settings and live workers.
--
-- Out: now, {count by state}, {record of the first job in each lane}, paused, declared limits,
--      overriding limits, {worker, badge...}

local MAX_LANES = 100

local counts = {}
for i, key in ipairs({K.scheduled, K.waiting, K.active, K.completed, K.failed, K.cancelled}) do
  counts[i] = redis.call('ZCARD', key)
end

local fronts, from = {}, '-'
for _ = 1, MAX_LANES do
  local entry = redis.call('ZRANGEBYLEX', K.waiting, from, '+', 'LIMIT', '0', '1')[1]
  if not entry then break end
  local lane, position = struct.unpack('s', entry)
  fronts[#fronts + 1] = redis.call('HGET', K.jobs, string.sub(entry, position + 12)) or nil
  from = '[' .. lane .. '\1'
end

local workers = {}
for _, worker in ipairs(redis.call('ZRANGEBYSCORE', K.workers, '(' .. NOW, '+inf')) do
  workers[#workers + 1] = worker
  workers[#workers + 1] = redis.call('HGET', K.badges, worker) or '0 '
end

return {now, counts, fronts, paused and 1 or 0, declared, override, workers}
