-- A suspended job is a scheduled one that is also due once its journal has what it wants.
--
--   K.suspensions  id -> reason NUL, and then topic NUL count NUL for each topic that it wants
--   K.suspended    the same ids, for counting

-- Returns whether the job has what it wants; and topic, length, topic... for all that it wants.
function Suspension.check(job, suspension)
  local number, is_met, lengths = Journal.number(job), false, {}
  local _, at = struct.unpack('s', suspension)
  while at <= #suspension do
    local name, count
    name, count, at = struct.unpack('ss', suspension, at)
    local length = Journal.topic(number, name).length
    is_met = is_met or length >= tonumber(count)
    Util.append_pair(lengths, name, length)
  end
  return is_met, lengths
end

function Suspension.of(job)
  return Mark.has(job, Mark.SUSPENDED) and redis.call('HGET', K.suspensions, job.id)
end

-- Sets the job's ready_at, which is now if it needn't wait. The caller puts it in the backlog.
function Suspension.begin(job, suspension, due_at)
  if due_at <= now or Suspension.check(job, suspension) then
    job.ready_at = NOW
    return
  end
  job.ready_at = Util.text(due_at)
  Mark.add(job, Mark.SUSPENDED)
  redis.call('HSET', K.suspensions, job.id, suspension)
  redis.call('ZADD', K.suspended, '0', job.id)
end

function Suspension.forget(id)
  redis.call('HDEL', K.suspensions, id)
  redis.call('ZREM', K.suspended, id)
end

-- The job's journal has grown.
function Suspension.review(job)
  local suspension = Suspension.of(job)
  if not suspension then return end
  if not Suspension.check(job, suspension) then return Signals.changed({job}) end
  Scheduled.remove({job})
  job.ready_at = NOW
  Lanes.push({job})
end
