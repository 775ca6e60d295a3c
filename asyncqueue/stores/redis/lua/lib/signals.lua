-- Messages to workers and watchers. Each worker has its own "added" channel, and K.idle lists those
-- that found nothing to do, so a new job costs one claim however many workers there are.

local CHANNELS = string.sub(K.meta, 1, -#'meta' - 1)
local muted = false

-- A user without channel rights is refused here, after the script's writes, which must stand.
local function publish(channel, message)
  local heard = redis.pcall('PUBLISH', CHANNELS .. channel, message)
  if type(heard) == 'number' then return heard > 0 end
  muted = true
  redis.call('HSET', K.meta, 'muted_at', NOW)
  return true
end

local function tell(worker, signal)
  return publish('added:' .. worker, signal)
end

local function announce(ids)
  if ids[1] then publish('changed', table.concat(ids, '\0')) end
end

-- Wakes one idle worker, which wakes the next if it leaves work behind. A second stands by, in
-- case the first is frozen. A channel that nobody hears may be a dead worker's (or, on a cluster,
-- be heard on another node), so the next is tried.
local function wake_one()
  for _ = 1, 32 do
    local worker = redis.call('ZPOPMAX', K.idle)[1]
    if not worker then return end
    -- Redis writes to the last subscriber first, and the standby is in no hurry.
    local standby = redis.call('ZRANGE', K.idle, '-1', '-1')[1]
    if standby then tell(standby, 'standby') end
    if tell(worker, 'added') then return end
  end
end
