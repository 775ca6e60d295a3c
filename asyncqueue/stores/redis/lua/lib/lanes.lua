-- Where jobs wait. A lane is one byte, 101 - priority, followed by the group.
--
--   K.waiting  lane NUL position id, all with score 0, so each lane is one range in its order
--   K.lanes    the lanes that may be claimed from, by priority and then by turn
--
-- A position is 12 hex digits. They count up from the middle for the back, and down for the front.
-- A requeued job's may go on with a point and 12 more; the point is a byte that no id has.

Lanes.DEFAULT = '\101'
Lanes.POINT = '\255'
Lanes.POSITION_SIZE = 12
Lanes.FRACTIONAL_POSITION_SIZE = 25
Lanes.MIDDLE = 2 ^ 47

local TURNS = 2 ^ 44

-- Reserves numbers that follow all earlier ones, and returns the one before the first.
function Lanes.reserve(count)
  return redis.call('HINCRBY', K.meta, 'back', count) - count
end

function Lanes.position(number)
  return string.format('%012x', Lanes.MIDDLE + number)
end

function Lanes.turn_score(lane, turn)
  return string.format('%d', string.byte(lane) * TURNS + turn)
end

function Lanes.entry(job)
  return job.lane .. '\0' .. job.position .. job.id
end

-- Returns the position and the id in one of a lane's entries.
function Lanes.split_entry(lane, entry)
  local id_at = #lane + 2 + Lanes.POSITION_SIZE
  if string.byte(entry, id_at) == 255 then id_at = #lane + 2 + Lanes.FRACTIONAL_POSITION_SIZE end
  return string.sub(entry, #lane + 2, id_at - 1), string.sub(entry, id_at)
end

-- Puts jobs at the back of their lanes, or at the front, in the order given.
function Lanes.push(jobs, at_front)
  if not jobs[1] then return end
  local turn = Lanes.reserve(#jobs)
  local before = at_front and redis.call('HINCRBY', K.meta, 'front', -#jobs) - 1 or turn
  local entries, turns, lanes = {}, {}, {}
  for i = 1, #jobs do
    local job = jobs[i]
    if job.state ~= State.WAITING then job.since = NOW end
    job.state, job.position = State.WAITING, string.format('%012x', Lanes.MIDDLE + before + i)
    entries[2 * i - 1], entries[2 * i] = '0', Lanes.entry(job)
    if not lanes[job.lane] then
      lanes[job.lane] = true
      Util.append_pair(turns, Lanes.turn_score(job.lane, turn + i), job.lane)
    end
  end
  Records.save(jobs)
  Util.bulk('ZADD', K.waiting, entries)
  redis.call('ZADD', K.lanes, 'NX', unpack(turns))
  if USES.limits then Limits.stop_spent_lanes(lanes) end
  Notifications.changed(jobs)
  Notifications.work_added()
end

-- Returns a job to the position that it had in its lane. The caller has saved it.
function Lanes.put_back(job)
  redis.call('ZADD', K.waiting, '0', Lanes.entry(job))
  redis.call('ZADD', K.lanes, 'NX', Lanes.turn_score(job.lane, Lanes.reserve(1) + 1), job.lane)
end

-- Removes the first `count` of the entries at a lane's front, and returns their jobs.
function Lanes.pop(lane, entries, count)
  if count == 0 then return {} end
  redis.call('ZREMRANGEBYLEX', K.waiting, '[' .. entries[1], '[' .. entries[count])
  local ids, positions = {}, {}
  for i = 1, count do
    positions[i], ids[i] = Lanes.split_entry(lane, entries[i])
  end
  return Records.load_indexed(ids, State.WAITING, positions, lane)
end

-- Takes waiting jobs out of their lanes, wherever they are.
function Lanes.remove(jobs)
  local entries, lanes = {}, {}
  for i, job in ipairs(jobs) do
    entries[i], lanes[job.lane], job.pass_over = Lanes.entry(job), true, ''
  end
  Util.bulk('ZREM', K.waiting, entries)
  for lane in pairs(lanes) do
    if not Index.under(K.waiting, lane, '1')[1] then redis.call('ZREM', K.lanes, lane) end
  end
end

-- The first lane after this one that has a job, whether it may be claimed from or not.
function Lanes.after(lane)
  local entry = redis.call('ZRANGEBYLEX', K.waiting, '[' .. lane .. '\1', '+', 'LIMIT', '0', '1')[1]
  return entry and (struct.unpack('s', entry))
end

-- When the job at the front of a lane fell due; nil if the lane is empty.
function Lanes.front_ready_at(lane)
  local entry = Index.under(K.waiting, lane, '1')[1]
  if not entry then return nil end
  local _, id = Lanes.split_entry(lane, entry)
  local job = Records.load(id)
  return job and Records.ready_at(job) or now
end
