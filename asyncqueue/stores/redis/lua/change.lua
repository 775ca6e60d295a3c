#!lua flags=allow-oom
-- Cancels, retries, skips or deletes jobs. A record says where its job is indexed, so nothing is
-- searched. The part `journal` writes to the journals of the jobs that change.
--
-- In:  action; then, each empty if not given: the only state to act on, retention, request, the
--      latest `since`, '=' and the owner, the task, the framed journal writes; and then ids
-- Out: how many jobs changed

local action, only, keep, request, before, owner, task, writes = unpack(ARGV, 1, 8)
local ids = {unpack(ARGV, 9)}

local earlier_count = request ~= '' and Recent.get(Recent.CHANGED .. request)
if earlier_count then return tonumber(earlier_count) end

local function meets_conditions(job)
  return (only == '' or job.state == only)
    and (before == '' or Records.since(job) <= tonumber(before))
    and (owner == '' or owner == '=' .. (Details.get(job, Flag.OWNER) or ''))
    and (task == '' or task == select(2, Records.describe(job)))
    and not Flag.has(job, Flag.MOVING)
end

-- The keys whose pending job this script is about to make.
local revived_lines = {}

local function can_retry(job)
  if job.state == State.SCHEDULED then return not Flag.has(job, Flag.BEHIND) end
  if not State.is_final(job.state) or (job.state == State.COMPLETED and only == '') then
    return false
  end
  local place = Lines.place_of(job)
  if not (place and place.is_key) then return true end
  if revived_lines[place.line] or Keys.holders(place.line) then return false end
  revived_lines[place.line] = true
  return true
end

local function fits(job)
  if action == 'cancel' then return not State.is_final(job.state) end
  if action == 'retry' then return can_retry(job) end
  if action == 'skip' then return Lines.is_blocking(job) end
  return true
end

-- What is left of a job without a readable record can only be deleted.
local function remains_of(id, record)
  local is_listed = State.is_final(only) and redis.call('ZSCORE', Finished.index(only), id)
  if action ~= 'delete' or not (record or is_listed) then return nil end
  local job = Records.placeholder(id)
  job.state = State.CANCELLED
  return job
end

local function write_journals(jobs)
  local journals = {}
  for _, job in ipairs(jobs) do journals[job.id] = Journal.open(job) end
  for _, write in ipairs(Util.unframe(writes)) do
    local journal = journals[(struct.unpack('s', write))]
    if journal then Journal.write(journal, write) end
  end
  for _, job in ipairs(jobs) do Journal.close(journals[job.id]) end
end

-- Makes a finished job new again. One that blocks its sequence is still at the front of it.
local function revive(job)
  for _, key in ipairs({Finished.index(job.state), K.expiry, K.blocked}) do
    redis.call('ZREM', key, job.id)
  end
  redis.call('HDEL', K.progress, job.id)
  redis.call('HDEL', K.results, job.id)
  Details.drop(job, Flag.SUCCESSOR)
  job.attempts, job.note, job.started_at, job.finished_at = '0', '', '', ''
  local place = Lines.place_of(job)
  if place and place.position == '' then Lines.join(job) end
  Lines.hold_back(job)
end

local records, jobs, met = Records.read(ids), {}, {}
for i, id in ipairs(ids) do
  if not met[id] then
    met[id] = true
    local job = Records.parse(id, records[i])
    if not job then
      jobs[#jobs + 1] = remains_of(id, records[i])
    elseif meets_conditions(job) and fits(job) then
      jobs[#jobs + 1] = job
    end
  end
end
if WITH.journal then write_journals(jobs) end

if action == 'delete' then
  Erase.on_request(jobs)
  Journal.sweep()
elseif action == 'cancel' then
  Erase.unlist(jobs)
  for _, job in ipairs(jobs) do job.keep = keep end
  Finished.add(jobs, State.CANCELLED)
elseif action == 'skip' then
  Lines.skip(jobs)
else
  for _, job in ipairs(jobs) do
    if job.state == State.SCHEDULED then Scheduled.remove({job}) else revive(job) end
    job.ready_at = NOW
  end
  Backlog.add(jobs)
end
if request ~= '' and queue.exists then Recent.answer(Recent.CHANGED .. request, #jobs) end
Notifications.send()
return #jobs
