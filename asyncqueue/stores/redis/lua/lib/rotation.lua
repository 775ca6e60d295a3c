-- A lane whose group can't start a job leaves the rotation, so that it costs later claims nothing.
--
--   K.limited    group -> the priority bytes of its lanes that have left
--   K.throttled  those of the groups that wait for a rate or a hold, scored by when that ends
--
-- When the limits change, K.meta's `rescan` is a cursor over K.limited until each group has had
-- another look.

function Rotation.leave(lane, reopens_at)
  local priority, group = string.sub(lane, 1, 1), string.sub(lane, 2)
  local priorities = redis.call('HGET', K.limited, group) or ''
  if not string.find(priorities, priority, 1, true) then
    redis.call('HSET', K.limited, group, priorities .. priority)
  end
  redis.call('ZREM', K.lanes, lane)
  if reopens_at then
    redis.call('ZADD', K.throttled, Util.text(reopens_at), group)
    Deadline.lower(reopens_at)
  end
end

local function rejoin(group, priorities)
  redis.call('HDEL', K.limited, group)
  local turn = Lanes.reserve(1) + 1
  for i = 1, #priorities do
    local lane = string.sub(priorities, i, i) .. group
    redis.call('ZADD', K.lanes, 'NX', Lanes.turn_score(lane, turn), lane)
  end
end

-- One of the group's jobs has stopped running.
function Rotation.slot_freed(group)
  local priorities = redis.call('HGET', K.limited, group)
  if priorities and not redis.call('ZSCORE', K.throttled, group) then rejoin(group, priorities) end
end

function Rotation.reopen_due()
  local groups = Index.due(K.throttled)
  Util.bulk('ZREM', K.throttled, groups)
  for _, group in ipairs(groups) do
    rejoin(group, redis.call('HGET', K.limited, group) or '')
  end
end

-- Returns the next groups to the rotation after a change of limits. Returns whether there are more.
function Rotation.rescan(cursor)
  local next_cursor, page = unpack(redis.call('HSCAN', K.limited, cursor, 'COUNT', '200'))
  for i = 1, #page, 2 do
    redis.call('ZREM', K.throttled, page[i])
    rejoin(page[i], page[i + 1])
  end
  if next_cursor == '0' then
    redis.call('HDEL', K.meta, 'rescan')
    return false
  end
  redis.call('HSET', K.meta, 'rescan', next_cursor)
  return true
end
