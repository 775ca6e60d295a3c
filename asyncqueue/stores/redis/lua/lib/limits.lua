-- All that stops a claim, other than a plain pause: limits, holds and timed pauses.
--
-- K.meta has each layer of limits as six numbers, with 0 for none: the queue's concurrency, starts
-- and period, then each group's. K.holds has groups, scored by the end of their holds.
--
-- An allowance says what the queue, or one group, may start now:
--
--   slots       how many more may run at once
--   window      its rate's window, if it has a rate
--   held_until  the end of its hold, if it has one

local function limit_of(concurrency, starts, period)
  return {
    concurrency = concurrency > 0 and concurrency or math.huge, starts = starts, period = period,
  }
end

-- Returns the limits of the `queue` and of each `group`; `stopped_until`, the end of a timed pause
-- or a hold on the whole queue; whether `some_group_held`; and `rescan` (see rotation.lua).
function Limits.settings()
  if queue.limits then return queue.limits end
  local declared, override, rescan, paused_until, held_until, last_hold_ends = unpack(redis.call(
    'HMGET', K.meta, 'declared', 'override', 'rescan', 'paused_until', 'held_until',
    'last_hold_ends'))
  local numbers = {string.match(
    override or declared or '0 0 0 0 0 0', '^(%d+) (%d+) (%d+) (%d+) (%d+) (%d+)')}
  for i = 1, 6 do numbers[i] = tonumber(numbers[i]) end
  local stopped_until = math.max(paused_until or 0, held_until or 0)
  queue.limits = {
    queue = limit_of(unpack(numbers, 1, 3)),
    group = limit_of(unpack(numbers, 4, 6)),
    stopped_until = stopped_until > now and stopped_until,
    some_group_held = tonumber(last_hold_ends or 0) > now,
    rescan = rescan,
  }
  return queue.limits
end

function Limits.of_queue()
  local limit = Limits.settings().queue
  local allowance = {slots = limit.concurrency}
  if limit.concurrency < math.huge then
    allowance.slots = limit.concurrency - redis.call('ZCARD', K.active)
    if USES.batches then allowance.slots = allowance.slots + Locks.batch_items() end
  end
  if limit.starts > 0 then allowance.window = Windows.open('', limit) end
  return allowance
end

-- The end of a group's hold, or nil. The jobs in no group can be held too.
function Limits.held_until(group)
  if not Limits.settings().some_group_held then return nil end
  local ends_at = tonumber(redis.call('ZSCORE', K.holds, group) or 0)
  return ends_at > now and ends_at or nil
end

function Limits.of_group(group)
  local limit = Limits.settings().group
  local allowance = {slots = math.huge, held_until = Limits.held_until(group)}
  if group == '' then return allowance end
  if limit.concurrency < math.huge then
    allowance.slots = limit.concurrency - (redis.call('HGET', K.running, group) or 0)
  end
  if limit.starts > 0 then allowance.window = Windows.open(group, limit) end
  return allowance
end

function Limits.room(allowance)
  if allowance.held_until then return 0 end
  return math.min(allowance.slots, allowance.window and allowance.window.room or math.huge)
end

-- When the hold or the rate that stops an allowance ends; nil if neither does.
function Limits.reopens_at(allowance)
  return allowance.held_until or (allowance.window and Windows.reopens_at(allowance.window))
end

function Limits.spend(allowance, starts)
  if starts == 0 then return end
  allowance.slots = allowance.slots - starts
  if allowance.window then Windows.spend(allowance.window, starts) end
end

-- Takes those of a set of lanes whose groups have met their rate out of the rotation. Left in it,
-- any number of them could pile up ahead of a lane that may start a job.
function Limits.stop_spent_lanes(lanes)
  for lane in pairs(lanes) do
    if #lane > 1 and Limits.settings().group.starts > 0 then
      local window = Windows.open(string.sub(lane, 2), Limits.settings().group)
      if window.room <= 0 then Rotation.leave(lane, Windows.reopens_at(window)) end
    end
  end
end

local function raise(field, time)
  if time > tonumber(redis.call('HGET', K.meta, field) or 0) then
    redis.call('HSET', K.meta, field, Util.text(time))
  end
end

-- Stops the whole queue, or else one group, until a time. A hold is never shortened.
function Limits.hold(scope, group, ends_at)
  if scope == 'queue' then
    raise('held_until', ends_at)
  else
    redis.call('ZADD', K.holds, 'GT', Util.text(ends_at), group)
    raise('last_hold_ends', ends_at)
  end
  queue.limits = nil
end
