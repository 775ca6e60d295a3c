-- A suspended job is a scheduled one that is also due once its journal has what it wants.
-- Its details have: reason NUL, and then topic NUL count NUL for each topic that it wants.
-- K.suspended has the ids of such jobs, for counting.

-- Returns whether the job has what it wants; and topic, length, topic... for all that it wants.
function Suspension.check(journal, suspension)
  local is_met, lengths = false, {}
  local _, at = struct.unpack('s', suspension)
  while at <= #suspension do
    local name, count
    name, count, at = struct.unpack('ss', suspension, at)
    local length = Journal.topic(journal, name).total
    is_met = is_met or length >= tonumber(count)
    Util.append_pair(lengths, name, length)
  end
  return is_met, lengths
end

-- Sets the job's ready_at, which is now if it needn't wait. The caller puts it in the backlog.
function Suspension.begin(job, suspension, due_at)
  if due_at <= now or Suspension.check(Journal.open(job), suspension) then
    job.ready_at = NOW
    return
  end
  job.ready_at = Util.text(due_at)
  Details.set(job, Flag.SUSPENDED, suspension)
  redis.call('ZADD', K.suspended, '0', job.id)
end

function Suspension.forget(job)
  if Details.drop(job, Flag.SUSPENDED) then redis.call('ZREM', K.suspended, job.id) end
end

-- A journal has changed. Returns whether that has ended its job's suspension.
function Suspension.resume_if_met(journal)
  local job = journal.job
  local suspension = Details.get(job, Flag.SUSPENDED)
  if not (suspension and Suspension.check(journal, suspension)) then return false end
  Scheduled.remove({job})
  job.ready_at = NOW
  Lanes.push({job})
  return true
end
