#!lua
-- add.lua for one small job, at much less cost. It returns nil, having changed nothing, if it
-- meets anything out of the ordinary. The part `later` allows a delay, and `keyed` a key too.
--
-- In:  id, lane, the body from the task on; delay; the key's task, name, debounce, max_wait and
--      throttle
-- Out: 1 if it added the job and could signal, or else as add.lua. Redis is slow to reply with a
--      table.

local id, lane, body = ARGV[1], ARGV[2], NOW .. '\0' .. ARGV[3]
if redis.call('HGET', K.jobs, id) then return false end

local due, marks, key = now, '', nil
if USES.later then due = now + ARGV[4] end

if USES.keyed then
  if Memos.get(Memos.ABSORBED .. id) then return false end
  key, marks = Keys.new(unpack(ARGV, 5, 9)), Mark.KEYED
  local pending_id, running_id = Keys.holders(key)
  if pending_id ~= '' then
    local pending = Keys.load_holder(pending_id)
    if not pending or pending.marks ~= Mark.KEYED then return false end
    if key.debounce ~= '' or key.throttle ~= '' then
      local is_waiting, old_due = pending.state == State.WAITING, Records.ready_at(pending)
      if key.debounce == '' then due = old_due end
      due = Triggers.due_after(key, due, Records.describe(pending))
      if is_waiting ~= (due <= now) or (not is_waiting and due < old_due) then return false end
      Triggers.overwrite(pending, key, body, '')
      if not is_waiting then
        pending.ready_at = Util.text(due)
        redis.call('ZADD', K.scheduled, pending.ready_at, pending.position .. pending.id)
      end
      Records.save({pending})
    end
    Memos.set(Memos.ABSORBED .. id, pending_id, Contract.REPEAT_TIME)
    return {{pending_id}, false}
  end
  if running_id ~= '' then return false end
  due = Triggers.due_after(key, due, now)
end

if USES.later and due > now then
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
  if USES.limits and #lane > 1 then Limits.park_if_spent({[lane] = true}) end
end
if USES.later and due > now then
  state, ready_at, is_news = State.SCHEDULED, Util.text(due), due < Index.earliest(K.scheduled)
  redis.call('ZADD', K.scheduled, ready_at, position .. id)
  Deadline.lower(due)
end
redis.call('HSET', K.jobs, id, state .. marks .. '\0' .. '0\0' .. position .. '\0' .. ready_at
  .. '\0\0\0\0\0' .. lane .. '\0' .. body)
if USES.keyed then
  redis.call('HSET', K.job_keys, id, Keys.pack(key))
  redis.call('HSET', K.keys, key.name, id .. '\0\0')
end

if is_news then Signals.wake_one() end
return Signals.refused() and {{1}, true} or 1
