#!lua flags=allow-oom
-- exchange.lua for the common case, at much less cost: the queue has no limits, nothing is
-- due, every outcome is a completion, and one lane serves the claim. It reads first, and returns
-- nil, having changed nothing, if it meets anything else. It edits records as text, so as to build
-- no table for a job; see lib/records.lua for their fields.
--
-- In:  worker, number, count, lease, then outcomes
-- Out: now, more, wait (or -1), outbox, then id, record... A nested reply would cost more.
--
-- It makes a job cost Redis a quarter to two fifths fewer instructions than exchange.lua does.

local worker, number, count, lease = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]
local FIRST_OUTCOME = 5
local unpack_fields, sub = struct.unpack, string.sub

if USES.limits then return false end
if queue.deadline <= now or queue.paused then return false end

-- An exchange that has been here before has settled its outcomes, so their tokens won't match.
local ids, settled = {nil, nil}, #ARGV - FIRST_OUTCOME + 1
if settled == 0 then
  local receipt = redis.call('HGET', K.receipts, worker)
  if receipt and number - string.match(receipt, '^%d+') <= 0 then return false end
end

-- The ids of the outcomes, and then those at the front of the first lane.
for i = 1, settled do
  ids[i] = unpack_fields('s', ARGV[FIRST_OUTCOME + i - 1])
end
local lanes = redis.call('ZRANGE', K.lanes, '0', '1')
local lane, next_lane = lanes[1], lanes[2]
local entries, taken, lane_is_open = nil, 0, lane ~= nil
if lane and count > 0 then
  -- Without limits every lane is in the rotation, so a lone lane is the whole of K.waiting.
  if not next_lane then
    entries = redis.call('ZRANGE', K.waiting, '0', ARGV[3])
  elseif string.byte(next_lane) ~= string.byte(lane) then
    entries = redis.call('ZRANGEBYLEX', K.waiting, '[' .. lane .. '\0', '(' .. lane .. '\1',
      'LIMIT', '0', count + 1)
  end
  if not entries or (next_lane and #entries < count) then return false end
  lane_is_open = #entries > count
  taken = lane_is_open and count or #entries
  for i = 1, taken do
    ids[settled + i] = sub(entries[i], #lane + 2 + Lanes.POSITION_SIZE)
  end
end
local records = ids[1] and redis.call('HMGET', K.jobs, unpack(ids))

-- The arguments of the writes. Lua is slow to grow a table, so each starts with room for one job.
local saved, unlocked, results, completed, expiries =
  {nil, nil, nil, nil}, {nil}, {nil, nil}, {nil, nil}, {nil, nil}
local awaited, groups, waited_in_all, last_keep, kept_until = nil, nil, 0, nil, nil
for i = 1, settled do
  local outcome, record = ARGV[FIRST_OUTCOME + i - 1], records[i]
  local id, token, _, keep, waited, note, _, result_at = unpack_fields('>ssssssI4', outcome)
  local ok, state, attempts, position, ready_at, started_at, _, its_token, _, its_lane, body_at =
    pcall(unpack_fields, 'sssssssss', record)
  if not ok or its_token ~= token then return false end
  if state ~= State.ACTIVE then
    if state ~= State.ACTIVE .. Flag.AWAITED then return false end
    awaited = awaited and awaited .. '\0' .. id or id
  end
  if #its_lane > 1 then
    groups = groups or {}
    groups[#groups + 1] = sub(its_lane, 2)
  end

  saved[2 * i - 1] = id
  saved[2 * i] = State.COMPLETED .. '\0' .. attempts .. '\0' .. position .. '\0' .. ready_at .. '\0'
    .. started_at .. '\0' .. NOW .. '\0\0' .. note .. '\0' .. its_lane .. sub(record, body_at - 1)
  unlocked[i] = started_at .. '\0' .. its_lane .. '\0' .. Locks.ORDINARY .. '\0' .. id
  completed[2 * i - 1], completed[2 * i] = NOW, id
  waited_in_all = waited_in_all + waited
  if keep ~= '' then
    if keep ~= last_keep then last_keep, kept_until = keep, string.format('%d', now + keep) end
    local size = #expiries
    expiries[size + 1], expiries[size + 2] = kept_until, id
  end
  if result_at <= #outcome then
    local size = #results
    results[size + 1], results[size + 2] = id, sub(outcome, result_at)
  end
end

local token, lock_ends_at = worker .. ':' .. number, now + lease
local locks, lock_score = {nil, nil}, string.format('%d', lock_ends_at)
local reply = {now, 0, -1, 0, nil, nil}
for i = 1, taken do
  local id, record = ids[settled + i], records[settled + i]
  local ok, state, attempts, position, ready_at, _, _, pass_over, note, its_lane, body_at =
    pcall(unpack_fields, 'sssssssss', record)
  if not ok or (state ~= State.WAITING and state ~= State.WAITING .. Flag.AWAITED)
    or pass_over ~= '' or its_lane ~= lane
    or position ~= sub(entries[i], #lane + 2, #lane + 1 + Lanes.POSITION_SIZE)
    or (attempts ~= '0' and not tonumber(attempts))
  then
    return false
  end

  record = (state == State.WAITING and State.ACTIVE or State.ACTIVE .. Flag.AWAITED) .. '\0'
    .. (attempts == '0' and '1' or attempts + 1) .. '\0' .. position .. '\0' .. ready_at .. '\0'
    .. NOW .. '\0\0' .. token .. '\0' .. note .. '\0' .. lane .. sub(record, body_at - 1)
  reply[2 * i + 3], reply[2 * i + 4] = id, record
  saved[2 * (settled + i) - 1], saved[2 * (settled + i)] = id, record
  locks[2 * i - 1] = lock_score
  locks[2 * i] = NOW .. '\0' .. lane .. '\0' .. Locks.ORDINARY .. '\0' .. id
end

-- The new locks go in before the old ones go out, or Redis would free the set and build another.
if taken > 0 then
  redis.call('ZREMRANGEBYLEX', K.waiting, '[' .. entries[1], '[' .. entries[taken])
  redis.call('ZADD', K.active, unpack(locks))
  if #lane > 1 then redis.call('HINCRBY', K.running, sub(lane, 2), taken) end
  if lock_ends_at < queue.deadline then
    queue.deadline = lock_ends_at
    redis.call('HSET', K.meta, 'deadline', lock_score)
  end
end
if lane and not lane_is_open then redis.call('ZREM', K.lanes, lane) end
if saved[1] then redis.call('HSET', K.jobs, unpack(saved)) end
if settled > 0 then
  redis.call('ZREM', K.active, unpack(unlocked))
  redis.call('ZADD', K.completed, unpack(completed))
  if expiries[1] then redis.call('ZADD', K.expiry, unpack(expiries)) end
  if results[1] then redis.call('HSET', K.results, unpack(results)) end
  for i = 1, groups and #groups or 0 do
    if redis.call('HINCRBY', K.running, groups[i], '-1') <= 0 then
      redis.call('HDEL', K.running, groups[i])
    end
  end
  Stats.add(settled, 0, 0, waited_in_all)
  if awaited then Notifications.publish('changed', awaited) end
end
redis.call('HSET', K.receipts, worker, number .. '\n\n' .. table.concat(ids, '\0', settled + 1))

local more = lane_is_open or next_lane ~= nil
Notifications.after_claim(worker, more, more, taken >= count)
if more then reply[2] = 1 end
if queue.deadline < Contract.FAR_FUTURE then
  reply[3] = queue.deadline > now and queue.deadline - now or 0
end
if USES.callbacks then reply[4] = redis.call('EXISTS', K.outbox) end
return reply
