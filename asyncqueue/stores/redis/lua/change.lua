#!lua flags=allow-oom
-- Cancels, retries or deletes jobs. A record says where its job is indexed, so nothing is searched.
--
-- In:  action, the only state to act on (or empty), retention (or empty), request (or empty), ids
-- Out: how many jobs changed

local action, only, keep, request = unpack(ARGV, 1, 4)
local ids = {unpack(ARGV, 5)}

local earlier_count = request ~= '' and Memos.get(Memos.CHANGED .. request)
if earlier_count then return tonumber(earlier_count) end

local function fits(job)
  if only ~= '' and job.state ~= only then return false end
  if action == 'cancel' then return not State.is_final(job.state) end
  if action == 'delete' then return true end
  return job.state == State.FAILED or job.state == State.CANCELLED
    or (job.state == State.SCHEDULED and not Mark.has(job, Mark.BEHIND))
end

-- What is left of a job without a readable record can only be deleted.
local function remains_of(id, record)
  local is_listed = State.is_final(only) and redis.call('ZSCORE', Finished.index(only), id)
  if action ~= 'delete' or not (record or is_listed) then return nil end
  local job = Records.placeholder(id)
  job.state = State.CANCELLED
  return job
end

-- Makes a failed or cancelled job new again, unless its key has a pending job, and says whether.
local function revive(job)
  local key = Keys.of(job)
  if key and not Keys.make_pending(job, key) then return false end
  redis.call('ZREM', Finished.index(job.state), job.id)
  redis.call('ZREM', K.expiry, job.id)
  redis.call('HDEL', K.progress, job.id)
  job.state, job.attempts, job.note = State.WAITING, '0', ''
  job.started_at, job.finished_at = '', ''
  -- Another job of this key may be next, and must find that this one is pending.
  if key then Records.save({job}) end
  return true
end

local function retry(jobs)
  local retried = {}
  for _, job in ipairs(jobs) do
    if job.state == State.SCHEDULED then Scheduled.remove({job}) end
    if job.state == State.SCHEDULED or revive(job) then
      job.ready_at, retried[#retried + 1] = NOW, job
    end
  end
  Backlog.add(retried)
  return retried
end

local records, jobs, met = Records.read(ids), {}, {}
for i, id in ipairs(ids) do
  if not met[id] then
    met[id] = true
    local job = Records.parse(id, records[i])
    if not job then
      jobs[#jobs + 1] = remains_of(id, records[i])
    elseif fits(job) then
      jobs[#jobs + 1] = job
    end
  end
end

if action == 'delete' then
  Erase.on_request(jobs)
  Journal.sweep()
elseif action == 'cancel' then
  Erase.unlist(jobs)
  for _, job in ipairs(jobs) do job.keep = keep end
  Finished.add(jobs, State.CANCELLED)
else
  jobs = retry(jobs)
end
if request ~= '' and queue.exists then
  -- A queue without workers is never pruned, so each memo clears away a few older ones.
  Memos.prune(4)
  Memos.set(Memos.CHANGED .. request, #jobs, Contract.REPEAT_TIME)
end
Signals.send()
return #jobs
