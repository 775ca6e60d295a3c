-- Jobs that are not due yet.
--
--   K.scheduled              position id, scored by due time
--   K.scheduled_by_priority  priority byte, due time in hex, position and id, all with score 0
--
-- The second index lets an urgent job pass a crowd that fell due just before it. It starts with the
-- first job whose priority isn't 0, so a queue without priorities never has it.

-- A job that waits for another is never due. Its score says why, so that such jobs can be counted.
Scheduled.BEHIND_KEY = Contract.FAR_FUTURE + 1
Scheduled.BEHIND_SEQUENCE = Contract.FAR_FUTURE + 2
Scheduled.BEHIND_ID = Contract.FAR_FUTURE + 3

local function due_at(job)
  if USES.lines and job.flags ~= '' then
    if Flag.has(job, Flag.BEHIND_KEY) then return Scheduled.BEHIND_KEY end
    if Flag.has(job, Flag.BEHIND_SEQUENCE) then return Scheduled.BEHIND_SEQUENCE end
    if Flag.has(job, Flag.BEHIND_ID) then return Scheduled.BEHIND_ID end
  end
  return Records.ready_at(job)
end

local function ranked_entry(job)
  return string.sub(job.lane, 1, 1) .. string.format('%012x', due_at(job)) .. job.position .. job.id
end

-- Writes jobs that have their positions to both indexes. Returns the earliest due time.
local function index(jobs)
  local entries, ranked, first = {}, {}, math.huge
  local ranking = redis.call('EXISTS', K.scheduled_by_priority) == 1
  for i, job in ipairs(jobs) do
    local due = due_at(job)
    entries[2 * i - 1], entries[2 * i] = Util.text(due), job.position .. job.id
    first = math.min(first, due)
    ranking = ranking or string.sub(job.lane, 1, 1) ~= Lanes.DEFAULT
    if ranking and due < Contract.FAR_FUTURE then
      Flag.add(job, Flag.RANKED)
      Util.append_pair(ranked, '0', ranked_entry(job))
    end
  end
  Records.save(jobs)
  Util.bulk('ZADD', K.scheduled, entries)
  Util.bulk('ZADD', K.scheduled_by_priority, ranked)
  Deadline.lower(first)
  Notifications.changed(jobs)
  return first
end

-- Keeps jobs until their ready_at; one that waits for another job, until further notice.
function Scheduled.add(jobs)
  if not jobs[1] then return end
  local before = Lanes.reserve(#jobs)
  for i, job in ipairs(jobs) do
    if job.state ~= State.SCHEDULED and not job.is_new then job.since = NOW end
    job.state, job.position = State.SCHEDULED, Lanes.position(before + i)
  end
  -- Workers already sleep until the earliest due time, so only an earlier one is news.
  local earliest = math.min(Index.earliest(K.scheduled), Contract.FAR_FUTURE)
  if index(jobs) < earliest then Notifications.work_added() end
end

-- Gives a scheduled job another due time, and saves it.
function Scheduled.move(job, due)
  local old_due = due_at(job)
  if Flag.drop(job, Flag.RANKED) then
    redis.call('ZREM', K.scheduled_by_priority, ranked_entry(job))
  end
  job.ready_at = Util.text(due)
  if index({job}) < old_due then Notifications.work_added() end
end

-- Forgets why jobs that have left K.scheduled were there.
local function clear_flags(jobs)
  local ranked = {}
  for _, job in ipairs(jobs) do
    if job.flags ~= '' then
      if Flag.drop(job, Flag.RANKED) then ranked[#ranked + 1] = ranked_entry(job) end
      if USES.lines then Flag.drop(job, Flag.BEHIND) end
      if USES.suspension then Suspension.forget(job) end
    end
  end
  Util.bulk('ZREM', K.scheduled_by_priority, ranked)
end

function Scheduled.remove(jobs)
  local entries = {}
  for i, job in ipairs(jobs) do entries[i] = job.position .. job.id end
  Util.bulk('ZREM', K.scheduled, entries)
  clear_flags(jobs)
end

-- Sends the jobs of these entries of K.scheduled to their lanes, and returns them.
local function promote(entries)
  local ids, positions = {}, {}
  for i, entry in ipairs(entries) do
    positions[i] = string.sub(entry, 1, Lanes.POSITION_SIZE)
    ids[i] = string.sub(entry, Lanes.POSITION_SIZE + 1)
  end
  Util.bulk('ZREM', K.scheduled, entries)
  local jobs = Records.load_indexed(ids, State.SCHEDULED, positions)
  clear_flags(jobs)
  Lanes.push(jobs)
  return jobs
end

-- Promotes a batch of the due jobs whose priority byte is below `crowd`, the most urgent first.
local function promote_urgent(crowd)
  local key, entries, from = K.scheduled_by_priority, {}, '-'
  while #entries < Contract.BATCH do
    local first = redis.call('ZRANGEBYLEX', key, from, '+', 'LIMIT', '0', '1')[1]
    if not first or string.byte(first) >= crowd then break end
    local priority = string.sub(first, 1, 1)
    -- Jobs of priority 0 may be older than the index, and none of their lane may pass them.
    if priority ~= Lanes.DEFAULT or redis.call('ZCARD', key)
      == redis.call('ZCOUNT', K.scheduled, '-inf', '(' .. Util.text(Contract.FAR_FUTURE))
    then
      local not_due = priority .. string.format('%012x', now + 1)
      local due = redis.call('ZRANGEBYLEX', key, '[' .. priority, '(' .. not_due,
        'LIMIT', '0', Contract.BATCH - #entries)
      for _, entry in ipairs(due) do entries[#entries + 1] = string.sub(entry, #not_due + 1) end
      Util.bulk('ZREM', key, due)
    end
    from = '[' .. string.char(string.byte(priority) + 1)
  end
  promote(entries)
end

function Scheduled.promote_due()
  local entries = Index.due(K.scheduled)
  if not entries[1] then return end
  local jobs = promote(entries)
  if #entries < Contract.BATCH then return end
  local crowd = 0
  for _, job in ipairs(jobs) do crowd = math.max(crowd, string.byte(job.lane)) end
  promote_urgent(crowd)
end
