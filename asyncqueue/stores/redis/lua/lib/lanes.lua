-- Where jobs wait. A lane is one byte, 101 - priority, followed by the group.
--
--   K.waiting    lane NUL position id, all with score 0, so each lane is one range in its order
--   K.lanes      the lanes that may be claimed from, by priority and then by turn
--   K.scheduled  position id, scored by due time
--
-- Positions are 12 hex digits. They count up from the middle for the back, and down for the front.

--#include record

local MIDDLE, TURNS = 2 ^ 47, 2 ^ 44

-- Reserves numbers that follow all earlier ones, and returns the one before the first.
local function reserve(count)
  return redis.call('HINCRBY', K.meta, 'back', count) - count
end

local function position(number)
  return string.format('%012x', MIDDLE + number)
end

local function turn_score(lane, turn)
  return string.byte(lane) * TURNS + turn
end

local function waiting_entry(job)
  return job.lane .. '\0' .. job.position .. job.id
end

-- Puts jobs at the back of their lanes, or at the front, in the order given.
local function line_up(jobs, at_front)
  if not jobs[1] then return end
  local turn = reserve(#jobs)
  local before = at_front and redis.call('HINCRBY', K.meta, 'front', -#jobs) - 1 or turn
  local entries, lanes, seen = {}, {}, {}
  for i = 1, #jobs do
    local job = jobs[i]
    job.state, job.position = WAITING, position(before + i)
    entries[2 * i - 1], entries[2 * i] = '0', waiting_entry(job)
    if not seen[job.lane] then
      seen[job.lane] = true
      lanes[#lanes + 1] = turn_score(job.lane, turn + i)
      lanes[#lanes + 1] = job.lane
    end
  end
  save(jobs)
  bulk('ZADD', K.waiting, entries)
  redis.call('ZADD', K.lanes, 'NX', unpack(lanes))
end

-- Parks jobs until their ready_at.
local function schedule(jobs)
  if not jobs[1] then return end
  local before, entries = reserve(#jobs), {}
  for i, job in ipairs(jobs) do
    job.state, job.position = SCHEDULED, position(before + i)
    entries[2 * i - 1], entries[2 * i] = job.ready_at, job.position .. job.id
  end
  save(jobs)
  bulk('ZADD', K.scheduled, entries)
end

local function peek(lane, count)
  return redis.call(
    'ZRANGEBYLEX', K.waiting, '[' .. lane .. '\0', '(' .. lane .. '\1', 'LIMIT', '0', count)
end
