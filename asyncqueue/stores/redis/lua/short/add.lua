#!lua
-- add.lua for one small job, at much less cost. It returns nil, having changed nothing, if it
-- meets anything out of the ordinary. The part `later` allows a delay, and `keyed` a key too.
--
-- In:  id, lane, the body from the task on; delay; the job's place under its key
-- Out: 1 if it added the job and could wake a worker, or else as add.lua. Redis is slow to reply
--      with a table.
--
-- It makes an enqueue cost Redis a third fewer instructions than add.lua does.

local id, lane, body = ARGV[1], ARGV[2], NOW .. '\0' .. ARGV[3]
if redis.call('HGET', K.jobs, id) then return false end
if USES.lines and redis.call('HGET', K.revoked, id) then return false end

local due, flags, place = now, '', nil
if WITH.later then due = now + ARGV[4] end

if WITH.keyed then
  place, flags = Lines.unpack(ARGV[5]), Flag.PLACE
  if Recent.get(Recent.MERGED .. id) or redis.call('HGET', K.revoked, place.line) then
    return false
  end
  local first = Index.under(K.lines, place.line, '1')[1]
  if first then
    local pending = Records.load(Lines.id_in(place.line, first))
    if not pending or pending.started_at ~= '' then return false end
    if pending.flags ~= flags or pending.lane ~= lane then return false end
    local is_waiting, old_due = pending.state == State.WAITING, Records.ready_at(pending)
    due = Merge.merged_due_time(pending, place, due)
    if is_waiting ~= (due <= now) or (not is_waiting and due < old_due) then return false end
    Merge.overwrite(pending, place, body, '')
    if not is_waiting then
      pending.ready_at = Util.text(due)
      redis.call('ZADD', K.scheduled, pending.ready_at, pending.position .. pending.id)
    end
    Records.save({pending})
    Recent.set(Recent.MERGED .. id, pending.id, Contract.REPEAT_TIME)
    return {{pending.id}, false}
  end
  due = Merge.due_time(place, due, now)
end

if WITH.later and due > now then
  if string.sub(lane, 1, 1) ~= Lanes.DEFAULT or redis.call('EXISTS', K.scheduled_by_priority) == 1
  then
    return false
  end
end

local turn = redis.call('HINCRBY', K.meta, 'back', '1')
local position = string.format('%012x', Lanes.MIDDLE + turn)
local state, ready_at, is_news = State.WAITING, '', true
if due <= now then
  redis.call('ZADD', K.waiting, '0', lane .. '\0' .. position .. id)
  redis.call('ZADD', K.lanes, 'NX', Lanes.turn_score(lane, turn), lane)
  if USES.limits and #lane > 1 then Limits.stop_spent_lanes({[lane] = true}) end
end
if WITH.later and due > now then
  state, ready_at, is_news = State.SCHEDULED, Util.text(due), due < Index.earliest(K.scheduled)
  redis.call('ZADD', K.scheduled, ready_at, position .. id)
  Deadline.lower(due)
end
redis.call('HSET', K.jobs, id, state .. flags .. '\0' .. '0\0' .. position .. '\0' .. ready_at
  .. '\0\0\0\0\0' .. lane .. '\0' .. body)
if WITH.keyed then
  place.position = position
  redis.call('HSET', K.details, flags .. id, Lines.pack(place))
  redis.call('ZADD', K.lines, '0', place.line .. '\0' .. position .. id)
end

if is_news then Notifications.wake_one() end
return Notifications.refused() and {{1}, true} or 1
