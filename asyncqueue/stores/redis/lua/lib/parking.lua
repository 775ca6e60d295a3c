-- A lane whose group can't start a job leaves the rotation, so that it costs later claims nothing.
--
--   K.parked     group -> the priority bytes of its parked lanes
--   K.throttled  the parked groups that wait for a rate or a hold, scored by when that ends
--
-- When the limits change, K.meta's `rescan` is a cursor over K.parked until each group has had
-- another look.

function Parking.park(lane, reopens_at)
  local priority, group = string.sub(lane, 1, 1), string.sub(lane, 2)
  local priorities = redis.call('HGET', K.parked, group) or ''
  if not string.find(priorities, priority, 1, true) then
    redis.call('HSET', K.parked, group, priorities .. priority)
  end
  redis.call('ZREM', K.lanes, lane)
  if reopens_at then
    redis.call('ZADD', K.throttled, Util.text(reopens_at), group)
    Deadline.lower(reopens_at)
  end
end

local function unpark(group, priorities)
  redis.call('HDEL', K.parked, group)
  local turn = Lanes.reserve(1) + 1
  for i = 1, #priorities do
    local lane = string.sub(priorities, i, i) .. group
    redis.call('ZADD', K.lanes, 'NX', Lanes.turn_score(lane, turn), lane)
  end
end

-- One of the group's jobs has stopped running.
function Parking.slot_freed(group)
  local priorities = redis.call('HGET', K.parked, group)
  if priorities and not redis.call('ZSCORE', K.throttled, group) then unpark(group, priorities) end
end

function Parking.reopen_due()
  local groups = Index.due(K.throttled)
  Util.bulk('ZREM', K.throttled, groups)
  for _, group in ipairs(groups) do
    unpark(group, redis.call('HGET', K.parked, group) or '')
  end
end

-- Unparks the next groups after a change of limits. Returns whether there are more.
function Parking.rescan(cursor)
  local next_cursor, page = unpack(redis.call('HSCAN', K.parked, cursor, 'COUNT', '200'))
  for i = 1, #page, 2 do
    redis.call('ZREM', K.throttled, page[i])
    unpark(page[i], page[i + 1])
  end
  if next_cursor == '0' then
    redis.call('HDEL', K.meta, 'rescan')
    return false
  end
  redis.call('HSET', K.meta, 'rescan', next_cursor)
  return true
end
