-- Recording how attempts ended. See encoding.py for an outcome's fields.

-- Deals with any outcome but a plain completion. It adds the job to one of `sorted`'s lists.
local function sort_outcome(sorted, job, verdict, waited, details)
  local _, failure, refund, resumes, unstarted, delay, offset, hold, due_at, suspension, followups =
    struct.unpack('>sssssssssI4c0I4c0', details)
  if USES.expiry and job.flags ~= '' then Expiry.settle(job, unstarted ~= '') end
  if failure ~= '' then Errors.add(job, failure) end
  if refund ~= '' then job.attempts = Util.text(job.attempts - 1) end
  if followups ~= '' then table.insert(sorted.followups, followups) end
  if USES.limits and hold ~= '' then Limits.hold(hold, string.sub(job.lane, 2), now + delay) end

  local list
  if verdict == 'complete' or verdict == 'fail' then
    sorted.waited = sorted.waited + waited
    list = verdict == 'complete' and sorted.completed or sorted.failed
  elseif verdict == 'cancel' then
    list = sorted.cancelled
  elseif verdict == 'release' then
    list = sorted.released
  else
    job.ready_at = verdict == 'retry' and Util.text(now + delay) or NOW
    job.offset = verdict == 'requeue' and tonumber(offset)
    if USES.suspension and verdict == 'suspend' then
      Suspension.begin(job, suspension, tonumber(due_at))
    end
    list = job.ready_at == NOW and sorted.again or sorted.later
    if verdict ~= 'suspend' and refund == '' then
      sorted.retried, sorted.waited = sorted.retried + 1, sorted.waited + waited
      if USES.keys and resumes == '' and job.flags ~= '' then
        job.successor = Keys.successor_of_retry(job)
        if job.successor then list = sorted.superseded end
      end
    end
  end
  list[#list + 1] = job
end

local function place_the_rest(sorted, worker)
  Finished.add(sorted.failed, State.FAILED)
  Finished.add(sorted.cancelled, State.CANCELLED)
  if USES.keys then
    for _, job in ipairs(sorted.superseded) do Keys.supersede(job, job.successor, job.keep) end
  end
  Scheduled.add(sorted.later)
  for _, job in ipairs(sorted.again) do
    if USES.requeue and job.offset then Requeue.by(worker, job, job.offset) end
    if not job.offset then Lanes.push({job}) end
  end
  Lanes.push(sorted.released, true)
  if WITH.followups then
    for _, followups in ipairs(sorted.followups) do Insert.jobs(Util.unframe(followups)) end
  end
end

-- Applies the outcomes in `list` from `first` on. Returns the ids of those that it rejected.
function Settle.outcomes(list, first, worker)
  local ids, rejected = {}, {}
  if not list[first] then return rejected end
  for at = first, #list do
    ids[at - first + 1] = struct.unpack('s', list[at])
  end
  local records = Records.read(ids)

  local held, results, completed, stopped = {}, {}, {}, nil
  local sorted = {completed = completed, failed = {}, retried = 0, waited = 0}
  if WITH.verdicts then
    sorted.later, sorted.again, sorted.released = {}, {}, {}
    sorted.cancelled, sorted.superseded, sorted.followups = {}, {}, {}
  end
  for i = 1, #ids do
    local outcome = list[first + i - 1]
    local id, token, verdict, keep, waited, note, details, result_at =
      struct.unpack('>ssssssI4c0', outcome)
    local job = Records.parse(id, records[i])
    local is_running = USES.lines and string.sub(details, 1, 1) == '1'
    if not job or job.state ~= State.ACTIVE or job.token ~= token then
      rejected[#rejected + 1] = id
      if USES.lines and not is_running then
        stopped = stopped or {}
        stopped[#stopped + 1] = {id = id, lock = Revoked.find(id, token)}
      end
    else
      job.note, job.keep = note, keep
      if USES.lines and is_running then Revoked.add(job) end
      if not is_running then held[#held + 1] = job end
      if verdict == 'complete' then
        job.result = string.sub(outcome, result_at)
        if job.result ~= '' then
          local size = #results
          results[size + 1], results[size + 2] = id, job.result
        end
      end
      if details == '' then
        completed[#completed + 1], sorted.waited = job, sorted.waited + waited
      end
      if WITH.verdicts and details ~= '' then
        sort_outcome(sorted, job, verdict, waited, details)
      end
    end
  end

  Locks.release(held)
  Util.bulk('HSET', K.results, results)
  Finished.add(completed, State.COMPLETED)
  if WITH.verdicts then place_the_rest(sorted, worker) end
  if USES.lines and stopped then
    for _, each in ipairs(stopped) do
      if each.lock then Revoked.finish(each.id, each.lock) end
    end
  end
  Stats.add(#completed, #sorted.failed, sorted.retried, sorted.waited)
  return rejected
end
