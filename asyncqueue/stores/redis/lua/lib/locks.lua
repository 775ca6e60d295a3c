-- Locks, and the group slots that they stand for. A slot is taken and freed in the same step as
-- its lock, so a crashed worker's slots return when its locks expire.
--
--   K.running    group -> how many of its jobs are active
--   K.parked     group -> the priority bytes of its lanes that a limit took out of the rotation
--   K.throttled  parked groups, scored by when their rate frees a start

--#include lanes

local function park(lane, until_time)
  local priority, group = string.sub(lane, 1, 1), string.sub(lane, 2)
  local priorities = redis.call('HGET', K.parked, group) or ''
  if not string.find(priorities, priority, 1, true) then
    redis.call('HSET', K.parked, group, priorities .. priority)
  end
  redis.call('ZREM', K.lanes, lane)
  if until_time then redis.call('ZADD', K.throttled, until_time, group) end
end

local function unpark(group)
  local priorities = redis.call('HGET', K.parked, group)
  if not priorities then return end
  redis.call('HDEL', K.parked, group)
  redis.call('ZREM', K.throttled, group)
  local turn = reserve(1) + 1
  for i = 1, #priorities do
    local lane = string.sub(priorities, i, i) .. group
    redis.call('ZADD', K.lanes, 'NX', turn_score(lane, turn), lane)
  end
end

local function free_slot(lane)
  if #lane == 1 then return end
  local group = string.sub(lane, 2)
  if redis.call('HINCRBY', K.running, group, '-1') <= 0 then
    redis.call('HDEL', K.running, group)
  end
  unpark(group)
end

local function unlock(jobs)
  local entries = {}
  for i = 1, #jobs do
    local job = jobs[i]
    entries[i], job.holder = lock_entry(job), ''
    free_slot(job.lane)
  end
  bulk('ZREM', K.active, entries)
end
