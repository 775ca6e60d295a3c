-- Deleting jobs.

-- Deletes all that is kept about jobs that are finished or in no index. A placeholder will do for
-- a job without a readable record.
function Erase.jobs(jobs)
  local ids, flagged, flagged_ids = {}, {}, {}
  for i, job in ipairs(jobs) do
    ids[i] = job.id
    if job.flags ~= '' then flagged[#flagged + 1], flagged_ids[#flagged + 1] = job, job.id end
  end
  for _, key in ipairs({K.jobs, K.payloads, K.results, K.errors, K.progress}) do
    Util.bulk('HDEL', key, ids)
  end
  for _, key in ipairs({K.completed, K.failed, K.cancelled, K.expiry}) do
    Util.bulk('ZREM', key, ids)
  end
  if not flagged[1] then return end

  if USES.lines then Lines.leave(flagged) end
  Journal.discard(flagged)
  Details.erase(flagged)
  for _, key in ipairs({K.expiring, K.suspended, K.blocked}) do
    Util.bulk('ZREM', key, flagged_ids)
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

-- Deletes jobs in any state because someone asked, and tells their watchers and their callbacks.
function Erase.on_request(jobs)
  Erase.unlist(jobs)
  Notifications.changed(jobs, true)
  Callbacks.notify(jobs, 'deleted')
  Erase.jobs(jobs)
end
