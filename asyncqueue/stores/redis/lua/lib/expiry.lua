-- K.expiring has the ids of the jobs that expire unless they start, scored by when. A claim
-- leaves a job there, since its worker may hand it back unstarted.

function Expiry.add(job, expires_at)
  Flag.add(job, Flag.EXPIRING)
  redis.call('ZADD', K.expiring, Util.text(expires_at), job.id)
  Deadline.lower(expires_at)
end

-- The jobs have started or ended. The caller saves them.
function Expiry.forget(jobs)
  local ids = {}
  for i = 1, #jobs do
    if Flag.drop(jobs[i], Flag.EXPIRING) then ids[#ids + 1] = jobs[i].id end
  end
  Util.bulk('ZREM', K.expiring, ids)
end

-- A job's worker has settled it. If its time came while it was active, `cancel_due` has taken it
-- out of the index, and must now find it there again. The caller saves it.
function Expiry.settle(job, is_unstarted)
  if not is_unstarted then return Expiry.forget({job}) end
  if Flag.has(job, Flag.EXPIRING) and redis.call('ZADD', K.expiring, 'NX', NOW, job.id) == 1 then
    Deadline.lower(now)
  end
end

-- Gives a job the later of its expiry and another. Nil is the latest. The caller saves it.
function Expiry.extend(job, expires_at)
  if not expires_at then return Expiry.forget({job}) end
  redis.call('ZADD', K.expiring, 'XX', 'GT', Util.text(expires_at), job.id)
end

function Expiry.has_passed(job)
  return job.flags ~= '' and Flag.has(job, Flag.EXPIRING)
    and (tonumber(redis.call('ZSCORE', K.expiring, job.id)) or math.huge) <= now
end

-- Cancels expired jobs that are in no index.
function Expiry.cancel(jobs)
  Finished.cancel(jobs, Contract.EXPIRED, Contract.EXPIRED_KEEP)
end

function Expiry.cancel_due()
  local ids, jobs = Index.due(K.expiring), {}
  for i, record in ipairs(Records.read(ids)) do
    local job = Records.parse(ids[i], record)
    if job and job.state ~= State.ACTIVE and Flag.drop(job, Flag.EXPIRING) then
      jobs[#jobs + 1] = job
    end
  end
  Util.bulk('ZREM', K.expiring, ids)
  Backlog.remove(jobs)
  Expiry.cancel(jobs)
end
