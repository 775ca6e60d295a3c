-- Deleting jobs.

-- Deletes all that is kept about jobs that are finished or in no index. A placeholder will do for
-- a job without a readable record.
function Erase.jobs(jobs)
  local ids, marked_ids = {}, {}
  for i, job in ipairs(jobs) do
    ids[i] = job.id
    if job.marks ~= '' then marked_ids[#marked_ids + 1] = job.id end
  end
  for _, key in ipairs({K.jobs, K.payloads, K.results, K.errors, K.progress}) do
    Util.bulk('HDEL', key, ids)
  end
  for _, key in ipairs({K.completed, K.failed, K.cancelled, K.expiry}) do
    Util.bulk('ZREM', key, ids)
  end
  if not marked_ids[1] then return end

  if USES.keys then Keys.ended(jobs) end
  Journal.discard(jobs)
  for _, key in ipairs({K.job_keys, K.followers, K.suspensions}) do
    Util.bulk('HDEL', key, marked_ids)
  end
  for _, key in ipairs({K.expiring, K.suspended, K.behind_key}) do
    Util.bulk('ZREM', key, marked_ids)
  end
end

-- Takes jobs in any state out of the backlog and from their workers.
function Erase.unlist(jobs)
  local active, backlog = {}, {}
  for _, job in ipairs(jobs) do
    if job.state == State.ACTIVE then
      active[#active + 1] = job
    elseif not State.is_final(job.state) then
      backlog[#backlog + 1] = job
    end
  end
  Backlog.remove(backlog)
  Locks.revoke(active)
end

-- Deletes jobs in any state because someone asked, and tells whoever watches or follows them.
function Erase.on_request(jobs)
  Erase.unlist(jobs)
  Signals.changed(jobs, true)
  Followers.notify(jobs, 'deleted')
  Erase.jobs(jobs)
end
