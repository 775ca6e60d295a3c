-- Taking jobs from the lanes in rotation, within the limits. A claim is a table:
--
--   worker       who claims
--   jobs         what it has taken
--   allowance    the queue's, if the queue uses limits; see limits.lua
--   passed_over  the worker's own requeued jobs, to be put back; see requeue.lua
--   expired      jobs that it took too late, to be cancelled
--   held_back    the wanted ids that a concurrency limit stopped
--   is_stopped   whether a pause or a hold on the whole queue kept it from trying
--   left_jobs    true if it knows that it left some waiting
--   more         whether another claim might get a job
--   tell_others  whether another worker should look, even if this one needn't
--   look_at      when this worker should look again at the latest

-- A claim stops after this many turns that gave it nothing, such as those of blocked lanes.
local MOST_EMPTY_TURNS = 200

-- Adds a job that has left its lane to the claim, unless it has expired.
function Claim.accept(claim, job)
  if USES.expiry and Expiry.has_passed(job) then
    table.insert(claim.expired, job)
    return false
  end
  claim.jobs[#claim.jobs + 1] = job
  return true
end

-- Takes at most `most` jobs from a lane. Returns how many, and whether any are left there.
local function take_from(lane, most, claim)
  local entries, before = Index.under(K.waiting, lane, most + 1), #claim.jobs
  local jobs = Lanes.pop(lane, entries, math.min(most, #entries))
  for i = 1, #jobs do
    local job, passed_over = jobs[i], false
    if USES.requeue and job.pass_over ~= '' then passed_over = Requeue.passes_over(job, claim) end
    if not passed_over then Claim.accept(claim, job) end
  end
  claim.left_jobs = #entries > most
  return #claim.jobs - before, claim.left_jobs
end

-- Gives the first lane its turn. Returns how many jobs that took, and whether the lane is still in
-- the rotation.
local function take_turn(lane, has_rival, most, claim)
  local group, allowance = string.sub(lane, 2), nil
  if USES.limits then
    allowance = Limits.of_group(group)
    most = math.min(most, Limits.room(allowance))
    if most <= 0 then
      Rotation.leave(lane, Limits.reopens_at(allowance))
      return 0, false
    end
  end

  local taken, is_open = take_from(lane, most, claim)
  if taken > 0 and group ~= '' then redis.call('HINCRBY', K.running, group, taken) end
  if USES.limits then
    Limits.spend(allowance, taken)
    local reopens_at = is_open and Limits.reopens_at(allowance)
    if reopens_at then
      Rotation.leave(lane, reopens_at)
      return taken, false
    end
  end
  if not is_open then
    redis.call('ZREM', K.lanes, lane)
  elseif has_rival and taken > 0 then
    redis.call('ZADD', K.lanes, Lanes.turn_score(lane, Lanes.reserve(1) + 1), lane)
  end
  return taken, is_open
end

-- Takes up to `count` jobs. Returns how many, and whether any lane is left in the rotation.
local function rotate(count, claim)
  local total, empty_turns, is_open = 0, 0, false
  while total < count and empty_turns < MOST_EMPTY_TURNS
    and #claim.passed_over < Contract.PASS_OVER_COUNT and #claim.expired < Contract.BATCH
  do
    local lane, next_lane = unpack(redis.call('ZRANGE', K.lanes, '0', '1'))
    if not lane then return total, false end
    -- A lane that has its priority to itself would get every turn, so it takes them at once.
    local has_rival = next_lane and string.byte(next_lane) == string.byte(lane)
    local taken
    taken, is_open = take_turn(lane, has_rival, has_rival and 1 or count - total, claim)
    total, is_open = total + taken, is_open or next_lane ~= nil
    if taken == 0 then empty_turns = empty_turns + 1 end
  end
  return total, is_open or redis.call('EXISTS', K.lanes) == 1
end

-- Returns a claim. `picks` has the fills and the wanted ids.
function Claim.take(worker, count, picks)
  local claim = {
    worker = worker, jobs = {}, passed_over = {}, expired = {}, more = false, look_at = math.huge,
    is_stopped = queue.paused,
  }
  if USES.limits and Limits.settings().stopped_until then
    claim.is_stopped, claim.look_at = true, Limits.settings().stopped_until
  end
  if claim.is_stopped then return claim end

  local room = math.huge
  if USES.limits then claim.allowance = Limits.of_queue() end
  if WITH.picks then Picks.take(picks, claim) end
  if USES.limits then room = Limits.room(claim.allowance) end
  local taken, is_open = rotate(math.min(count, room), claim)
  claim.more = is_open and room > taken
    and (taken > 0 or #claim.passed_over < Contract.PASS_OVER_COUNT)

  if USES.limits then
    Limits.spend(claim.allowance, taken)
    local reopens_at = is_open and Limits.reopens_at(claim.allowance)
    claim.look_at = math.min(claim.look_at, reopens_at or math.huge)
  end
  if USES.requeue then
    for _, each in ipairs(claim.passed_over) do Requeue.put_behind(each.job, each.offset) end
  end
  if USES.expiry and claim.expired[1] then
    Expiry.cancel(claim.expired)
    -- The jobs that waited for those may be in their lanes now.
    claim.more = claim.more or redis.call('EXISTS', K.lanes) == 1
  end
  return claim
end
