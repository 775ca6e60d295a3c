-- Jobs that a claim takes out of turn: items for a batch, and the jobs that a worker asks for.

local LOOK_AT_ONCE = 100

-- The first of a lane's jobs that fit a fill.
local function candidates(lane, fill)
  local jobs, attempts = {}, Util.text(fill.attempts)
  for skip = 0, Contract.FILL_LOOKAHEAD - 1, LOOK_AT_ONCE do
    local entries, ids, positions = Index.under(K.waiting, lane, LOOK_AT_ONCE, skip), {}, {}
    for i, entry in ipairs(entries) do positions[i], ids[i] = Lanes.split_entry(lane, entry) end
    for _, job in ipairs(Records.load_indexed(ids, State.WAITING, positions, lane)) do
      local _, task = Records.describe(job)
      local fits = task == fill.task and job.attempts == attempts
      if USES.expiry and fits then fits = not Expiry.has_passed(job) end
      if fits then jobs[#jobs + 1] = job end
      if #jobs == fill.count then return jobs end
    end
    if #entries < LOOK_AT_ONCE then break end
  end
  return jobs
end

local function take_batch_items(fill, claim)
  if fill.count == 0 then return end
  if USES.limits and Limits.held_until(fill.group) then return end
  local jobs = candidates(string.char(fill.priority_byte) .. fill.group, fill)
  if not jobs[1] then return end
  Lanes.remove(jobs)
  for _, job in ipairs(jobs) do
    Flag.add(job, Flag.IN_BATCH)
    table.insert(claim.jobs, job)
  end
  Locks.count_batch_items(fill.group, #jobs)
end

local function take_wanted(job, claim)
  local group, allowance = string.sub(job.lane, 2), nil
  if USES.limits then
    allowance = Limits.of_group(group)
    if allowance.held_until then return end
    if math.min(allowance.slots, claim.allowance.slots) <= 0 then
      return table.insert(claim.held_back, job.id)
    end
    if math.min(Limits.room(allowance), Limits.room(claim.allowance)) <= 0 then
      local reopens_at = Limits.reopens_at(allowance) or Limits.reopens_at(claim.allowance)
      claim.look_at = math.min(claim.look_at, reopens_at)
      return
    end
  end
  Lanes.remove({job})
  if not Claim.accept(claim, job) then return end
  if group ~= '' then redis.call('HINCRBY', K.running, group, '1') end
  if USES.limits then
    Limits.spend(allowance, 1)
    Limits.spend(claim.allowance, 1)
  end
end

function Picks.take(picks, claim)
  if USES.batches then
    for _, fill in ipairs(picks.fills) do take_batch_items(fill, claim) end
  end
  claim.held_back = {}
  for _, id in ipairs(picks.wanted) do
    -- A job that this claim has just taken is still waiting by its record, but not by its lane.
    local job = Records.load(id)
    if job and job.state == State.WAITING and redis.call('ZSCORE', K.waiting, Lanes.entry(job)) then
      take_wanted(job, claim)
    end
  end
end
