#!lua flags=no-writes
-- Reads a queue's counts, settings and live workers.
--
-- Out: now, {count by state}, {how many are suspended, behind their keys, behind in sequences, and
--      blocking sequences}, the oldest ready_at at the front of a lane, and of a lane that may
--      start a job, paused, until when, declared limits, overriding limits, {worker, its info...}

local MOST_LANES = 100

local counts = {}
for i, key in ipairs({K.scheduled, K.waiting, K.active, K.completed, K.failed, K.cancelled}) do
  counts[i] = redis.call('ZCARD', key)
end
counts[3] = counts[3] - Revoked.count()
for _, move in ipairs(Moves.under_way()) do
  if move.state == State.SCHEDULED then counts[1] = counts[1] + 1 end
  if move.state == State.WAITING then counts[2] = counts[2] + 1 end
end

local function scheduled_at(score)
  return redis.call('ZCOUNT', K.scheduled, Util.text(score), Util.text(score))
end

local held_up = {
  redis.call('ZCARD', K.suspended), scheduled_at(Scheduled.BEHIND_KEY),
  scheduled_at(Scheduled.BEHIND_SEQUENCE), redis.call('ZCARD', K.blocked),
}

local stopped_until = Limits.settings().stopped_until
local is_open = not queue.paused and not stopped_until and Limits.room(Limits.of_queue()) > 0
local oldest, oldest_claimable, met = false, false, {}

local function look_at(lane)
  local ready_at = not met[lane] and Lanes.front_ready_at(lane)
  met[lane] = true
  if not ready_at then return end
  oldest = math.min(oldest or ready_at, ready_at)
  if is_open and Limits.room(Limits.of_group(string.sub(lane, 2))) > 0 then
    oldest_claimable = math.min(oldest_claimable or ready_at, ready_at)
  end
end

-- The first lanes by name may all be blocked, so the first by turn get a look too.
local lane = ''
for _ = 1, MOST_LANES do
  lane = Lanes.after(lane)
  if not lane then break end
  look_at(lane)
end
if lane then
  for _, each in ipairs(redis.call('ZRANGE', K.lanes, 0, MOST_LANES - 1)) do look_at(each) end
end

local workers = {}
for _, worker in ipairs(redis.call('ZRANGEBYSCORE', K.workers, '(' .. NOW, '+inf')) do
  Util.append_pair(workers, worker, redis.call('HGET', K.worker_info, worker) or '0 ')
end

local declared, override = unpack(redis.call('HMGET', K.meta, 'declared', 'override'))
return {
  now, counts, held_up, oldest, oldest_claimable, (queue.paused or stopped_until) and true,
  not queue.paused and stopped_until, declared, override, workers,
}
