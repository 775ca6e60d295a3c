-- Putting a job back a little way into its lane, and leaving it there for another worker.
--
-- While a requeued job waits, its `pass_over` is "worker offset until": who should pass over it,
-- how to put it back, and until when. That time is 0 until the worker first meets the job.

-- The fractions of jobs that go into one gap start this far apart, which leaves room for 32 jobs
-- between any two of them.
local STEP = 2 ^ 32
local FRACTIONS = 2 ^ 48

-- Returns a position's whole part as text, and its fraction as a number or nil.
local function split_position(position)
  return string.sub(position, 1, Lanes.POSITION_SIZE),
    tonumber(string.sub(position, Lanes.POSITION_SIZE + 2), 16)
end

-- A position between those of two neighbours; nil if there is no room.
local function between(left, right)
  local whole, low = split_position(left)
  local right_whole, high = split_position(right)
  if right_whole ~= whole then high = nil end
  local fraction = Lanes.MIDDLE
  if low and high then
    fraction = math.floor((low + high) / 2)
  elseif low or high then
    fraction = low and low + STEP or high - STEP
  end
  if fraction <= (low or 0) or fraction >= (high or FRACTIONS) then return nil end
  return whole .. Lanes.POINT .. string.format('%012x', fraction)
end

-- Puts a job behind the first offset + 1 of its lane.
function Requeue.put_behind(job, offset)
  local lane = job.lane
  local neighbours = offset > 0 and Index.under(K.waiting, lane, '2', offset) or {}
  if not neighbours[2] then return Lanes.push({job}) end

  local position =
    between(Lanes.split_entry(lane, neighbours[1]), (Lanes.split_entry(lane, neighbours[2])))
  if position then
    if job.state ~= State.WAITING then job.since = NOW end
    job.state, job.position = State.WAITING, position
    Records.save({job})
    redis.call('ZADD', K.waiting, '0', Lanes.entry(job))
    Notifications.changed({job})
  else
    -- The gap is full, so the jobs ahead get new positions.
    local jobs = Lanes.pop(lane, Index.under(K.waiting, lane, offset + 1), offset + 1)
    jobs[#jobs + 1] = job
    Lanes.push(jobs, true)
  end
end

function Requeue.by(worker, job, offset)
  job.pass_over = worker .. ' ' .. offset .. ' 0'
  Requeue.put_behind(job, offset)
end

local function others_are_live(claim)
  if claim.others_live == nil then
    local live = redis.call('ZRANGEBYSCORE', K.workers, '(' .. NOW, '+inf', 'LIMIT', '0', '2')
    claim.others_live = live[2] ~= nil or (live[1] ~= nil and live[1] ~= claim.worker)
  end
  return claim.others_live
end

-- Sets the job aside if the claim's worker should leave it to another, and says whether it did.
function Requeue.passes_over(job, claim)
  local worker, offset, ends_at = string.match(job.pass_over, '^(%w+) (%S+) (%d+)$')
  ends_at = tonumber(ends_at)
  if worker ~= claim.worker or (ends_at > 0 and ends_at <= now) or not others_are_live(claim) then
    return false
  end
  -- Passing over the same job again is no news, or two workers could wake each other for ever.
  if ends_at == 0 then
    ends_at, claim.tell_others = now + Contract.PASS_OVER_TIME, true
    job.pass_over = worker .. ' ' .. offset .. ' ' .. Util.text(ends_at)
  end
  claim.look_at = math.min(claim.look_at, ends_at)
  table.insert(claim.passed_over, {job = job, offset = tonumber(offset)})
  return true
end

-- Whether the first of two jobs stood ahead of the second when they were last in a lane.
function Requeue.stood_ahead(first, second)
  local first_whole, first_fraction = split_position(first.position)
  local second_whole, second_fraction = split_position(second.position)
  if first_whole == second_whole then return (first_fraction or 0) < (second_fraction or 0) end
  return (tonumber(first_whole, 16) or 0) < (tonumber(second_whole, 16) or 0)
end
